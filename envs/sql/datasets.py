"""Tasks from files in the layouts of Spider and BIRD."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mtrl.config.objects import Rows, Source
from mtrl.errors import UsageError, cached_with_warnings, warn_once
from mtrl.files.cache import fingerprint
from mtrl.files.records import Record, is_hub_name, read_records, usable
from mtrl.rewards.sql import MatchRule
from mtrl.types import Task

_QUESTION_FILES = ("train_spider.json", "train.json", "dev.json", "mini_dev_sqlite.json")
_DATABASE_FOLDERS = ("database", "train_databases", "dev_databases", "test_database")
_GOLD = ("query", "sql")  # Spider has both, and its `sql` is a parse tree
_SPIDERS_PARSES = ("sql", "query_toks", "query_toks_no_value", "question_toks")
_FOLDER_NAME = re.compile(r"(?!\.+$)[^/\\:\0]+")
_QUOTED = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*\"""")  # Spider's texts take either quote


@dataclass(frozen=True, slots=True, kw_only=True)
class SqlTask(Task):
    """Its one answer is the gold query."""

    database: Path | bytes
    probe: str
    """The query that the expert runs before it answers."""
    clues: tuple[str, ...]
    """Values in the database that the gold query has to spell."""
    hint: str = ""
    match: MatchRule = "spider"

    @property
    def shared_context(self) -> str:
        """A generated database's schema is too short to be worth sharing."""
        return self.info["db_id"] if isinstance(self.database, Path) else ""


def read(source: Source, databases: str | None) -> tuple[SqlTask, ...]:
    """A database is looked for in `databases`, and then in the usual folders beside the file."""
    folders = [Path(databases).expanduser().absolute()] if databases else []
    if not isinstance(source, Rows) and not is_hub_name(source):
        file = _question_file(Path(source).expanduser())
        # The folder of the file's own split comes first: test_database for test.json.
        names = sorted(_DATABASE_FOLDERS, key=lambda name: name.split("_")[0] not in file.stem)
        parent = file.absolute().parent  # BIRD's archive unpacks to a folder within its namesake
        beside = (path for name in names for path in (parent / name, parent / name / name))
        source, folders = str(file), [*folders, *filter(Path.is_dir, beside)]
    version = fingerprint(source)
    if not folders:
        raise UsageError(f"{source}: give the folder of its databases as the option databases")
    return _read(source, version, tuple(folders))


def _question_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in _QUESTION_FILES:
        if (path / name).is_file():
            warn_once(f"Note: the folder {path} stands for its file {name}.")
            return path / name
    raise UsageError(f"{path}: holds none of {', '.join(_QUESTION_FILES)}; name the file itself")


@cached_with_warnings
def _read(source: Source, version: str, folders: Sequence[Path]) -> tuple[SqlTask, ...]:
    @cache
    def file_of(db_id: str) -> Path | None:
        places = (place for folder in folders for place in (folder / db_id, folder))
        return next(filter(os.path.isfile, (place / f"{db_id}.sqlite" for place in places)), None)

    def task(record: Record, number: int) -> SqlTask:
        db_id, question, gold = record.text("db_id"), record.text("question"), record.text(*_GOLD)
        if not (db_id and question and gold):
            raise record.error("needs a db_id, a question, and a query or SQL")
        if not _FOLDER_NAME.fullmatch(db_id):
            raise record.error(f"db_id must be a plain name, not {db_id!r:.60}")
        if (database := file_of(db_id)) is None:  # leaving its rows out would change the benchmark
            raise UsageError(
                f"{record.where}: found no {db_id}/{db_id}.sqlite in "
                f"{' or '.join(map(str, folders))}; give its folder as the option databases"
            )
        used = ("db_id", "question", "evidence", *_SPIDERS_PARSES)
        others = record.other_fields(("question_id", "id"), _GOLD, *([name] for name in used))
        return SqlTask(
            record.text("question_id", "id") or str(number),
            question,
            (gold,),
            kind=record.text("difficulty"),
            info=others | {"db_id": db_id},
            database=database,
            probe=gold,
            clues=tuple(text[1:-1].replace(text[0] * 2, text[0]) for text in _QUOTED.findall(gold)),
            hint=record.text("evidence"),
            match="spider" if record.get("query") else "bird",
        )

    is_header = {"db_id", "question"}.issubset
    records = read_records(source, is_header, "db_id, question and query columns")
    if not (tasks := tuple(usable(source, records, task))):
        raise UsageError(f"{source}: holds no questions")
    return tasks
