"""Math problems, from a generator or from a file."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import lcm

from mtrl.chat.actions import content_text
from mtrl.config.objects import Source
from mtrl.envs.tasks.questions import NOT_PART_OF_A_TASK
from mtrl.errors import UsageError, cached_with_warnings, warn_once
from mtrl.files.records import Record, read_records, usable
from mtrl.rewards.math.checker import MAX_ANSWER_CHARS
from mtrl.rewards.math.notation import final_answer, marked_answer, tidy
from mtrl.types import Task

_GENERATED = 1500
_MAX_QUESTION_CHARS = 100_000
_QUESTION = ("question", "problem", "questions", "prompt")
_ANSWER = ("answer", "final_answer", "ground_truth", "answers", "reward_model", "solution")
# DAPO's and verl's prompts ask for other forms of answer than the box, which alone counts here.
_OTHER_FORMS = re.compile(
    r"^Solve the following math problem step by step\. The last line.{0,200}\n\n"
    r'|Remember to put your answer on its own line after "Answer:"\.$'
    r'|Let.s think step by step and output the final answer after "####"\.$'
)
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
    return question, f"math.lcm({first}, {second})", lcm(first, second)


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
        problem = Problem(str(number), question, (str(answer),), (), kind, program)
        problems.setdefault(question, problem)
    return tuple(problems.values())


@cached_with_warnings
def read(source: Source, version: str) -> tuple[Problem, ...]:
    """GSM8K, MATH, or any table of problems and answers."""
    records = read_records(source, _is_header, "problem and answer columns")
    if not (problems := tuple(usable(source, records, _problem, NOT_PART_OF_A_TASK))):
        raise UsageError(f"{source}: holds no problems")
    return problems


def _is_header(names: list[str]) -> bool:
    return any(name in names for name in _QUESTION) and any(name in names for name in _ANSWER)


def _problem(record: Record, number: int) -> Problem:
    question = _question(record)
    if not question or len(question) > _MAX_QUESTION_CHARS:
        raise record.error(
            f"needs a question or problem of 1 to {_MAX_QUESTION_CHARS:,} characters"
        )
    solutions = list(record.as_texts(record.get(*_ANSWER), "answer")) or [""]
    if record.get("answer") is None and record.get("final_answer"):  # its list holds the parts
        solutions = [", ".join(solutions)]
    answers, solution = tuple(_answer_in(record, text) for text in solutions), solutions[0]
    # GSM8K's solutions note each use of a calculator.
    program = "\n".join(f"print({note})" for note in _CALCULATOR_NOTE.findall(solution))
    name = record.text("unique_id", "id") or str(number)
    info = record.other_fields(("unique_id", "id"), _QUESTION, _ANSWER)
    return Problem(name, question, answers, (), record.text("subject", "type"), program, info=info)


def _question(record: Record) -> str:
    if record.get(*_QUESTION[:-1]) is not None or not isinstance(record.get("prompt"), list):
        return _OTHER_FORMS.sub("", record.text(*_QUESTION)).strip()
    chat = [(m.text("role"), content_text(m.get("content"))) for m in record.children("prompt")]
    asked = [text for role, text in chat if role != "system"]
    if len(asked) != 1:
        raise record.error("its prompt must hold one message from the user")
    if len(chat) > 1:
        warn_once(
            "Warning: the system messages of these prompts are not used; mtrl/math has its own."
        )
    return _OTHER_FORMS.sub("", asked[0].strip()).strip()


def _answer_in(record: Record, solution: str) -> str:
    answer = marked_answer(solution)
    is_prose = " " in solution and not final_answer(solution)
    if answer is None and record.get(*_ANSWER[:-1]) is None and is_prose:
        raise record.error(r"its solution marks no answer, by \boxed{} or a last line with ####")
    answer = solution if answer is None else answer
    if len(answer) > MAX_ANSWER_CHARS or not tidy(answer):
        raise record.error(f"needs an answer of 1 to {MAX_ANSWER_CHARS:,} characters")
    return answer
