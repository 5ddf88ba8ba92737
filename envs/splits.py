"""Which tasks are held out."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from mtrl.errors import UsageError
from mtrl.text import answer_words
from mtrl.types import Task

Split = Literal["all", "train", "test"]


def select(tasks: Sequence[Task], split: Split, test_fraction: float) -> Sequence[Task]:
    """The tasks of one split, in their order.

    The split follows a hash of the question, so no seed or row order moves it, and copies of a
    question stay on one side.
    """
    if split == "all":
        return tasks
    held_out = _held_out(tuple(task.question for task in tasks), test_fraction)
    return tuple(t for t, out in zip(tasks, held_out, strict=True) if out == (split == "test"))


@lru_cache(maxsize=4)  # a batch makes many copies of one environment
def _held_out(questions: tuple[str, ...], test_fraction: float) -> list[bool]:
    keys = [hashlib.sha256(" ".join(answer_words(q)).encode()).digest() for q in questions]
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        raise UsageError("holding tasks out takes at least 2 different questions; the data has 1")
    count = min(max(1, round(test_fraction * len(distinct))), len(distinct) - 1)
    return [key < distinct[count] for key in keys]
