"""The kinds of error that are not bugs, and warnings."""

import logging
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from pathlib import Path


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


def named(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    place = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in frames)
    return f"{type(error).__name__}: {' '.join(str(error)[:300].split())}{place}"


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, and offer the nearest that is."""
    choices = sorted(known)
    if nearest := get_close_matches(name, choices, n=1):
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; choose from: {', '.join(choices) or '(none)'}"


@cache
def warn_once(message: str) -> None:
    logging.getLogger("mtrl").warning(message)
