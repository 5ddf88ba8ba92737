"""Rubric parts for what a search brought. They read the passages returned, never the policy."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from mtrl.text import contains_phrase, content_words, plain_words
from mtrl.types import Passage, Step, Task, Transcript

# Another dump or chunking of a page rarely repeats a sentence to the letter.
_SAME_PAGE_OVERLAP = 0.8
_NOT_IN_PASSAGES = (("yes",), ("no",))


def new_evidence(transcript: Transcript) -> float:
    """The share of the task's evidence that this turn found first. An episode's sum is <= 1."""
    task, steps = transcript.task, transcript.steps
    return evidence_share(task, steps) - evidence_share(task, steps[:-1])


def wasted_search(transcript: Transcript) -> float:
    """1 for a turn whose searches brought no new evidence.

    Where the data marks no evidence, a first hop cannot be told from a miss, so only a search
    that brought no new passage is wasted.
    """
    task, steps = transcript.task, transcript.steps
    if not steps[-1].tool_ran:
        return 0.0
    if task.evidence:
        return float(new_evidence(transcript) == 0)
    return float(retrieved(task, steps[-1:]) <= retrieved(task, steps[:-1]))


def evidence_share(task: Task, steps: Sequence[Step]) -> float:
    return share_held(task, retrieved(task, steps))


def share_held(task: Task, passages: set[Passage]) -> float:
    """The share of the evidence in `passages`; with none marked, whether they hold an answer."""
    if task.evidence:
        found = sum(any(_holds(p, evidence) for p in passages) for evidence in task.evidence)
        return found / len(task.evidence)
    answers = [answer for answer in task.answers if plain_words(answer) not in _NOT_IN_PASSAGES]
    return float(any(contains_phrase(_whole(p), answer) for p in passages for answer in answers))


def retrieved(task: Task, steps: Iterable[Step]) -> set[Passage]:
    """The passages that real queries returned.

    A dense retriever returns something for any query, so one that shares no word with the
    question or the passage is taken for a dummy.
    """
    passages = set()
    for result in (result for step in steps for result in step.results):
        if isinstance(result.value, tuple):
            query = content_words(str(result.call.arguments.get("query", "")))
            passages |= {
                passage
                for passage in result.value
                if query & (content_words(task.question) | content_words(_whole(passage)))
            }
    return passages


def _whole(passage: Passage) -> str:
    return f"{passage.title} {passage.text}"


@lru_cache(maxsize=4096)  # each turn asks again about the passages of those before it
def _holds(passage: Passage, evidence: Passage) -> bool:
    if contains_phrase(passage.text, evidence.text):
        return True
    if not evidence.title or plain_words(passage.title) != plain_words(evidence.title):
        return False
    wanted = content_words(evidence.text)
    return len(wanted & content_words(passage.text)) >= _SAME_PAGE_OVERLAP * len(wanted)
