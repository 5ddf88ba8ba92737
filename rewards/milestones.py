"""Rubric parts for tasks whose tools can tell when a step on the way is done."""

from dataclasses import dataclass

from mtrl.types import Step, Transcript


@dataclass(frozen=True, slots=True)
class MilestoneResult:
    """What such a tool returns."""

    text: str
    milestone: float = 0.0
    """The share of the task's milestones that the call reached."""
    noted: bool = False
    """It wrote down something that a later milestone needs."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class MilestoneAnswer(Step):
    """A turn whose answer, and no call, reached a milestone."""

    milestone: float = 0.0


def reached_a_milestone(transcript: Transcript) -> float:
    """1 for opening a gate, or answering correctly at the door."""
    return float(_share_reached(transcript.steps[-1]) > 0)


def noted_a_fact(transcript: Transcript) -> float:
    """1 for noting a sign's word under its name."""
    return float(any(getattr(r.value, "noted", False) for r in transcript.steps[-1].results))


def share_of_milestones(transcript: Transcript) -> float:
    """The share of the milestones that were reached."""
    return round(sum(map(_share_reached, transcript.steps)), 9)


def _share_reached(step: Step) -> float:
    values = [step, *(result.value for result in step.results)]
    return sum(v.milestone for v in values if isinstance(v, MilestoneAnswer | MilestoneResult))
