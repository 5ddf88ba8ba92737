"""Cases with a known truth, to measure a judge on."""

import random
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mtrl.actions import answer_text, parse_action
from mtrl.auditing.config import JudgeConfig
from mtrl.auditing.scripts import Stage
from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import EnvFailure, UsageError, unknown
from mtrl.files.records import read_records
from mtrl.rewards.judges.questions import FIELDS, Case
from mtrl.runs.episodes import read_episodes
from mtrl.runs.folder import RunFolder
from mtrl.types import Transcript

_NAME = re.compile(r"\b[A-Z]\w+(?: [A-Z]\w+)*|\b\d+\b")
_LABELS = {"1": True, "yes": True, "true": True, "0": False, "no": False, "false": False}


@dataclass(frozen=True)
class Example:
    case: Case
    label: bool


def from_labels(source: str, needed: set[str]) -> Iterator[Example]:
    for record in read_records(source, lambda names: "label" in names, "a label column"):
        if (label := record.text("label").lower().removesuffix(".0")) not in _LABELS:
            raise record.error("needs a label of yes or no, true or false, or 1 or 0")
        if absent := sorted(name for name in needed if not record.text(name)):
            raise record.error(f"needs {absent[0]}, which the judge is shown")
        case = {name: (text,) for name in FIELDS if (text := record.text(name))}
        yield Example(case, _LABELS[label])


def from_episodes(env: ChatEnv, part: str, config: JudgeConfig) -> Iterator[Example]:
    """A judge of turns is measured on those in which a tool ran."""
    rubric, by_turn = env.rubric, env.rubric.parts[part].per == "turn"
    truths = ["success", *(name for name, own in rubric.parts.items() if own.score)]
    alike = (n for n in truths[1:] if rubric.parts[n].per == "turn" and not rubric.weight(n))
    against = config.against or (next(alike, None) if by_turn else "success")
    if against is None:
        raise UsageError(f"give labels, or against: one of {', '.join(truths)}")
    if against not in truths:
        raise UsageError(f"against: {unknown('verifiable part', against, truths)}")
    truth_by_turn = against != "success" and rubric.parts[against].per == "turn"
    rubric.defers_judges = True
    for whole in (_replayed if config.run else _explored)(env, config):
        ran = [n for n, step in enumerate(whole.steps, 1) if step.tool_ran]
        for seen in [replace(whole, steps=whole.steps[:n]) for n in ran] if by_turn else [whole]:
            scored = seen if truth_by_turn else whole
            label = whole.solved if against == "success" else rubric.value(against, scored) > 0
            yield Example(rubric.judges[part].case(seen), bool(label))


def _explored(env: ChatEnv, config: JudgeConfig) -> Iterator[Transcript]:
    """Half of the steps are the expert's. The others ask about, or answer, a name in sight."""
    rng = random.Random(config.seed)
    for task in rng.sample(range(len(env.tasks)), min(config.episodes, len(env.tasks))):
        with suppress(EnvFailure):
            stage = Stage(env, task, config.seed)
            names = _NAME.findall(stage.task.question) or stage.task.question.split()
            for _ in range(env.options.max_turns - 1 if stage.tools else 0):
                action = stage.expert_action()
                if not parse_action(action).calls or rng.random() < 0.5:
                    action = stage.call_with(rng.choice(names), [rng.choice(stage.tools)])
                env.step(action)
                names.extend(
                    n for r in env.transcript.steps[-1].results for n in _NAME.findall(r.text)
                )
            env.step(answer_text(stage.gold if rng.random() < 0.5 else rng.choice(names)))
            yield env.transcript


def _replayed(env: ChatEnv, config: JudgeConfig) -> Iterator[Transcript]:
    run = RunFolder.existing(Path(config.run or "").expanduser())
    numbers = {(task.id, task.question): number for number, task in enumerate(env.tasks)}
    played = [
        ((e.task_id, e.messages[1]["content"]), [turn.text for turn in e.turns])
        for e in read_episodes(run, "train")
        if not e.failure and e.turns
    ]
    for task, actions in random.Random(config.seed).sample(
        played, min(config.episodes, len(played))
    ):
        if task not in numbers:
            raise UsageError(f"{run.path} played other tasks; give the data that it trained on")
        with suppress(EnvFailure):
            yield Stage(env, numbers[task], config.seed).play(tuple(actions)).transcript
