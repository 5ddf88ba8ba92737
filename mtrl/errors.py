"""The kinds of error that are not bugs, and warnings."""

import logging
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache, lru_cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from mtrl.redaction import scrubbed

_Function = TypeVar("_Function", bound=Callable[..., Any])
_WARNING = "Warning: "
_collecting: dict[object, list[str]] = {}


class UsageError(ValueError):
    """A mistake in what the user gave: an option, a file, a model, a run folder."""


class BadRow(UsageError):
    """One record of a file cannot be used. In a big file it is left out."""


class SetupError(UsageError):
    """A tool lacks something that no episode can do without, such as a sandbox or a key."""


class NoDemonstrator(UsageError):
    @property
    def fact(self) -> str:
        """The message without its advice, which is about the warm-up."""
        return str(self).partition(":")[0]


class EnvFailure(RuntimeError):
    """A server or scorer broke. The policy is not to blame, so the episode goes unscored."""


class Crash(EnvFailure):
    """The user's code raised, and nothing was down. The policy may have caused that."""


class NotReplayable(EnvFailure):
    """A journal cannot bring its episode back, which therefore starts over."""


def named(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    place = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in frames)
    return f"{type(error).__name__}: {' '.join(scrubbed(str(error))[:300].split())}{place}"


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, and offer the nearest that is."""
    choices = sorted(known)
    if nearest := get_close_matches(name, choices, n=1):
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; choose from: {', '.join(choices) or '(none)'}"


def warn_once(message: str) -> None:
    """A message that begins with "Warning: " bears on a result, and so goes into it too."""
    message = scrubbed(message)
    if message.startswith(_WARNING):
        text = message.removeprefix(_WARNING)
        for warnings in list(_collecting.values()):
            warnings += [text] * (text not in warnings)
    log_once(message)


@cache
def log_once(message: str) -> None:
    logging.getLogger("mtrl").warning(message)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Those of every thread, whether or not they have been shown before."""
    warnings = _collecting[key := object()] = []
    try:
        yield warnings
    finally:
        del _collecting[key]


def cached_with_warnings(function: _Function) -> _Function:
    """For a reader. What it left out of a file bears on every later result from that file."""

    @lru_cache(maxsize=8)
    def remembered(*arguments: Any) -> tuple[Any, list[str]]:
        with collected_warnings() as warnings:
            return function(*arguments), warnings

    @wraps(function)
    def reader(*arguments: Any) -> Any:
        value, warnings = remembered(*arguments)
        for warning in warnings:
            warn_once(_WARNING + warning)
        return value

    return cast(_Function, reader)
