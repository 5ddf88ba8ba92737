"""Execution match, and the rubric parts for turns that query a database."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from mtrl.rewards.tool_use import first_time
from mtrl.types import Step, Transcript

ResultRow = tuple[int | float | str | bytes | None, ...]
MatchRule = Literal["spider", "spider-evaluator", "bird"]
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--.*|/\*(?s:.*?)(?:\*/|\Z)|\w+|\S""")
_FILLERS = {"select", "from", "as", "on", "by", "inner", "asc", *"().,;=*"}
_MAX_CHARS = 20_000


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
    rows: Sequence[ResultRow], gold: Sequence[ResultRow], gold_sql: str, rule: MatchRule
) -> bool:
    """BIRD compares sets of rows.

    Spider compares multisets, or lists if the gold sorts, with the columns in any order. Its own
    evaluator takes any ORDER BY for sorting, even one in a subquery.
    """
    if rule == "bird":
        return set(rows) == set(gold)
    columns, gold_columns = (list(zip(*table, strict=True)) for table in (rows, gold))
    if (len(rows), len(columns)) != (len(gold), len(gold_columns)):
        return False
    if Counter(columns) == Counter(gold_columns):
        return True
    is_sorted = _sorts(gold_sql, at_any_depth=rule == "spider-evaluator")
    return not is_sorted and _can_arrange([], Counter(columns), gold_columns)


def as_compared(sql: str, rule: MatchRule) -> str:
    """Spider's evaluator by default takes DISTINCT out of both queries."""
    if rule != "spider-evaluator":
        return sql
    return _TOKEN.sub(lambda token: "" if token[0].lower() == "distinct" else token[0], sql)


def found_a_clue(transcript: Transcript) -> float:
    """1 on the first turn whose rows show a value that the gold query spells, or that is right.

    So every solved episode earns it, and looking around first adds nothing.
    """
    return first_time(transcript, lambda step: _is_right(step) or _shows_a_clue(step))


def found_the_rows(transcript: Transcript) -> float:
    """1 on the first turn that runs a right query, or answers with one."""
    return first_time(transcript, _is_right)


def came_closer(transcript: Transcript) -> float:
    """How much more like the gold query this turn's is than any before. They add up to 1 at most.

    It ranks the episodes of a group in which all are wrong, which would otherwise teach nothing.
    """
    gold = _terms(transcript.task.answers[0])
    *earlier, last = (_likeness(step, gold) for step in transcript.steps)
    return max(0.0, last - max(earlier, default=0.0))


def _likeness(step: Step, gold: set[str]) -> float:
    """1 for a right query, else its share of terms in common with the gold: half, if it failed."""
    if _is_right(step):
        return 1.0
    queries = [(r.call.arguments.get("sql"), 1 if r.ok else 0.5) for r in step.results]
    queries += [(step.action.answer, 1)] if step.action.tidy else []
    tried = [(_terms(sql), share) for sql, share in queries if isinstance(sql, str)]
    scores = (share * len(terms & gold) / len(terms | gold) for terms, share in tried if terms)
    return max(scores, default=0)


def _terms(sql: str) -> set[str]:
    """Its tables, columns, values, functions and clauses. Aliases are the writer's to choose."""
    tokens = [token.strip("'\"`[]") for token in _tokens(sql[:_MAX_CHARS])]
    pairs = list(pairwise(tokens))
    aliases = {a for a, b in pairs if b == "."} | {b for a, b in pairs if a == "as"}
    names = {b for a, b in pairs if a in ("from", "join", ".")}
    return set(tokens) - (aliases - names) - _FILLERS


def _tokens(sql: str) -> Iterator[str]:
    return (token.lower() for token in _TOKEN.findall(sql) if not token.startswith(("--", "/*")))


def _is_right(step: Step) -> bool:
    matches = (getattr(result.value, "matches_the_gold", False) for result in step.results)
    return isinstance(step, RightAnswer) or any(matches)


def _shows_a_clue(step: Step) -> bool:
    return any(getattr(result.value, "shows_a_clue", False) for result in step.results)


def _sorts(sql: str, at_any_depth: bool) -> bool:
    depth = 0
    for token, following in pairwise(_tokens(sql)):
        depth += (token == "(") - (token == ")")
        if (token, following) == ("order", "by") and (at_any_depth or not depth):
            return True
    return False


def _can_arrange(placed: list[ResultRow], left: Counter[ResultRow], gold: list[ResultRow]) -> bool:
    """Place one column at a time, and go back as soon as the rows so far differ from the gold's."""
    if Counter(zip(*placed, strict=True)) != Counter(zip(*gold[: len(placed)], strict=True)):
        return False
    return not left or any(
        _can_arrange([*placed, column], left - Counter([column]), gold) for column in left
    )
