"""`mtrl.train` and `mtrl.evaluate`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from mtrl.config import OWN_KEYS, merge_keys
from mtrl.errors import UsageError
from mtrl.models.loading import pick_device, suited_to_device
from mtrl.models.ranks import join
from mtrl.progress import Progress
from mtrl.runs.folder import JOURNALS, SERVED, RunFolder, locked
from mtrl.runs.launch import settle, stored_keys
from mtrl.runs.trackers import check_tracker
from mtrl.trainers.catalog import trainer_class
from mtrl.trainers.demonstrations import Demonstrations
from mtrl.trainers.eval_run import run_evaluation
from mtrl.trainers.loop import Loop
from mtrl.trainers.model_sources import load_cast, load_policy, sharing
from mtrl.trainers.segment_arena import SegmentArena
from mtrl.trainers.served_arena import ServedArena
from mtrl.trainers.splits import CONTEXT_WRAPPERS, roles_with_a_policy, rollouts_of
from mtrl.trainers.team import Team, check_team

_SHORT_EPISODE = 32


def train(
    env: str | gym.Env[Any, Any],
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Warm up and train a model, and score it on held-out tasks before and after.

    `env` is a registered name, or what `gym.make` returned. `keys` are those of `mtrl train`,
    such as `trainer`, `model` and `steps`. The result is what `mtrl train --json` prints.
    """
    name, keys = name_and_keys(env, keys)
    return run_training(name, keys, Path(out) if out else None, resume, Progress())


def evaluate(
    env: str | gym.Env[Any, Any],
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Score a model on held-out tasks. `keys` and the result are those of `mtrl eval --json`."""
    return run_evaluation(*name_and_keys(env, keys), Path(out) if out else None, resume, Progress())


def run_training(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    with open_run(env, keys, out, resume, progress) as loop:
        return {"env": env, **loop.run()}


@contextmanager
def open_run(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> Iterator[Loop]:
    run, config = settle(env, keys, out, resume)
    make_trainer = trainer_class(config.trainer)
    make_trainer.check(config)
    check_team(config, roles_with_a_policy(env, config), make_trainer)
    check_tracker(config.log_to)
    ranks = join(pick_device(config.device))
    config = suited_to_device(config)
    run = RunFolder(ranks.gather(run.path)[0], read_only=not ranks.is_first)
    with ExitStack() as stack:
        rollouts = stack.enter_context(rollouts_of(env, config, "train"))
        test = stack.enter_context(rollouts_of(env, config, "test"))
        demos = Demonstrations(rollouts.wrapped, test.env.tasks, config.demos, config.seed)
        if config.warmup:
            demos.take(0, 1)  # an environment with no demonstrator fails now, not after scoring
        cast = load_cast(env, config, config.lora_rank, ranks)
        made = {p: make_trainer(config, p, rollouts, demos) for p in dict.fromkeys(cast.values())}
        policy, trainer = next(iter(made.items()))
        if len(cast) > 1:
            trainer = Team(
                {role: made[own] for role, own in cast.items()},
                lambda role: sharing(load_policy(env, config, config.lora_rank, role=role), made),
            )

        def claim_the_folder() -> None:
            stack.enter_context(locked(run.path))
            if not resume:  # another process may have taken the folder while the model loaded
                run.require_unused()

        ranks.once(claim_the_folder)
        if config.vllm_url:
            served = stack.enter_context(closing(ServedArena(config, policy, run.path / SERVED)))
            served.check()
            trainer.arena = served
        elif config.segment_turns:
            trainer.arena = SegmentArena(config, policy, rollouts)
        is_long = rollouts.env.options.max_turns > _SHORT_EPISODE or bool(config.segment_turns)
        if is_long if config.journal is None else config.journal:
            trainer.arena.journals = run.path / JOURNALS
        loop = Loop(run, trainer, test if config.eval_split == "test" else rollouts, progress)
        stored = {"env": env, **stored_keys(config), "steps": trainer.steps}
        ranks.once(lambda: run.write_config(stored))
        if trainer.arena.journals:
            trainer.arena.journals.mkdir(exist_ok=True)
        progress.started(run.path)
        yield loop


def name_and_keys(env: str | gym.Env[Any, Any], keys: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A batch needs many copies of an environment, so an instance is turned back into its spec."""
    if isinstance(env, str):
        return env.removeprefix("mtrl:"), keys
    spec = env.spec
    key_of = {f"{w.__module__}:{w.__name__}": key for key, w in CONTEXT_WRAPPERS.items()}
    wrappers = spec.additional_wrappers if spec else ()
    if spec is None or spec.max_episode_steps or any(w.entry_point not in key_of for w in wrappers):
        raise UsageError(
            "give a registered name, or what gym.make returned with no wrapper but a context policy"
        )
    keys = {
        key_of[w.entry_point]: size for w in wrappers for size in (w.kwargs or {}).values()
    } | keys
    defaults = gym.spec(spec.id).kwargs
    options = {key: value for key, value in spec.kwargs.items() if value != defaults.get(key)}
    for unused in ("split", "render_mode"):
        options.pop(unused, None)
    own: dict[str, Any] = {key: options.pop(key) for key in OWN_KEYS if key in options}
    return spec.id, merge_keys({**own, "options": options}, keys)
