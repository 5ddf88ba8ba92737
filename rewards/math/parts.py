"""Rubric parts for math problems that are solved with a `python` tool."""

import re
from fractions import Fraction

from mtrl.rewards.math.checker import MAX_ANSWER_CHARS, same_answer
from mtrl.rewards.math.notation import last_box, plain_number, tidy
from mtrl.rewards.sentences import states
from mtrl.types import Step, Task, ToolResult, Transcript

_NUMBER = re.compile(r"(?<![\w.])\d{1,40}(?:\.\d{1,40})?")
_WORD = re.compile(r"(?<![\\\w])[A-Za-z]{2,} |\*\*")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3})")
_SHOWN_DIGITS = 12  # of a float, beyond which lies its rounding error


def is_correct(transcript: Transcript) -> float:
    """1 if the boxed answer is `math_equal` to the gold, or a sentence gives the gold's number."""
    return float(any(_says(transcript, gold) for gold in transcript.task.answers))


def computed_the_answer(transcript: Transcript) -> float:
    """1 on the first turn that works out the right answer, in its code or in its reply."""

    def found(step: Step) -> bool:
        task = transcript.task
        return any(_works_out(task, r, gold) for r in step.results for gold in task.answers)

    *earlier, last = transcript.steps
    return float(not any(map(found, earlier)) and (found(last) or bool(is_correct(transcript))))


def used_the_output(transcript: Transcript) -> float:
    """1 if the final answer is right, or is one that the episode's code worked out."""
    return is_correct(transcript) or float(is_from_output(transcript))


def is_from_output(transcript: Transcript) -> bool:
    task, results = transcript.task, [r for step in transcript.steps for r in step.results]
    values = [transcript.answer or "", *(_last_value(result.text) for result in results)]
    said = [value for value in values if _says(transcript, value)]
    return any(_works_out(task, result, value) for result in results for value in said)


def _says(transcript: Transcript, value: str) -> bool:
    if not (answer := transcript.answer) or len(value) > MAX_ANSWER_CHARS:
        return False
    is_a_sentence = last_box(transcript.steps[-1].action.text) is None and _WORD.search(answer)
    if is_a_sentence and plain_number(tidy(value)) is not None:
        return states(answer, [value], transcript.task.question)
    return same_answer(answer, value)


def _works_out(task: Task, result: ToolResult, value: str) -> bool:
    """The output ends on the value, and the code starts from the problem instead of stating it."""
    if not result.ok or len(value) > MAX_ANSWER_CHARS:
        return False
    written = _numbers(str(result.call.arguments.get("code", "")))
    given = _numbers(_THOUSANDS.sub("", task.question))
    if given and not given & written:
        return False
    number = plain_number(tidy(value))
    if number is not None and abs(number) in (written if len(written) == 1 else written - given):
        return False
    return same_answer(_last_value(result.text), value)


def _last_value(output: str) -> str:
    value = re.split(r"[:=]", output.strip().rpartition("\n")[2])[-1].strip()
    if re.fullmatch(r"-?\d{1,15}\.\d{13,20}", value):
        return f"{float(value):.{_SHOWN_DIGITS}f}"
    return value


def _numbers(text: str) -> set[Fraction]:
    return {Fraction(number) for number in _NUMBER.findall(text) if number.isascii()}
