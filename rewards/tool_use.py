"""Rubric parts for using tools at all."""

from collections.abc import Callable

from mtrl.text import content_words
from mtrl.types import Step, Transcript


def first_tool_run(transcript: Transcript) -> float:
    """1 on the first turn in which a tool ran, so that repeating calls earns nothing."""
    return first_time(transcript, lambda step: step.tool_ran)


def first_relevant_call(transcript: Transcript) -> float:
    """1 for the first tool call that ran and has a word of the question in it."""
    asked = content_words(transcript.task.question)

    def relevant(step: Step) -> bool:
        values = (v for result in step.results if result.ok for v in result.call.arguments.values())
        return any(asked & content_words(str(value)) for value in values)

    return first_time(transcript, relevant)


def first_time(transcript: Transcript, holds: Callable[[Step], object]) -> float:
    """1 if `holds` is true of the last turn and of no earlier one, so that repeats earn nothing."""
    *earlier, last = transcript.steps
    return float(bool(holds(last)) and not any(map(holds, earlier)))
