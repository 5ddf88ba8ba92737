"""Runs queries that cannot be trusted, with only the standard library.

SQLite limits its heap only for a whole process, and cannot be interrupted within a row. So the
queries get a process of their own, which exits if one of them takes too long.
"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

_MAX_RESULT_BYTES = 200_000_000
_MAX_HEAP_BYTES = 1_000_000_000
_LIMITS = {
    sqlite3.SQLITE_LIMIT_SQL_LENGTH: 20_000,
    sqlite3.SQLITE_LIMIT_COLUMN: 500,
    sqlite3.SQLITE_LIMIT_VDBE_OP: 10_000,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 500,
    sqlite3.SQLITE_LIMIT_ATTACHED: 0,
}
_SCHEMA_PRAGMAS = {"table_info", "table_xinfo", "foreign_key_list", "index_list", "index_info"}
_UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer"}


def answer(source: str | bytes, max_value_bytes: int, *query: Any) -> dict[str, Any]:
    """The query's columns, its rows and the tables that it read; or else its error."""
    try:
        return _run(source, max_value_bytes, *query)
    except MemoryError:
        return {"error": "the query needs too much memory"}
    except (sqlite3.Error, ValueError) as error:
        reasons = {
            sqlite3.SQLITE_TOOBIG: f"a value is larger than {max_value_bytes:,} bytes",
            sqlite3.SQLITE_AUTH: "only queries that read this database are allowed",
        }
        return {"error": reasons.get(getattr(error, "sqlite_errorcode", 0), str(error))}


def _run(
    source: str | bytes, max_value_bytes: int, sql: str, max_rows: int | None, distinct: bool
) -> dict[str, Any]:
    read: set[str] = set()

    def authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
        first, second = (first or "").lower(), (second or "").lower()
        if action == sqlite3.SQLITE_READ:
            read.add(first)
        allowed = (
            action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
            or (action == sqlite3.SQLITE_FUNCTION and second not in _UNSAFE_FUNCTIONS)
            or (action == sqlite3.SQLITE_PRAGMA and first in _SCHEMA_PRAGMAS)
            # SQLite asks this when it sets up json_each or pragma_table_info, and writes nothing.
            or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
        )
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    address = _uri(Path(source)) if isinstance(source, str) else ":memory:"
    with closing(sqlite3.connect(address, uri=True, isolation_level=None)) as connection:
        # Some of Spider's text is not UTF-8. Escapes keep different values different.
        connection.text_factory = lambda text: text.decode(errors="backslashreplace")
        if isinstance(source, bytes):
            connection.deserialize(source)
        connection.execute("PRAGMA query_only = ON")
        connection.execute("PRAGMA temp_store = FILE")  # a huge sort must not fill the memory
        connection.execute(f"PRAGMA hard_heap_limit = {_MAX_HEAP_BYTES}")
        connection.execute("SELECT count(*) FROM sqlite_master")  # which no limit should bind
        for limit, value in (_LIMITS | {sqlite3.SQLITE_LIMIT_LENGTH: max_value_bytes}).items():
            connection.setlimit(limit, value)
        connection.set_authorizer(authorize)
        if (cursor := connection.execute(sql)).description is None:
            raise ValueError("the query is empty")
        columns = [column[0] for column in cursor.description]
        return {"columns": columns, "rows": _fetch(cursor, max_rows, distinct), "read": read}


def _uri(path: Path) -> str:
    """Without `immutable`, reading a database in WAL mode would create files beside it."""
    has_a_log = path.with_name(f"{path.name}-wal").exists()
    return f"{path.as_uri()}?mode=ro&immutable={int(not has_a_log)}"


def _fetch(cursor: sqlite3.Cursor, max_rows: int | None, distinct: bool) -> list[Any]:
    rows, seen, size = list[Any](), set[Any](), 0
    for row in cursor:
        if distinct:
            if row in seen:
                continue
            seen.add(row)
        rows.append(row)
        if (size := size + sum(map(sys.getsizeof, (row, *row)))) > _MAX_RESULT_BYTES:
            raise ValueError(f"the result is larger than {_MAX_RESULT_BYTES:,} bytes")
        if len(rows) == max_rows:
            break
    return rows
