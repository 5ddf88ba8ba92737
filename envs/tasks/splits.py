"""Which tasks are trained on, and which are held out."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mtrl.envs.core.options import ChatOptions
from mtrl.errors import UsageError, cached_with_warnings, unknown, warn_once
from mtrl.text import question_key
from mtrl.types import Task


class SplitRule(NamedTuple):
    key: str | None
    """The value of the option `split_by`."""
    has_test_data: bool


def select_split(
    tasks: Sequence[Task], test_tasks: Sequence[Task] | None, options: ChatOptions
) -> Sequence[Task]:
    """The tasks of one split, in their order.

    Without `test_tasks` it follows a hash of the question, or of the value of `split_by`. So no
    seed or row order moves it, and tasks that share that text stay on one side.
    """
    texts = _texts(tasks, key := options.split_by)
    if test_tasks is not None:
        if options.test_data is not None:
            _warn_of_overlap(texts, _texts(test_tasks, key), key)
            if "test_fraction" in options.model_fields_set:
                warn_once("Note: test_fraction has no effect, because test_data is used whole.")
        return {"train": tasks, "test": test_tasks, "all": (*tasks, *test_tasks)}[options.split]
    if options.split == "all":
        return tasks
    pairs = zip(tasks, _held_out(texts, key, options.test_fraction), strict=True)
    return tuple(task for task, is_out in pairs if is_out == (options.split == "test"))


def split_keys(tasks: Sequence[Task], key: str | None) -> list[bytes]:
    """Tasks with equal keys belong to the same split."""
    return _hashed(_texts(tasks, key), key)


def _texts(tasks: Sequence[Task], key: str | None) -> tuple[str, ...]:
    if key is None:
        return tuple(task.question for task in tasks)
    values = [task.info.get(key, task.id if key == "id" else None) for task in tasks]
    for task, value in zip(tasks, values, strict=True):
        if value in (None, ""):
            known = {"id", *(name for name, other in task.info.items() if other not in (None, ""))}
            raise UsageError(f"split_by: task {task.id} has an {unknown('info key', key, known)}")
    return tuple(map(_as_text, values))


def _as_text(value: object) -> str:
    """The same for a value that a table has padded, or has spelled as 7.0 or in another form."""
    return re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFKC", str(value)).strip())


def _hashed(texts: Sequence[str], key: str | None) -> list[bytes]:
    return [hashlib.sha256(ascii(t).encode()).digest() if key else question_key(t) for t in texts]


@lru_cache(maxsize=8)  # a batch makes many copies of one environment
def _held_out(texts: tuple[str, ...], key: str | None, test_fraction: float) -> list[bool]:
    digests = _hashed(texts, key)
    distinct = sorted(set(digests))
    if len(distinct) < 2:
        compared = f"values of {key}" if key else "questions"
        raise UsageError(
            f"holding tasks out takes at least 2 different {compared}; the data has 1. "
            "Give test_data, or name a column that tells the tasks apart as split_by"
        )
    count = min(max(1, round(test_fraction * len(distinct))), len(distinct) - 1)
    return [digest < distinct[count] for digest in digests]


@cached_with_warnings
def _warn_of_overlap(train: tuple[str, ...], test: tuple[str, ...], key: str | None) -> None:
    trained = set(_hashed(train, key))
    pairs = zip(test, _hashed(test, key), strict=True)
    if shared := [text for text, digest in pairs if digest in trained]:
        warn_once(
            f"Warning: {len(shared):,} of the {len(test):,} tasks of test_data share their "
            f"{key or 'question'} with a training task, such as {shared[0]!r:.80}. They are "
            "scored all the same."
        )
