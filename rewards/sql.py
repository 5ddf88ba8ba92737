"""Execution match, and the rubric parts for turns that query a database."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mtrl.types import Step, Transcript

Row = tuple[int | float | str | bytes | None, ...]
MatchRule = Literal["spider", "bird"]


@dataclass(frozen=True)
class QueryOutput:
    """What the `query` tool returns. The policy sees only the text."""

    text: str
    shows_a_clue: bool
    matches_the_gold: bool

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class RightAnswer(Step):
    """A final turn whose query gives the gold's rows."""


def execution_match(
    rows: Sequence[Row], gold: Sequence[Row], gold_sql: str, rule: MatchRule
) -> bool:
    """BIRD compares sets of rows.

    Spider compares multisets, or lists if the gold has ORDER BY, with the columns in any order.
    """
    if rule == "bird":
        return set(rows) == set(gold)
    columns, gold_columns = (list(zip(*table, strict=True)) for table in (rows, gold))
    if (len(rows), len(columns)) != (len(gold), len(gold_columns)):
        return False
    if Counter(columns) == Counter(gold_columns):
        return True
    return "order by" not in gold_sql.lower() and _can_arrange([], Counter(columns), gold_columns)


def found_a_clue(transcript: Transcript) -> float:
    """1 on the first turn whose rows show a value that the gold query spells, or that is right.

    So every solved episode earns it, and looking around first adds nothing.
    """
    return _first_turn_with(transcript, "shows_a_clue", "matches_the_gold")


def found_the_rows(transcript: Transcript) -> float:
    """1 on the first turn that runs a right query, or answers with one."""
    return _first_turn_with(transcript, "matches_the_gold")


def _first_turn_with(transcript: Transcript, *flags: str) -> float:
    def has_it(step: Step) -> bool:
        shown = (getattr(result.value, flag, False) for result in step.results for flag in flags)
        return isinstance(step, RightAnswer) or any(shown)

    *earlier, last = transcript.steps
    return float(has_it(last) and not any(map(has_it, earlier)))


def _can_arrange(placed: list[Row], left: Counter[Row], gold: list[Row]) -> bool:
    """Place one column at a time, and go back as soon as the rows so far differ from the gold's."""
    if Counter(zip(*placed, strict=True)) != Counter(zip(*gold[: len(placed)], strict=True)):
        return False
    return not left or any(
        _can_arrange([*placed, column], left - Counter([column]), gold) for column in left
    )
