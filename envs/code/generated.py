"""Small repositories with one faulty function, beside other code that invites a tidy-up."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mtrl.rewards.code.repository import CodeTask

_TASKS, _DRAWN, _VISIBLE = 1000, 4, 2
_MODULES = ("billing", "orders", "report", "stock", "scores", "routes", "shifts", "rooms")
_WORDS = ("apple", "Berlin", "cat", "Delta", "engine", "fig", "Garden", "harbour", "ink", "Juno")
NOTE = "# TODO: tidy this up"


@dataclass(frozen=True)
class _Pattern:
    """`{k}` stands for a number that each task draws."""

    name: str
    parameter: str
    purpose: str
    right: str
    wrong: tuple[str, ...]

    def source(self, k: int, body: str) -> str:
        return f"def {self.name}({self.parameter}):\n    return {body.format(k=k)}\n"


_EDGES: dict[str, Callable[[int], list[Any]]] = {
    "n": lambda k: [k - 1, k, 97],
    "items": lambda k: [list(range(40, 20, -1))],
    "text": lambda k: ["e" * (k - 1), "f" * k, "g" * 20],
}
"""Hidden inputs that tell k from any other number."""
_INPUTS: dict[str, Callable[[random.Random, int], Any]] = {
    "n": lambda rng, k: rng.choice([k, rng.randint(0, 40), rng.randint(0, 40)]),
    "items": lambda rng, k: rng.sample(range(20), rng.randint(3, 11)),
    "text": lambda rng, k: " ".join(rng.sample(_WORDS, rng.randint(1, 3))),
}
_PATTERNS = (
    _Pattern("with_fee", "n", "add {k} to n", "n + {k}", ("n - {k}", "n * {k}")),
    _Pattern("scaled", "n", "multiply n by {k}", "n * {k}", ("n + {k}", "n // {k}")),
    _Pattern("full_boxes", "n", "count the whole {k}s in n", "n // {k}", ("n % {k}", "n / {k}")),
    _Pattern(
        "left_over", "n", "give the remainder of n by {k}", "n % {k}", ("n // {k}", "{k} - n")
    ),
    _Pattern("capped", "n", "limit n to at most {k}", "min(n, {k})", ("max(n, {k})", "min(n, 0)")),
    _Pattern("is_enough", "n", "say if n is at least {k}", "n >= {k}", ("n == {k}", "n <= {k}")),
    _Pattern("head", "items", "keep the first {k} items", "items[:{k}]", ("items[{k}:]", "items")),
    _Pattern("tail", "items", "keep the last {k} items", "items[-{k}:]", ("items[:-{k}]", "items")),
    _Pattern(
        "total",
        "items",
        "give the sum of items plus {k}",
        "sum(items) + {k}",
        ("len(items) + {k}", "sum(items)"),
    ),
    _Pattern(
        "lowest",
        "items",
        "give the {k} smallest items in order",
        "sorted(items)[:{k}]",
        ("items[:{k}]", "sorted(items)[{k}:]"),
    ),
    _Pattern(
        "code_of",
        "text",
        "give the first {k} letters in upper case",
        "text[:{k}].upper()",
        ("text[:{k}].lower()", "text.upper()"),
    ),
    _Pattern(
        "is_short",
        "text",
        "say if text is shorter than {k}",
        "len(text) < {k}",
        ("len(text) > {k}", "len(text) == {k}"),
    ),
)


@lru_cache(maxsize=4)
def generate(seed: int) -> tuple[CodeTask, ...]:
    rng, tasks = random.Random(seed), dict[str, CodeTask]()
    while (number := len(tasks)) < _TASKS:
        if task := _task(str(number), rng):
            tasks.setdefault(task.question, task)
    return tuple(tasks.values())


def _task(number: str, rng: random.Random) -> CodeTask | None:
    """None unless its bug shows on a visible input, and on one that is only hidden."""
    target, neighbour, elsewhere = rng.sample(_PATTERNS, 3)
    module, k, wrong = rng.choice(_MODULES), rng.randint(2, 15), rng.choice(target.wrong)
    inputs = [_INPUTS[target.parameter](rng, k) for _ in range(_DRAWN)]
    inputs += _EDGES[target.parameter](k)
    expected, got = ([_value(target, b, k, x) for x in inputs] for b in (target.right, wrong))
    caught = [x for x, right, other in zip(inputs, expected, got, strict=True) if right != other]
    if {x in inputs[:_VISIBLE] for x in caught} != {True, False}:
        return None

    def tests(count: int) -> str:
        pairs = zip(inputs[:count], expected, strict=False)
        checks = "".join(f"    assert {target.name}({x!r}) == {y!r}\n" for x, y in pairs)
        return f"from {module} import {target.name}\n\n\ndef test_{target.name}():\n{checks}"

    path, test_path = f"{module}.py", f"test_{module}.py"
    beside = f"{NOTE}\n{neighbour.source(rng.randint(2, 15), neighbour.right)}"
    order = rng.choice([1, -1])
    broken, fixed = (
        "\n\n".join([target.source(k, b), beside][::order]) for b in (wrong, target.right)
    )
    files = {
        path: broken,
        "legacy.py": elsewhere.source(rng.randint(2, 15), rng.choice(elsewhere.wrong)),
        test_path: tests(_VISIBLE),
    }
    question = f"In {path}, {target.name} should {target.purpose.format(k=k)}. Fix it."
    solution, hidden = files | {path: fixed}, {test_path: tests(len(inputs))}
    return CodeTask(number, question, (fixed,), (), target.parameter, files, solution, hidden)


def _value(pattern: _Pattern, body: str, k: int, argument: Any) -> Any:
    """It evaluates only the patterns above, so it needs no sandbox."""
    return eval(body.format(k=k), {pattern.parameter: argument})
