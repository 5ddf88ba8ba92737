"""A read-only SQLite database, whose queries run in worker processes that all episodes share."""

import atexit
import marshal
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Semaphore
from time import monotonic
from typing import Any

from mtrl.envs.sql.inside import worker
from mtrl.errors import EnvFailure
from mtrl.rewards.sql import Row

_WORKERS = 8
_SCHEMA = """SELECT name, sql FROM sqlite_master
WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"""
_SECONDS_FOR_THE_SCHEMA, _BYTES_OF_THE_SCHEMA = 60, 10**9


class QueryError(Exception):
    """A query was refused, was wrong, or went past a limit."""


@dataclass(frozen=True)
class Result:
    columns: list[str]
    rows: list[Row]
    reads_a_table: bool
    """False for a constant query, and for one that only looks at the schema."""


class Database:
    def __init__(self, source: Path | bytes, max_seconds: float, max_value_bytes: int):
        """`source` is a file, or a file's content."""
        self._source = str(source.resolve()) if isinstance(source, Path) else source
        self._max_seconds, self._max_value_bytes = max_seconds, max_value_bytes
        listing = self._ask(_SCHEMA, None, False, _SECONDS_FOR_THE_SCHEMA, _BYTES_OF_THE_SCHEMA)
        tables = dict(listing["rows"])
        self.schema, self._tables = "\n".join(tables.values()), {name.lower() for name in tables}

    def run(self, sql: str, max_rows: int | None = None, distinct: bool = False) -> Result:
        """Its first `max_rows` rows. With `distinct`, repeats are dropped and do not count."""
        reply = self._ask(sql, max_rows, distinct, self._max_seconds, self._max_value_bytes)
        return Result(reply["columns"], reply["rows"], bool(reply["read"] & self._tables))

    def _ask(
        self, sql: str, max_rows: int | None, distinct: bool, seconds: float, value_bytes: int
    ) -> Any:
        request = {"source": self._source, "sql": sql, "max_rows": max_rows, "distinct": distinct}
        reply = _workers_of(os.getpid()).ask(request | {"max_value_bytes": value_bytes}, seconds)
        if "error" in reply:
            raise QueryError(reply["error"])
        return reply


class _Workers:
    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._places = Semaphore(_WORKERS)
        atexit.register(lambda: list(map(_stop, self._idle)))

    def ask(self, request: dict[str, Any], seconds: float) -> Any:
        with self._places:
            process, started, reply = self._take_one(), monotonic(), b""
            assert process.stdin and process.stdout
            try:
                with suppress(OSError):
                    packed = marshal.dumps((seconds, request))
                    process.stdin.write(len(packed).to_bytes(8) + packed)
                    process.stdin.flush()
                    reply = process.stdout.read(int.from_bytes(process.stdout.read(8)))
            finally:
                (self._idle.append if reply else _stop)(process)
        if reply:
            return marshal.loads(reply)
        if monotonic() - started >= seconds:
            return {"error": f"the query took more than {seconds:g} seconds"}
        raise EnvFailure(f"the process that runs queries exited with status {process.returncode}")

    def _take_one(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            return self._idle.pop()
        command = [sys.executable, "-IS", worker.__file__]
        pipe = subprocess.PIPE  # a session of its own spares it the terminal's Ctrl-C
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)


@cache
def _workers_of(process: int) -> _Workers:
    """A forked process must not share its parent's pipes."""
    return _Workers()


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()
