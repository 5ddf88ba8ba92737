"""A read-only SQLite connection for queries that cannot be trusted."""

import re
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Timer
from time import monotonic
from typing import Any

from mtrl.rewards.sql import Row

_MAX_RESULT_BYTES = 200_000_000
_MAX_HEAP_BYTES = 1_000_000_000
_STEPS_PER_CHECK = 100_000  # each check waits for the GIL
_LIMITS = {
    sqlite3.SQLITE_LIMIT_SQL_LENGTH: 20_000,
    sqlite3.SQLITE_LIMIT_COLUMN: 500,
    sqlite3.SQLITE_LIMIT_VDBE_OP: 10_000,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 500,
    sqlite3.SQLITE_LIMIT_ATTACHED: 0,
}
_SCHEMA_PRAGMAS = {"table_info", "table_xinfo", "foreign_key_list", "index_list", "index_info"}
_UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
_LONG_REPEAT = re.compile(r"\.(\*|\d{6,})l*c")
_SCHEMA = """SELECT name, sql FROM sqlite_master
WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"""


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
        self._max_seconds, self._max_value_bytes = max_seconds, max_value_bytes
        self._read = set[str]()
        self._connection = connection = sqlite3.connect(
            _uri(source) if isinstance(source, Path) else ":memory:",
            uri=True,
            isolation_level=None,
            check_same_thread=False,  # after max_tool_seconds, another thread takes over
            cached_statements=0,  # the authorizer does not see a cached statement
        )
        # Some of Spider's text is not UTF-8. Escapes keep different values different.
        connection.text_factory = lambda text: text.decode(errors="backslashreplace")
        try:
            if isinstance(source, bytes):
                connection.deserialize(source)
            connection.execute("PRAGMA query_only = ON")
            connection.execute("PRAGMA temp_store = FILE")  # a huge sort must not fill the memory
            # Nothing else bounds json_group_array, or nested WITH clauses as they expand. SQLite
            # has this limit only for the whole process.
            connection.execute(f"PRAGMA hard_heap_limit = {_MAX_HEAP_BYTES}")
            tables = dict(connection.execute(_SCHEMA))
        except sqlite3.Error:
            connection.close()
            raise
        self.schema, self._tables = "\n".join(tables.values()), {name.lower() for name in tables}
        for limit, value in (_LIMITS | {sqlite3.SQLITE_LIMIT_LENGTH: max_value_bytes}).items():
            connection.setlimit(limit, value)
        for name in ("printf", "format"):
            connection.create_function(name, -1, self._printf, deterministic=True)
        connection.set_authorizer(self._authorize)

    def run(self, sql: str, max_rows: int | None = None, distinct: bool = False) -> Result:
        """Its first `max_rows` rows. With `distinct`, repeats are dropped and do not count."""
        self._read.clear()
        try:
            with self._time_limit(), closing(self._connection.execute(sql)) as cursor:
                if cursor.description is None:
                    raise QueryError("the query is empty")
                columns = [column[0] for column in cursor.description]
                rows = _fetch(cursor, max_rows, distinct)
        except (sqlite3.Error, ValueError, MemoryError) as error:
            raise QueryError(self._reason(error)) from None
        return Result(columns, rows, reads_a_table=bool(self._read & self._tables))

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """The handler counts steps, so it is late if they are slow. The timer covers that case."""
        deadline = monotonic() + self._max_seconds
        self._connection.set_progress_handler(lambda: monotonic() > deadline, _STEPS_PER_CHECK)
        timer = Timer(self._max_seconds, self._connection.interrupt)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _authorize(self, action: int, first: str | None, second: str | None, *_: object) -> int:
        first, second = (first or "").lower(), (second or "").lower()
        if action == sqlite3.SQLITE_READ:
            self._read.add(first)
        allowed = (
            action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
            or (action == sqlite3.SQLITE_FUNCTION and second not in _UNSAFE_FUNCTIONS)
            or (action == sqlite3.SQLITE_PRAGMA and first in _SCHEMA_PRAGMAS)
            # SQLite asks this when it sets up json_each or pragma_table_info, and writes nothing.
            or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
        )
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    def _printf(self, *arguments: object) -> Any:
        """SQLite's own, except that it refuses `%.999999999c`, a loop that nothing interrupts."""
        if arguments and _LONG_REPEAT.search(str(arguments[0])):
            raise OverflowError  # which becomes SQLITE_TOOBIG
        with closing(sqlite3.connect(":memory:")) as plain:
            plain.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, self._max_value_bytes)
            slots = ", ".join("?" * len(arguments))
            return plain.execute(f"SELECT printf({slots})", arguments).fetchone()[0]

    def _reason(self, error: Exception) -> str:
        if isinstance(error, MemoryError):
            return "the query needs too much memory"
        reasons = {
            sqlite3.SQLITE_INTERRUPT: f"the query took more than {self._max_seconds:g} seconds",
            sqlite3.SQLITE_TOOBIG: f"a value is larger than {self._max_value_bytes:,} bytes",
            sqlite3.SQLITE_AUTH: "only queries that read this database are allowed",
        }
        return reasons.get(getattr(error, "sqlite_errorcode", 0), str(error))


def _uri(path: Path) -> str:
    """Without `immutable`, reading a database in WAL mode would create files beside it."""
    path = path.resolve()
    has_a_log = path.with_name(f"{path.name}-wal").exists()
    return f"{path.as_uri()}?mode=ro&immutable={int(not has_a_log)}"


def _fetch(cursor: sqlite3.Cursor, max_rows: int | None, distinct: bool) -> list[Row]:
    rows, seen, size = list[Row](), set[Row](), 0
    for row in cursor:
        if distinct:
            if row in seen:
                continue
            seen.add(row)
        rows.append(row)
        if (size := size + sum(map(sys.getsizeof, (row, *row)))) > _MAX_RESULT_BYTES:
            raise QueryError(f"the result is larger than {_MAX_RESULT_BYTES:,} bytes")
        if len(rows) == max_rows:
            break
    return rows
