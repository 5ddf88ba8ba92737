"""`mtrl judge`: how well a judge agrees with the truth, on labelled cases or on episodes."""

import random
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from mtrl import registry
from mtrl.auditing.scripts import Script, ScriptRunner
from mtrl.chat.actions import answer_text, parse_action
from mtrl.chat.reading import arranged
from mtrl.config.base import PathText
from mtrl.config.groups import EnvConfig
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.errors import EnvFailure, UsageError, unknown
from mtrl.files.records import Record, read_records, usable
from mtrl.rewards.judges.questions import FIELDS, Case
from mtrl.runs.contexts import split_by_turn
from mtrl.runs.episodes import read_episodes
from mtrl.runs.folder import RunFolder
from mtrl.types import Episode, Task, Transcript, Usage

_Floats = NDArray[np.float64]
_BINS, _RESAMPLES = 10, 1000
_NAME = re.compile(r"\b[A-Z]\w+(?: [A-Z]\w+)*|\b\d+\b")
_LABELS = {"1": True, "yes": True, "true": True, "0": False, "no": False, "false": False}


class JudgeConfig(EnvConfig):
    part: str | None = None
    """The name of the judge to measure. By default it is the rubric's first."""
    against: str | None = None
    """A reward function that is positive where the judge should say yes, or success."""
    labels: PathText | None = None
    """A file with a label column, and one for each field that the judge is shown."""
    run: PathText | None = None
    """Judge this run's training episodes, in place of scripted ones."""
    episodes: int = Field(200, ge=1)
    """The most episodes to judge. Without a run, there is one for each task."""

    @model_validator(mode="after")
    def _has_one_truth(self) -> Self:
        if self.labels and (self.against or self.run):
            raise ValueError("labels bring their own cases, and go with neither against nor run")
        return self


def measure_judge(name: str, config: JudgeConfig) -> dict[str, Any]:
    with registry.make(name, **config.env_options()) as made:
        env = cast(ChatEnv, made.unwrapped)
        scoring = list(env.rubric.judges)
        if not scoring:
            raise UsageError(f"{name} has no judge of turns or outcomes")
        if (part := config.part or scoring[0]) not in scoring:
            raise UsageError(f"part: {unknown('judge', part, scoring)}")
        judge = env.rubric.judges[part]
        if config.labels:
            known = list(_examples_from_labels(config.labels, judge.needed_fields))
        else:
            known = list(_examples_from_episodes(env, part, config))
    if len({example.label for example in known}) < 2:
        raise UsageError(
            f"measuring takes cases of both yes and no, and the {len(known)} here are not"
        )
    started = perf_counter()
    judgements = judge.score([example.case for example in known])
    seconds = perf_counter() - started
    pairs = [(j, e) for j, e in zip(judgements, known, strict=True) if j.score is not None]
    if not pairs:
        raise EnvFailure(f"every judgement is missing: {judgements[0].problem}")
    scores, labels, shown = np.array([(j.score, e.label, j.characters) for j, e in pairs], float).T
    tasks = np.unique([str(e.case.get("question")) for _, e in pairs], return_inverse=True)[1]
    asked = shown > 0
    return {
        "env": name,
        "part": part,
        "model": judge.model,
        "cases": len(pairs),
        "missing": len(known) - len(pairs),
        "share_of_yes": float(labels.mean()),
        "agreement": float(((scores > 0.5) == labels).mean()),
        "auc": auc(scores, labels),
        "auc_interval": _interval(scores, labels, tasks),
        "asked": int(asked.sum()),
        "auc_where_asked": auc(scores[asked], labels[asked]),
        **calibration(scores, labels),
        "length_bias": length_bias(scores[asked], labels[asked], shown[asked]),
        "seconds": seconds,
        **sum((judgement.usage for judgement in judgements), Usage()).figures(),
    }


def auc(scores: _Floats, labels: _Floats) -> float | None:
    """The chance that a yes outscores a no, with a tie as a half."""
    yes, no = int(labels.sum()), int((1 - labels).sum())
    if not (yes and no):
        return None
    return float((_ranks(scores) @ labels - yes * (yes + 1) / 2) / (yes * no))


def calibration(scores: _Floats, labels: _Floats) -> dict[str, Any]:
    """The error is the mean distance, over ten bins, between the score and the share of yes."""
    bin_of = np.minimum((scores * _BINS).astype(int), _BINS - 1)
    bins = [
        {"cases": int(at.sum()), "score": float(scores[at].mean()), "yes": float(labels[at].mean())}
        for at in (bin_of == number for number in np.unique(bin_of))
    ]
    error = sum(b["cases"] * abs(b["score"] - b["yes"]) for b in bins) / len(scores)
    brier = float(((scores - labels) ** 2).mean())
    return {"calibration_error": error, "brier": brier, "calibration": bins}


def length_bias(scores: _Floats, labels: _Floats, lengths: _Floats) -> float | None:
    """The rank correlation of score and length, among cases with the same label."""
    if not len(scores):
        return None
    ranks = np.stack([_ranks(scores), _ranks(lengths)])
    for label in np.unique(labels):
        ranks[:, labels == label] -= ranks[:, labels == label].mean(1, keepdims=True)
    return float(np.corrcoef(*ranks)[0, 1]) if ranks.std(1).all() else None


def _ranks(values: _Floats) -> _Floats:
    from scipy.stats import rankdata  # slow to import

    return np.asarray(rankdata(values))


def _interval(scores: _Floats, labels: _Floats, tasks: NDArray[Any]) -> list[float] | None:
    """It resamples tasks, since the turns of one are alike."""
    rng, count, values = np.random.default_rng(0), tasks.max() + 1, []
    for _ in range(_RESAMPLES):
        copies = np.bincount(rng.integers(count, size=count), minlength=count)[tasks]
        if (value := auc(scores.repeat(copies), labels.repeat(copies))) is not None:
            values.append(value)
    return np.percentile(values, [2.5, 97.5]).tolist() if values else None


@dataclass(frozen=True)
class Example:
    case: Case
    label: bool


def _examples_from_labels(source: str, needed: set[str]) -> Iterator[Example]:
    def example(record: Record, _: int) -> Example:
        if (label := record.text("label").lower().removesuffix(".0")) not in _LABELS:
            raise record.error("needs a label of yes or no, true or false, or 1 or 0")
        if absent := sorted(name for name in needed if not record.text(name)):
            raise record.error(f"needs {absent[0]}, which the judge is shown")
        case = {name: (text,) for name in FIELDS if (text := record.text(name))}
        return Example(case, _LABELS[label])

    records = read_records(source, lambda names: "label" in names, "a label column")
    return usable(source, records, example)


def _examples_from_episodes(env: ChatEnv, part: str, config: JudgeConfig) -> Iterator[Example]:
    """A judge of turns is measured on those in which a tool ran."""
    rubric, by_turn = env.rubric, env.rubric.parts[part].per == "turn"
    truths = ["success", *(name for name, reward in rubric.parts.items() if reward.score)]
    alike = (n for n in truths[1:] if rubric.parts[n].per == "turn" and not rubric.weight(n))
    against = config.against or (next(alike, None) if by_turn else "success")
    if against is None:
        raise UsageError(f"give labels, or against: one of {', '.join(truths)}")
    if against not in truths:
        raise UsageError(f"against: {unknown('reward function', against, truths)}")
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
            runner = ScriptRunner(env, task, config.seed)
            question = runner.task.question
            names = _NAME.findall(question) or question.split() or runner.wrong_answers()
            for _ in range(env.options.max_turns - 1 if runner.tools else 0):
                action = runner.expert_action()
                if not parse_action(action).calls or rng.random() < 0.5:
                    action = runner.call_with(rng.choice(names), [rng.choice(runner.tools)])
                if "success" in env.step(action)[-1]:  # a tool has ended the episode
                    break
                names.extend(
                    n for r in env.transcript.steps[-1].results for n in _NAME.findall(r.text)
                )
            else:
                env.step(answer_text(runner.gold if rng.random() < 0.5 else rng.choice(names)))
            yield env.transcript


def _replayed(env: ChatEnv, config: JudgeConfig) -> Iterator[Transcript]:
    run = RunFolder.existing(Path(config.run or "").expanduser())
    numbers: dict[str, list[int]] = {}  # a file's ids may repeat
    for number, task in enumerate(env.tasks):
        numbers.setdefault(task.id, []).append(number)
    played = list(_scripts_in(run))
    chosen = random.Random(config.seed).sample(played, min(config.episodes, len(played)))
    for episode, script in chosen:
        same = [n for n in numbers.get(episode.task_id, ()) if _is_about(episode, env.tasks[n])]
        if not same:
            raise UsageError(
                f"{run.path} was trained on other tasks; give the data that it trained on"
            )
        with suppress(EnvFailure):
            yield ScriptRunner(env, same[0], config.seed).play(script).transcript


def _scripts_in(run: RunFolder) -> Iterator[tuple[Episode, Script]]:
    """Each scored training episode that has ended, with the actions of all its segments."""
    so_far: dict[tuple[int, int, str], Script] = {}
    for episode in read_episodes(run, "train"):
        key = episode.group, episode.member, episode.role
        script = so_far.pop(key, ())[: episode.first_turn] + tuple(t.text for t in episode.turns)
        if episode.ending == "segment":
            so_far[key] = script
        elif script and not episode.failure:
            yield episode, script


def _is_about(episode: Episode, task: Task) -> bool:
    """Whether the task's question is in the episode's opening, or is the one that it stored."""
    opening, _ = split_by_turn(episode)
    asked = Task("", messages=arranged(task.messages)).question or task.question
    return asked in Task("", messages=opening).question or asked == episode.question
