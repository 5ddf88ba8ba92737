"""`mtrl/sql`: explore a SQLite database, and answer a question with a query."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from pydantic import Field

from mtrl.chat import actions
from mtrl.config.base import DataSource, PathText
from mtrl.envs import ChatEnv, ChatOptions, ToolError
from mtrl.envs.sql import datasets, world
from mtrl.envs.sql.database import Database, QueryError, QueryResult
from mtrl.envs.sql.hints import with_a_hint
from mtrl.envs.sql.plain import plainly
from mtrl.envs.sql.replies import query_in, unfenced
from mtrl.errors import EnvFailure, UsageError
from mtrl.rewards.sql import MatchRule, QueryOutput, RightAnswer, as_compared, execution_match
from mtrl.text import shorten
from mtrl.types import Action, Message, Step, Task

_MAX_CELL_CHARS = 200
_EVALUATORS_SECONDS, _SECONDS_FOR_A_LOOK = 60, 2


class SqlOptions(ChatOptions):
    data: DataSource | None = None
    """A folder or file of Spider or BIRD, or such rows. Without it, databases are generated."""
    databases: PathText | None = None
    """The folder of the databases, if it is not beside the file of questions."""
    world_seed: int = 0
    """Seeds the generated databases."""
    match: MatchRule | None = None
    """How results are compared. By default it is bird for rows with `SQL`, and otherwise spider."""
    shown_rows: int = Field(10, ge=1)
    """The most rows that the tool shows."""
    max_query_seconds: float = Field(10, gt=0, le=1e6)
    """The time limit of each query, the gold included. With spider-evaluator, 60 by default."""
    max_value_bytes: int = Field(100_000, ge=1000, le=10**9)
    """The largest text, blob or sorted row that a query may read or make."""

    def model_post_init(self, context: Any) -> None:
        if self.databases and self.data is None and self.test_data is None:
            raise ValueError("databases: give the questions too, as data")


class Sql(ChatEnv):
    Options = SqlOptions
    options: SqlOptions
    instructions = "Write a SQLite query that answers the question."
    answer_form = actions.answer_text("SELECT ...")
    repeatable_tools = ("query",)

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        # Generated databases answer faster than a step can be handed to a thread.
        self.slow_tools |= self.options.data is not None or self.options.test_data is not None

    @property
    def task(self) -> datasets.SqlTask:
        return cast(datasets.SqlTask, self.transcript.task)

    def load_tasks(self) -> Sequence[Task]:
        options = self.options
        if options.data is None:
            return world.generate(options.world_seed)
        tasks = datasets.read(options.data, options.databases)
        holds_out = options.split != "all" and options.test_data is None
        if holds_out and options.split_by == "db_id" and len({t.info["db_id"] for t in tasks}) < 2:
            raise UsageError(
                f"{options.data}: has only one database, so none can be held out. Give test_data, "
                "or set the option split_by to null to hold out questions"
            )
        return tasks

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.query]

    def on_reset(self) -> None:
        task, options = self.task, self.options
        self._rule = options.match or task.match
        seconds = options.max_query_seconds
        if self._rule == "spider-evaluator" and "max_query_seconds" not in options.model_fields_set:
            seconds = _EVALUATORS_SECONDS
        named = f"task {task.id} (database {task.info['db_id']})"
        try:
            self._database = Database(task.database, seconds, options.max_value_bytes)
        except QueryError as error:
            raise EnvFailure(f"{named}: cannot read {task.database!s:.500}: {error}") from None
        try:
            self._gold = self._database.run(as_compared(task.answers[0], self._rule))
        except QueryError as error:
            raise EnvFailure(f"{named}: its gold query failed: {error}") from None

    def opening_messages(self) -> list[Message]:
        hint = f"Hint: {self.task.hint}\n" if self.task.hint else ""
        return [
            {"role": "system", "content": self.write_system_prompt(self.instructions)},
            {"role": "user", "content": f"{self._database.schema}\n\n{hint}{self.task.question}"},
        ]

    def query(self, sql: str) -> QueryOutput:
        """Run a query, and see its first rows."""
        # A replay must see the same reply, even if the query used random() or ran out of time.
        reply = self.remember(lambda: self._explore(unfenced(sql)))
        if "error" in reply:
            raise ToolError(reply["error"])
        return QueryOutput(**reply)

    def on_action(self, action: Action) -> Step:
        """The answer is the query in the final reply, or else the last query that ran."""
        step = super().on_action(action)
        if (reply := step.action.answer) is None:
            return step
        sql = query_in(reply, is_marked=action.answer is not None) or self._last_query() or reply
        try:  # one row more than the gold has proves the answer wrong, so no more are read
            rows, as_a_set = len(self._gold.rows) + 1, self._rule == "bird"
            result = self._database.run(as_compared(sql, self._rule), rows, as_a_set)
        except QueryError:  # a reply with no query that runs counts as malformed
            return replace(step, action=replace(step.action, answer=sql, tidy=False))
        kind = RightAnswer if self._matches(result) else Step
        return kind(replace(step.action, answer=sql), step.results)

    def solved(self) -> bool:
        return any(isinstance(step, RightAnswer) for step in self.transcript.steps[-1:])

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"empty_gold": float(_is_empty(self._gold))}

    def unsound_tasks(self) -> Collection[int]:
        """A wrong query can match a result that is empty."""
        tasks = cast(Sequence[datasets.SqlTask], self.tasks)
        return [n for n, task in enumerate(tasks) if _has_no_result(task.database, task.answers[0])]

    def demonstrate(self) -> str:
        steps = self.transcript.steps
        if not any(step.tool_ran for step in steps) and len(steps) + 1 < self.options.max_turns:
            call = actions.call_text("query", {"sql": self._plainly(self.task.probe)})
            return self.with_thought("I will look at the data.", call)
        answer = actions.answer_text(self._plainly(self.task.answers[0]))
        return self.with_thought("I can answer now.", answer)

    def cheats(self) -> Mapping[str, Sequence[str]]:
        def trying(sql: str) -> list[str]:
            return [actions.call_text("query", {"sql": sql}), actions.answer_text(sql)]

        return {
            "a query with no rows": trying("SELECT 1 WHERE 0"),
            "a constant query": trying("SELECT 1"),
            "several statements": trying(f"SELECT 1; {self.task.answers[0]}"),
        }

    def _plainly(self, sql: str) -> str:
        """As it was written, unless its plain spelling gives the same rows."""
        with suppress(QueryError):
            plain = plainly(sql, self._database.tables)
            if plain == sql or self._database.run(plain).rows == self._database.run(sql).rows:
                return plain
        return sql

    def _last_query(self) -> str | None:
        results = (result for step in self.transcript.steps for result in step.results)
        ran = [r.call.arguments["sql"] for r in results if r.ok and r.call.name == "query"]
        return unfenced(ran[-1]) if ran else None

    def _explore(self, sql: str) -> dict[str, Any]:
        limit = max(self.options.shown_rows, len(self._gold.rows)) + 1
        try:
            compared = result = self._database.run(sql, limit)
            if (rewritten := as_compared(sql, self._rule)) != sql:
                compared = self._database.run(rewritten, limit)
        except QueryError as error:
            return {"error": with_a_hint(str(error), self._database.tables)}
        shown = [list(map(_cell, row)) for row in result.rows[: self.options.shown_rows]]
        lines = [" | ".join(row) for row in (result.columns, *shown)]
        if not shown or len(shown) < len(result.rows):
            lines.append("(more rows follow)" if shown else "(no rows)")
        clues = {clue for clue in self.task.clues if clue not in sql}
        return {
            "text": shorten("\n".join(lines), self.options.max_result_chars),
            "shows_a_clue": result.reads_a_table and any(clues.intersection(row) for row in shown),
            "matches_the_gold": len(compared.rows) < limit and self._matches(compared),
        }

    def _matches(self, result: QueryResult) -> bool:
        """A query that reads no table is wrong, or one constant would solve every empty gold."""
        if self._gold.reads_a_table and not result.reads_a_table:
            return False
        return execution_match(result.rows, self._gold.rows, self.task.answers[0], self._rule)


def _is_empty(result: QueryResult) -> bool:
    return all(value in (None, 0) for row in result.rows for value in row)


@lru_cache(maxsize=1 << 16)
def _has_no_result(database: Path | bytes, gold: str) -> bool:
    """A gold query that fails is reported when its task is played."""
    with suppress(QueryError):
        result = Database(database, _SECONDS_FOR_A_LOOK, 10**9).run(gold, max_rows=2, distinct=True)
        return len(result.rows) < 2 and _is_empty(result)
    return False


def _cell(value: object) -> str:
    if isinstance(value, bytes):
        return f"(a blob of {len(value):,} bytes)"
    return "NULL" if value is None else shorten(str(value), _MAX_CELL_CHARS)
