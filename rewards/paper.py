"""The rubric of arXiv 2505.11821 (v1), with our tags in place of its own.

It is kept as published, holes included: substrings count as answers, and any call is paid. Only an
answer in tags earns anything.
"""

from collections.abc import Iterable
from statistics import fmean

from mtrl.chat.actions import ANSWER, CALL, END_ANSWER, END_CALL, END_THINK, THINK, parse_action
from mtrl.rewards.tool_use import first_tool_run
from mtrl.types import Transcript

_REASONING = ((THINK, END_THINK),)
_ACTING = ((CALL, END_CALL), (ANSWER, END_ANSWER))


def tool_execution(transcript: Transcript) -> float:
    """The share of this turn's calls that ran."""
    results = transcript.steps[-1].results
    return fmean(result.ok for result in results) if results else 0.0


def answer_in_results(transcript: Transcript) -> float:
    """1 if the episode's first search result has an answer in it."""
    found = " ".join(result.text for result in transcript.steps[-1].results if result.ok)
    return first_tool_run(transcript) and _has_substring(found, transcript.task.answers)


def answer_present(transcript: Transcript) -> float:
    """1 if the answer contains a gold answer."""
    return _has_substring(_tagged_answer(transcript), transcript.task.answers)


def exact_match(transcript: Transcript) -> float:
    """1 if the answer equals a gold answer, apart from upper and lower case."""
    answer = _tagged_answer(transcript).lower()
    return float(any(answer == gold.lower().strip() for gold in transcript.task.answers))


def xml_format(transcript: Transcript) -> float:
    """Per turn: 0.2, and 0.2 each for having reasoning, having an action, opening, and closing."""
    return _mean(_format(step.action.text.strip()) for step in transcript.steps)


def tag_usage(transcript: Transcript) -> float:
    """Per turn, the mean of 1 - |count - 1| over both tags of each pair that it uses."""
    return _mean(_tag_usage(step.action.text) for step in transcript.steps)


def _tagged_answer(transcript: Transcript) -> str:
    return (transcript.answer and parse_action(transcript.steps[-1].action.text).answer) or ""


def _format(text: str) -> float:
    some_block = any(
        closer in text.partition(opener)[2] for opener, closer in (*_REASONING, *_ACTING)
    )
    sections = sum(bool(_pairs_used(text, pairs)) for pairs in (_REASONING, _ACTING))
    ends = text.startswith(THINK) + text.endswith((END_CALL, END_ANSWER))
    return (1 + some_block * sections + ends) / 5


def _tag_usage(text: str) -> float:
    pairs = _pairs_used(text, (*_REASONING, *_ACTING))
    return _mean(1 - abs(text.count(tag) - 1) for pair in pairs for tag in pair)


def _pairs_used(text: str, pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [pair for pair in pairs if any(tag in text for tag in pair)]


def _has_substring(text: str, answers: Iterable[str]) -> float:
    return float(any(answer.lower() in text.lower() for answer in answers))


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0.0])
