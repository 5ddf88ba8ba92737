"""A rubric: named, weighted parts, each scored per turn, on the outcome or within a group."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from mtrl.chat.actions import messages_of
from mtrl.config.base import Function, Settings, Weight, import_callable
from mtrl.config.objects import name_of
from mtrl.errors import Crash, EnvFailure, UsageError, named, unknown
from mtrl.rewards.judges.backend import BackendSettings
from mtrl.rewards.judges.judge import Judge, JudgeSettings, Ranker
from mtrl.runtime.background import SLOW_CALLS, Abandoned, awaited
from mtrl.runtime.outages import is_outage
from mtrl.types import Transcript, Usage

Per = Literal["turn", "outcome", "group"]
_CLASSIC_SIGNS = {"prompt", "completion", "answer", "state"}
_CLASSIC_ARGUMENTS = (*sorted(_CLASSIC_SIGNS), "info", "task")
_SUCCESS_ALONE = {"solved": {"score": "mtrl.rewards.answers:solved", "per": "outcome"}}


class PartSettings(Settings):
    score: Function | None = None
    judge: JudgeSettings | None = None
    per: Per
    weight: Weight = 1.0

    @model_validator(mode="after")
    def _has_one_scorer(self) -> Self:
        if (self.score is None) == (self.judge is None):
            raise ValueError("give either score (a function) or judge, and not both")
        if (self.per == "group") != bool(self.judge and self.judge.rank):
            raise ValueError("per: group and a judge's rank go together")
        return self


class Part:
    """One reward of a rubric: a function of the transcript, or a judge.

    With `per="turn"` it scores each turn, and with `per="outcome"` the whole episode. `name` is by
    default the function's.
    """

    def __init__(
        self,
        score: Callable[..., Any] | str | None = None,
        per: Per = "outcome",
        weight: float | Mapping[int, float] = 1.0,
        *,
        name: str | None = None,
        judge: Mapping[str, Any] | None = None,
    ):
        default = score.rpartition(":")[2] if isinstance(score, str) else name_of(score)
        self.name = name or ("judge" if score is None else default.strip("<>"))
        self.settings: dict[str, Any] = {"per": per, "weight": weight}
        self.settings |= {k: v for k, v in (("score", score), ("judge", judge)) if v is not None}
        PartSettings.parse(self.settings, f"reward function {self.name!r}")


Parts = Sequence[Part | Callable[..., Any]] | Mapping[str, Any]
"""A list of functions and `Part`s, or a mapping from names to those or to their settings."""


def named_parts(parts: Parts | None) -> dict[str, Any]:
    """Each part's settings by its name, as in a registry file. None rewards success."""
    if parts is None:
        return dict(_SUCCESS_ALONE)
    if isinstance(parts, Mapping):
        return {n: p if isinstance(p, Mapping) else _as_part(p).settings for n, p in parts.items()}
    by_name: dict[str, Any] = {}
    for part in map(_as_part, parts if isinstance(parts, list | tuple) else [parts]):
        if part.name in by_name:
            raise UsageError(
                f"rubric: two reward functions are called {part.name!r}; "
                "rename one with mtrl.Part(..., name=...)"
            )
        by_name[part.name] = part.settings
    if not by_name:
        raise UsageError("rubric: it needs at least one reward function")
    return by_name


def _as_part(given: Any) -> Part:
    return given if isinstance(given, Part) else Part(given)


class Rubric:
    step: int | None = None
    """The training step, counted from 0. Outside training, a schedule has its last weight."""
    defers_judges = False
    """True if the caller scores the judged parts, so as to ask about a whole batch at once."""
    errors: dict[str, str] | None = None
    """If it is set, a function that raises scores 0 for now, and its error is noted here."""

    def __init__(self, parts: Parts, weights: Mapping[str, Weight], backend: Mapping[str, Any]):
        """`weights` override the parts' weights, and `backend` the settings of all their judges."""
        parts = named_parts(parts)
        self.runner: Callable[[Callable[[], float]], float] = lambda call: call()
        for name in weights:
            if name not in parts:
                raise UsageError(f"weights: {unknown('reward function', name, parts)}")
        if backend and not any(part.get("judge") for part in parts.values()):
            raise UsageError("judge: this rubric has no judge")
        BackendSettings.check_keys(backend, "judge")
        self.parts: dict[str, PartSettings] = {}
        for name, part in parts.items():
            given = {"weight": weights[name]} if name in weights else dict[str, Any]()
            given |= {"judge": {**part["judge"], **backend}} if part.get("judge") else {}
            self.parts[name] = PartSettings.parse({**part, **given}, f"reward function {name!r}")
        self._scorers = {
            n: _as_scorer(import_callable(p.score)) for n, p in self.parts.items() if p.score
        }
        judged = {name: part.judge for name, part in self.parts.items() if part.judge}
        self.judges = {name: Judge(judge) for name, judge in judged.items() if not judge.rank}
        self.rankers = {name: Ranker(judge) for name, judge in judged.items() if judge.rank}

    def score(self, transcript: Transcript, per: Per) -> dict[str, float]:
        """The weighted value of each part of one kind."""
        return {
            name: self.weighted(name, self._unless_it_raises(name, transcript))
            for name, part in self.parts.items()
            if part.per == per and (part.score or (self.weight(name) and not self.defers_judges))
        }

    def of_the(self, rewards: Mapping[str, float], outcome: bool) -> dict[str, float]:
        """A step's rewards that belong to the outcome, or those that belong to its turn."""
        return {
            name: value
            for name, value in rewards.items()
            if (name in self.parts and self.parts[name].per != "turn") == outcome
        }

    def weight(self, name: str) -> float:
        """A schedule is interpolated linearly between its steps."""
        weight = self.parts[name].weight
        if not isinstance(weight, dict):
            return weight
        steps, values = zip(*sorted(weight.items()), strict=True)
        return float(values[-1] if self.step is None else np.interp(self.step, steps, values))

    def weighted(self, name: str, value: float) -> float:
        return self.weight(name) * value + 0.0  # adding 0.0 turns -0.0 into 0.0

    def usage(self) -> Usage:
        """What its judges have spent."""
        return sum((judge.usage for judge in (self.judges | self.rankers).values()), Usage())

    def value(self, name: str, transcript: Transcript) -> float:
        if judge := self.judges.get(name):
            [judgement] = judge.score([judge.case(transcript)])
            if judgement.score is None:
                raise EnvFailure(f"reward function {name!r} is missing: {judgement.problem}")
            return judgement.score
        try:
            with SLOW_CALLS.watching(f"the reward function {name}", "max_reward_seconds"):
                value = self.runner(lambda: float(awaited(self._scorers[name](transcript))))
        except Abandoned as error:
            raise Crash(f"reward function {name!r} failed: {error}") from None
        except (Exception, SystemExit) as error:
            kind = EnvFailure if is_outage(error) else Crash
            raise kind(f"reward function {name!r} failed: {named(error)}") from error
        if not math.isfinite(value):
            raise Crash(f"reward function {name!r} returned {value}")
        return value

    def _unless_it_raises(self, name: str, transcript: Transcript) -> float:
        try:
            return self.value(name, transcript)
        except Crash as crash:
            if self.errors is None:
                raise
            self.errors[name] = str(crash)
            return 0.0


def _as_scorer(function: Callable[..., Any]) -> Callable[[Transcript], Any]:
    """A reward function in verifiers' classic style, as a rubric part.

    One with none of the classic parameters is taken to want the transcript.
    """
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not _CLASSIC_SIGNS & set(parameters) and not (takes_any and len(parameters) == 1):
        return function
    for name, p in parameters.items():
        is_required = p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        if is_required and name not in _CLASSIC_ARGUMENTS:
            raise UsageError(
                f"{name_of(function)} needs {name}, but gets only {', '.join(_CLASSIC_ARGUMENTS)}"
            )

    def part(transcript: Transcript) -> Any:
        given = _classic_arguments(transcript)
        return function(**{k: v for k, v in given.items() if takes_any or k in parameters})

    return part


def _classic_arguments(transcript: Transcript) -> dict[str, Any]:
    task = transcript.task
    steps = (replace(step, action=replace(step.action, error=None)) for step in transcript.steps)
    completion = [message for turn, step in enumerate(steps) for message in messages_of(step, turn)]
    given = {
        "prompt": list(task.messages) or [{"role": "user", "content": task.question}],
        "completion": completion,
        "answer": task.answers[0] if task.answers else "",
        "info": {"id": task.id, "answers": list(task.answers)} | task.info,
        "task": task.kind or "default",
    }
    return given | {"state": given | {"turn": len(transcript.steps)}}
