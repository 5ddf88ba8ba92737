"""Rubric parts for what one role says to another."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtrl.rewards.evidence import retrieved
from mtrl.text import contains_phrase
from mtrl.types import Step, Task, Transcript

ASKER, TELLER = "asker", "teller"
SENT = "Sent."


@dataclass(frozen=True, slots=True)
class Said:
    """What a tool returns to send a message, which makes it the other role's move."""

    text: str

    def __str__(self) -> str:
        return SENT


def said_by(role: str, steps: Sequence[Step]) -> list[str]:
    """Of several in a turn, only the last is heard."""
    by_turn = (
        [r.value.text for r in s.results if isinstance(r.value, Said)]
        for s in steps
        if s.role == role
    )
    return [texts[-1] for texts in by_turn if texts]


def asked_about_evidence(transcript: Transcript) -> float:
    """The share of the evidence's titles that the asker has just named for the first time."""
    titles = [passage.title for passage in transcript.task.evidence]
    return _newly_said(ASKER, titles, transcript.steps) / max(1, len(titles))


def passed_on_a_link(transcript: Transcript) -> float:
    """The same for the teller, and the names that lead on, if it has found them by a search."""
    task, steps = transcript.task, transcript.steps
    links, found = _links(task), retrieved(task, steps)
    seen = [link for link in links if any(contains_phrase(p.text, link) for p in found)]
    return _newly_said(TELLER, seen, steps) / len(links)


def _links(task: Task) -> list[str]:
    titles = (passage.title for passage in task.evidence)
    not_given = (title for title in titles if not contains_phrase(task.question, title))
    return [*not_given, task.answers[0]]


def _newly_said(role: str, names: Sequence[str], steps: Sequence[Step]) -> int:
    now, before = ("\n".join(said_by(role, span)) for span in (steps[-1:], steps[:-1]))
    return sum(contains_phrase(now, name) and not contains_phrase(before, name) for name in names)
