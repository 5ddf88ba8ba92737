"""Math problems, from a generator or from a file."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from mtrl.errors import UsageError
from mtrl.files.records import Record, read_records
from mtrl.rewards.math.checker import MAX_ANSWER_CHARS
from mtrl.rewards.math.notation import marked_answer, tidy
from mtrl.types import Task

_GENERATED = 1500
_MAX_QUESTION_CHARS = 100_000
_QUESTION = ("question", "problem", "questions")
_ANSWER = ("answer", "final_answer", "ground_truth", "answers", "solution")
_CALCULATOR_NOTE = re.compile(r"<<([-+*/(). \d]{1,200})=[^<>]*>>")
_GOODS = ("bolts", "tiles", "seeds", "candles", "stamps", "beads")


@dataclass(frozen=True, slots=True)
class Problem(Task):
    program: str = ""
    """Code that works it out, where that is known."""


_Drawn = tuple[str, str, int]
"""A question, an expression for its answer, and that answer."""


def _stock(rng: random.Random) -> _Drawn:
    crates, each, sold = rng.randint(23, 98), rng.randint(112, 989), rng.randint(101, 1999)
    question = (
        f"A shop has {crates} crates of {each} {rng.choice(_GOODS)} and sells {sold}. "
        "How many are left?"
    )
    return question, f"{crates} * {each} - {sold}", crates * each - sold


def _shares(rng: random.Random) -> _Drawn:
    teams, each, first = rng.randint(12, 49), rng.randint(153, 989), rng.randint(1001, 1799)
    second = teams * each - first
    question = (
        f"Two bins hold {first} and {second} {rng.choice(_GOODS)}. "
        f"They are shared among {teams} teams. How many does each team get?"
    )
    return question, f"({first} + {second}) // {teams}", each


def _remainder(rng: random.Random) -> _Drawn:
    base, power, divisor = rng.randint(12, 99), rng.randint(11, 60), rng.randint(101, 997)
    question = f"What is the remainder when {base} to the power {power} is divided by {divisor}?"
    return question, f"{base} ** {power} % {divisor}", pow(base, power, divisor)


def _range_sum(rng: random.Random) -> _Drawn:
    low, high = rng.randint(11, 299), rng.randint(300, 999)
    question = f"What is the sum of the whole numbers from {low} to {high}?"
    return question, f"sum(range({low}, {high} + 1))", (low + high) * (high - low + 1) // 2


def _meeting(rng: random.Random) -> _Drawn:
    first, second = (rng.choice([4, 6, 9]) * rng.randint(11, 59) for _ in range(2))
    question = (
        f"One bell rings every {first} seconds and another every {second}. "
        "They ring together now. In how many seconds do they next ring together?"
    )
    return question, f"math.lcm({first}, {second})", first * second // gcd(first, second)


_KINDS: dict[str, Callable[[random.Random], _Drawn]] = {
    "stock": _stock,
    "shares": _shares,
    "remainder": _remainder,
    "range sum": _range_sum,
    "meeting": _meeting,
}


@lru_cache(maxsize=4)
def generate(seed: int) -> tuple[Problem, ...]:
    """Their numbers are too large for a small model's head, so that the tool is worth its while."""
    rng, problems, kinds = random.Random(seed), dict[str, Problem](), list(_KINDS)
    while (number := len(problems)) < _GENERATED:
        kind = kinds[number % len(kinds)]
        question, expression, answer = _KINDS[kind](rng)
        program = "import math; " * ("math." in expression) + f"print({expression})"
        problems.setdefault(
            question, Problem(str(number), question, (str(answer),), (), kind, program)
        )
    return tuple(problems.values())


@lru_cache(maxsize=4)
def read(source: str, version: str) -> tuple[Problem, ...]:
    """GSM8K, MATH, or any table of problems and answers."""
    records = read_records(source, _is_header, "problem and answer columns")
    if not (problems := tuple(_problem(record, n) for n, record in enumerate(records))):
        raise UsageError(f"{source}: holds no problems")
    return problems


def _is_header(names: list[str]) -> bool:
    return any(name in names for name in _QUESTION) and any(name in names for name in _ANSWER)


def _problem(record: Record, number: int) -> Problem:
    question, solution = record.text(*_QUESTION), record.text(*_ANSWER)
    if not question or len(question) > _MAX_QUESTION_CHARS:
        raise record.error(
            f"needs a question or problem of 1 to {_MAX_QUESTION_CHARS:,} characters"
        )
    answer = marked_answer(solution)
    if answer is None and record.get(*_ANSWER[:-1]) is None and " " in solution:
        raise record.error(r"its solution marks no answer, by \boxed{} or a last line with ####")
    answer = solution if answer is None else answer
    if len(answer) > MAX_ANSWER_CHARS or not tidy(answer):
        raise record.error(f"needs an answer of 1 to {MAX_ANSWER_CHARS:,} characters")
    # GSM8K's solutions note each use of a calculator.
    program = "\n".join(f"print({note})" for note in _CALCULATOR_NOTE.findall(solution))
    name = record.text("unique_id", "id") or str(number)
    return Problem(name, question, (answer,), (), record.text("subject", "type"), program)
