"""A read-only SQLite database, whose queries run in worker processes that all episodes share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mtrl.envs.sql.inside import worker
from mtrl.errors import EnvFailure
from mtrl.rewards.sql import ResultRow
from mtrl.runtime.subprocesses import SubprocessPool

_SCHEMA = """SELECT name, sql FROM sqlite_master
WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"""
_COLUMNS = 'PRAGMA table_info("{}")'
_LIMITS_FOR_THE_SCHEMA = 60, 10**9  # seconds and bytes
_workers = SubprocessPool(worker.__file__, "answer", size=8, needs_packages=False)
Tables = Mapping[str, Sequence[str]]
"""The columns of each table."""


class QueryError(Exception):
    """A query was refused, was wrong, or went past a limit."""


@dataclass(frozen=True)
class QueryResult:
    columns: list[str]
    rows: list[ResultRow]
    reads_a_table: bool
    """False for a constant query, and for one that only looks at the schema."""


class Database:
    def __init__(self, source: Path | bytes, max_seconds: float, max_value_bytes: int):
        """`source` is a file, or a file's content."""
        self._source = str(source.resolve()) if isinstance(source, Path) else source
        self._limits = max_seconds, max_value_bytes
        tables = dict(self._ask(*_LIMITS_FOR_THE_SCHEMA, _SCHEMA, None, False)["rows"])
        self.schema, self._names = "\n".join(tables.values()), list(tables)

    @cached_property
    def tables(self) -> Tables:
        """One that cannot be read, such as a broken view, has no columns."""
        found: dict[str, list[str]] = {name: [] for name in self._names}
        for name in found:
            with suppress(QueryError):
                quoted = name.replace('"', '""')
                listed = self._ask(*_LIMITS_FOR_THE_SCHEMA, _COLUMNS.format(quoted), None, False)
                found[name] = [column for _, column, *_ in listed["rows"]]
        return found

    def run(self, sql: str, max_rows: int | None = None, distinct: bool = False) -> QueryResult:
        """Its first `max_rows` rows. With `distinct`, repeats are dropped and do not count."""
        reply = self._ask(*self._limits, sql, max_rows, distinct)
        reads_a_table = any(name.lower() in reply["read"] for name in self._names)
        return QueryResult(reply["columns"], reply["rows"], reads_a_table)

    def _ask(self, seconds: float, max_value_bytes: int, *query: Any) -> Any:
        try:
            reply = _workers.call(seconds, self._source, max_value_bytes, *query)
        except TimeoutError:
            raise QueryError(f"the query took more than {seconds:g} seconds") from None
        except OSError as error:
            raise EnvFailure(f"the process that runs queries failed: {error}") from error
        if "error" in reply:
            raise QueryError(reply["error"])
        return reply
