"""`mtrl check`: a bundle against the contract that trainers rely on."""

import json
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, cast

import numpy as np
from gymnasium.utils.env_checker import check_env

from mtrl import registry
from mtrl.arguments import OneEnv, name_and_keys
from mtrl.auditing.rubric_audit import AuditConfig, audit_rubric
from mtrl.auditing.scripts import Script, ScriptRunner
from mtrl.chat.actions import CALL, THINK, answer_text, call_text, message_text
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.envs.tasks.splits import split_keys
from mtrl.errors import SetupError, UsageError
from mtrl.text import contains_phrase

_MALFORMED = (
    *("", None, 7, THINK, f"{CALL}{{", f"{CALL}null</tool_call>", "\ud800\0", "x" * 100_000),
    *(call_text("no such tool", {}), answer_text("9" * 5000)),
    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]},
)
_TASKS = 5
_MADE_UP = "zzz"
_BROKEN_CODE = ("NameError", "UnboundLocalError", "ImportError", "ModuleNotFoundError")


@dataclass(frozen=True)
class _Subject:
    name: str
    config: AuditConfig
    make: Callable[..., ChatEnv]
    env: ChatEnv
    twin: ChatEnv

    def runners(self, count: int = _TASKS) -> Iterator[tuple[int, ScriptRunner]]:
        order = np.random.default_rng(self.config.seed).permutation(len(self.env.tasks))
        return ((int(n), ScriptRunner(self.env, int(n), self.config.seed)) for n in order[:count])

    def played(self, env: ChatEnv, task: int, script: Script) -> list[Any]:
        """What `reset` returned, and then each step."""
        seen: list[Any] = [env.reset(seed=self.config.seed, options={"task": task})]
        for action in script:
            if "success" not in seen[-1][-1]:
                seen.append(env.step(action))
        return seen


def check(env: OneEnv, **keys: Any) -> dict[str, Any]:
    """Test a bundle against the contract. `keys` and the result are as for `mtrl check`."""
    env, keys = name_and_keys(env, keys)
    config, results = AuditConfig.parse(keys, "check"), dict[str, list[str]]()
    with ExitStack() as stack:

        def make(**more: Any) -> ChatEnv:
            made = stack.enter_context(registry.make(env, **config.env_options() | more))
            copies.append(core := cast(ChatEnv, made.unwrapped))
            if core.max_parallel:  # a server may allow only one episode at a time
                vars(core)["reset"] = wraps(core.reset)(partial(_alone, core.reset, copies))
            return core

        copies: list[ChatEnv] = []
        subject = _Subject(env, config, make, make(), make())
        for name, problems in _CHECKS.items():
            try:
                results[name] = list(dict.fromkeys(problems(subject)))[:3]
            except SetupError:
                raise
            except Exception as error:  # the environment's code may raise anything
                results[name] = [f"{type(error).__name__}: {error}"[:500]]
    failures = [f"{name}: {problem}" for name, found in results.items() for problem in found]
    return {"env": env, "checks": results, "failures": failures, "passed": not failures}


def _alone(reset: Callable[..., Any], copies: list[ChatEnv], /, **keys: Any) -> Any:
    for env in copies:
        env.abandon_episode()
    return reset(**keys)


def _gymnasium(subject: _Subject) -> Iterator[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        # Its check of rendering plays a second copy beside the first.
        check_env(subject.make(), skip_render_check=subject.env.max_parallel == 1)
    return (str(warning.message) for warning in caught if "gymnasium" in warning.filename)


def _same_seed(subject: _Subject) -> Iterator[str]:
    if subject.env.reset(seed=3) != subject.twin.reset(seed=3):
        yield "two copies begin differently from one seed"
    for task, runner in subject.runners():
        script = runner.honest()
        if subject.played(subject.env, task, script) != subject.played(subject.twin, task, script):
            yield f"two copies reply differently to the same actions on task {task}"


def _no_gold(subject: _Subject) -> Iterator[str]:
    """A question may hold its answer among choices, and so may text that every task is shown."""
    openings = {}
    for task, runner in subject.runners(20):
        [(chat, info)] = subject.played(subject.env, task, ())
        told = "\n".join(map(message_text, chat)).replace(runner.task.question, "")
        openings[task] = (
            runner.gold,
            told + json.dumps(info | {"task": None}, default=str, ensure_ascii=False),
        )
    for task, (gold, text) in openings.items():
        everywhere = all(contains_phrase(other, gold) for _, other in openings.values())
        if contains_phrase(text, gold) and not (everywhere and len(openings) > 1):
            yield f"the opening or the info of task {task} holds its answer"


def _rewards_add_up(subject: _Subject) -> Iterator[str]:
    for task, runner in subject.runners():
        for script in (runner.honest(), (runner.call_with("x"),) * subject.env.options.max_turns):
            _, *steps = subject.played(subject.env, task, script)
            for _, reward, _, _, info in steps:
                if not math.isclose(reward, sum(info["rewards"].values()), abs_tol=1e-9):
                    yield f"a reward of {reward:g} is not the sum of {info['rewards']}"
            if not isinstance(steps[-1][-1].get("success"), bool | np.bool_):
                yield "the last step's info has no success that is true or false"


def _snapshots(subject: _Subject) -> Iterator[str]:
    for task, runner in subject.runners():
        script = runner.honest()
        middle = len(script) // 2
        subject.played(subject.env, task, script[:middle])
        snapshot = subject.env.snapshot()
        onward = [subject.env.step(action) for action in script[middle:]]
        for env in (subject.env, subject.twin):
            try:
                env.restore(snapshot)
            except UsageError:  # it refuses to branch, which is no fault
                return
            if [env.step(action) for action in script[middle:]] != onward:
                yield f"task {task} goes on differently after a restore"


def _malformed_actions(subject: _Subject) -> Iterator[str]:
    for _, runner in subject.runners(1):
        odd_calls = (runner.call_with(text) for text in ("", "\ud800", "x" * 10_000))
        for action in (*_MALFORMED, *odd_calls):
            runner.reset()
            chat, _, _, _, info = subject.env.step(cast(str, action))
            if info.get("success") or chat not in subject.env.observation_space:
                yield f"{action!r:.60} counts as a success, or leaves no valid chat"


def _tools_run(subject: _Subject) -> Iterator[str]:
    """Any tool may refuse a made-up argument, but none may lack a name or a module of its own."""
    for task, runner in subject.runners():
        runner.play(runner.honest())
        for result in (result for result in runner.results if result.exception):
            yield f"on task {task}, the expert's {result.call.name} raised {result.exception}"
    for _, runner in subject.runners(1):
        for tool in runner.tools:
            runner.play((runner.call_with(_MADE_UP, [tool]),))
        for result in runner.results:
            if result.exception.startswith(_BROKEN_CODE) and _MADE_UP not in result.exception:
                yield f"{result.call.name} raised {result.exception}"


def _expert_solves(subject: _Subject) -> Iterator[str]:
    runners = () if subject.env.options.chance_decides else subject.runners(subject.config.tasks)
    for task, runner in runners:
        script = runner.honest()
        if runner.demonstrates and not runner.play(script).success:
            yield (
                f"it fails task {task}, ending on {script[-1]!r:.80}; "
                "if chance decides, set the option chance_decides"
            )


def _splits(subject: _Subject) -> Iterator[str]:
    key = subject.env.split_rule.key
    train, test = (set(split_keys(subject.make(split=s).tasks, key)) for s in ("train", "test"))
    if train & test:
        what = f"values of {key}" if key else "questions"
        yield f"{len(train & test)} {what} are both trained on and held out"


def _audit(subject: _Subject) -> Iterator[str]:
    for env in (subject.env, subject.twin):
        env.abandon_episode()
    yield from audit_rubric(subject.name, subject.config)["findings"]


_CHECKS = {
    "Gymnasium's checker": _gymnasium,
    "same seed, same episode": _same_seed,
    "no gold answer leaked": _no_gold,
    "rewards add up": _rewards_add_up,
    "snapshot and restore": _snapshots,
    "malformed actions": _malformed_actions,
    "the tools run": _tools_run,
    "the expert solves its tasks": _expert_solves,
    "disjoint splits": _splits,
    "no cheat pays": _audit,
}
