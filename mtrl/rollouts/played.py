"""An episode as it is handed to the judges, and as its journal keeps it once it has ended."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from mtrl.rewards.judges.questions import passages_in
from mtrl.types import Episode, Step, Task, Transcript

_EPISODES, _STEPS = TypeAdapter(list[Episode]), TypeAdapter(tuple[Step, ...])


@dataclass
class Rollout:
    """An episode, or one segment of it, with a record for each role."""

    transcript: Transcript
    seed: np.random.SeedSequence
    episodes: list[Episode] = field(default_factory=list)
    steps: list[list[int | None]] = field(default_factory=list)
    """For each turn of each record, the transcript's steps up to it."""
    earned_before: list[float] = field(default_factory=list)
    """For each record, the rewards of its earlier segments."""
    scores_lowest: bool = False
    """Its agent or its environment crashed on what the model wrote."""

    @property
    def has_ended(self) -> bool:
        return self.episodes[0].ending != "segment"

    def as_json(self, for_judges: bool) -> dict[str, Any]:
        steps = tuple(map(_as_judges_see_it, self.transcript.steps)) if for_judges else ()
        return {
            "transcript": _STEPS.dump_python(steps, warnings=False),
            "episodes": _EPISODES.dump_python(self.episodes, warnings=False),
            **{name: getattr(self, name) for name in ("steps", "earned_before", "scores_lowest")},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], task: Task, seed: np.random.SeedSequence) -> Self:
        transcript = Transcript(task, _STEPS.validate_python(stored["transcript"]))
        episodes = _EPISODES.validate_python(stored["episodes"])
        rest = stored["steps"], stored["earned_before"], stored["scores_lowest"]
        return cls(transcript, seed, episodes, *rest)


def _as_judges_see_it(step: Step) -> Step:
    results = (replace(result, value=passages_in(result)) for result in step.results)
    return Step(step.action, tuple(results), step.role, reply=step.reply, reward=step.reward)
