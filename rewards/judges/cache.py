"""Answers that were paid for once, on disk. Processes may share it, and it is safe to delete."""

import logging
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cache
from typing import Any

from mtrl.files.cache import cache_folder

_FILE = "judgements-1.sqlite"  # the number is the format's version


def look_up(keys: Sequence[str]) -> dict[str, float]:
    query = "SELECT key, yes FROM answers WHERE key = ?"
    return _using(lambda db: dict(row for key in keys for row in db.execute(query, [key]))) or {}


def keep(answers: Mapping[str, float]) -> None:
    _using(lambda db: db.executemany("REPLACE INTO answers VALUES (?, ?)", answers.items()))


def _using(job: Callable[[sqlite3.Connection], Any]) -> Any:
    path = cache_folder() / _FILE
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=30)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, yes REAL)")
            return job(database)
    except (OSError, sqlite3.Error) as error:
        _warn_once(f"Judgements are not cached, since {path} cannot be used: {error}")
        return None


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("mtrl").warning(message)
