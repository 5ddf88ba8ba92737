"""The kinds of error that are not bugs, and warnings."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache


class UsageError(ValueError):
    """A mistake in what the user gave: an option, a file, a model, a run folder."""


class SetupError(UsageError):
    """A tool lacks something that no episode can do without, such as a sandbox or a key."""


class EnvFailure(RuntimeError):
    """A server or scorer broke. The policy is not to blame, so the episode goes unscored."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, and offer the nearest that is."""
    choices = sorted(known)
    if nearest := get_close_matches(name, choices, n=1):
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; choose from: {', '.join(choices) or '(none)'}"


@cache
def warn_once(message: str) -> None:
    logging.getLogger("mtrl").warning(message)
