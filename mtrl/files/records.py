"""Records from JSON, JSON Lines, CSV, TSV, Parquet or a hub dataset, each with its origin.

Tables are read as people and spreadsheets save them. Every cell stays text, as typed.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mtrl.errors import UsageError
from mtrl.files.decoding import MAX_LINE_CHARS, numbered_lines, open_text
from mtrl.files.documents import json_values
from mtrl.text import encodable

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<config>[\w.-]*))?(:(?P<split>.+))?")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "questions", "passages", "documents")
_DELIMITERS = "\t,;|"
_MAX_LINES_ABOVE_HEADER = 30
_MAX_HEADER_CHARS = 10_000
_SEPARATORS = re.compile(r"[\s_-]+")

IsHeader = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Record:
    where: str
    value: Any

    def get(self, *names: str) -> Any:
        """The first of these fields that is set, whatever the case of its name."""
        if not isinstance(self.value, Mapping):
            raise self.error(f"expected an object with named fields, not {self.value!r:.60}")
        fields = {field_name(key): value for key, value in self.value.items()}
        return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)

    def text(self, *names: str) -> str:
        return self.as_text(self.get(*names), names[0])

    def as_text(self, value: Any, name: str) -> str:
        if isinstance(value, list | Mapping):
            raise self.error(f"{name} must be text, not {value!r:.60}")
        if isinstance(value, float):  # a table library's spelling of 1969, or of an empty cell
            value = int(value) if value.is_integer() else None if value != value else value
        return "" if value is None else encodable(str(value)).replace("\ufeff", "").strip()

    def children(self, name: str) -> list["Record"]:
        """The objects in a field, whether it is a list of them or, as on the hub, columns."""
        value = self.get(name) or []
        if isinstance(value, Mapping) and all(isinstance(v, list) for v in value.values()):
            value = [
                dict(zip(value, row, strict=False)) for row in zip(*value.values(), strict=False)
            ]
        if not isinstance(value, list):
            raise self.error(f"{name} must be a list, not {value!r:.60}")
        return [Record(f"{self.where}, {name}[{n}]", child) for n, child in enumerate(value)]

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: {problem}")


def is_url(source: str | None) -> bool:
    return source is not None and source.startswith(("http://", "https://"))


def is_hub_name(source: str) -> bool:
    """`owner/name[:config[:split]]`, unless it looks like a mistyped path."""
    path = Path(source).expanduser()
    looks_local = path.exists() or path.parent.exists() or path.suffix.lower() in (*SUFFIXES, ".gz")
    return source.startswith("hf:") or (not looks_local and bool(_HUB_NAME.fullmatch(source)))


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(source: str, is_header: IsHeader, expected: str) -> Iterator[Record]:
    """`is_header` recognises a table's header, which `expected` describes."""
    if is_hub_name(source):
        yield from _hub_records(source)
        return
    path = Path(source).expanduser()
    if format_of(path) == ".parquet":
        yield from _parquet_records(path)
        return
    with open_text(path) as stream:
        opening = stream.read(4096).lstrip("\ufeff \t\n")[:1]
        is_json = format_of(path) in SUFFIXES[:3] or (
            opening in ("{", "[") and format_of(path) not in SUFFIXES
        )
        if not is_json:
            stream.seek(0)
            lines = (line for _, line in numbered_lines(path, stream))
            for number, row in _table_rows(path, lines, is_header, expected):
                yield Record(f"{path}, line {number}", row)
            return
    # Numbers stay as they were typed: the answer 3.10 is not 3.1.
    yield from json_records(path, parse_float=str)


def json_records(path: Path, **options: Any) -> Iterator[Record]:
    """The values of JSON Lines, streamed, or the items of a file's only value."""
    values = json_values(path, **options)
    first = list(islice(values, 2))
    if len(first) != 1:
        for number, value in chain(first, values):
            yield Record(f"{path}, line {number}", value)
        return
    [(_, document)] = first
    if isinstance(document, Mapping):
        inner = Record(str(path), document).get(*_WRAPPERS)
        document = inner if isinstance(inner, list) else [document]
    for number, item in enumerate(document if isinstance(document, list) else [document], 1):
        yield Record(f"{path}, record {number}", item)


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(4096))
            for number, row in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", row)
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"{path}: cannot be read as Parquet ({error})") from None


def _hub_records(source: str) -> Iterator[Record]:
    parts = _HUB_NAME.fullmatch(source.removeprefix("hf:"))
    if parts is None:
        raise UsageError(f"{source}: a hub dataset is named owner/name[:config[:split]]")
    try:
        from datasets import load_dataset
    except ImportError:
        raise UsageError(
            f"{source} is not a file; to read it as a hub dataset, install mtrl-gym's `hub` extra"
        ) from None
    try:
        rows = load_dataset(parts["name"], parts["config"] or None, split=parts["split"])
    except Exception as error:  # the hub's client raises many kinds
        reason = " ".join(str(error).split())[:300]
        raise UsageError(f"{source}: neither a file nor a hub dataset ({reason})") from error
    if parts["split"] is None:
        rows = rows["train" if "train" in rows else next(iter(rows))]
    for number, row in enumerate(rows, 1):
        yield Record(f"{source}, row {number}", row)


@lru_cache(maxsize=1024)
def field_name(written: object) -> str:
    """ "Golden Answers" and "golden_answers" are the same field."""
    return _SEPARATORS.sub("_", str(written).casefold()).strip("_:")


def _table_rows(
    path: Path, lines: Iterator[str], is_header: IsHeader, expected: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Rows by field name, with their line numbers. The header decides the delimiter."""
    top = list(islice(lines, _MAX_LINES_ABOVE_HEADER))
    header_line, delimiter, names = _find_header(path, top, is_header, expected)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    body = chain(top[header_line:], lines)
    split = _split_tabs if delimiter == "\t" else _split
    for offset, cells in split(path, body, delimiter, header_line):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(
                f"{path}, line {offset}: {len(cells)} cells under {len(names)} headings; "
                f"put quotes around a cell that holds {delimiter!r}"
            )
        repeated = field_name(cells[0] if cells else "") == names[0] and (
            list(map(field_name, cells)) == names
        )
        if any(cell.strip() for cell in cells) and not repeated:
            yield offset, dict(zip(names, cells, strict=False))


def _find_header(
    path: Path, top: list[str], is_header: IsHeader, expected: str
) -> tuple[int, str, list[str]]:
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # so the most frequent one wins, and not a comma in a column's name
    for number, line in enumerate(top, 1):
        line = line[:_MAX_HEADER_CHARS].rstrip("\n")
        # The added tab makes a lone column a TSV, whose cells may then hold commas.
        delimiter = sniffer.sniff(line + "\t", _DELIMITERS).delimiter
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = list(map(field_name, cells))
        if is_header(names):
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise UsageError(f"{path}, line {number}: two columns are called {twice[0]!r}")
            return number, delimiter, names
    found = f"; line 1 is {top[0].strip()[:80]!r}" if top else "; the file is empty"
    raise UsageError(f"{path}: no header with {expected}{found}")


def _split(
    path: Path, lines: Iterable[str], delimiter: str, lines_before: int
) -> Iterator[tuple[int, list[str]]]:
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from lines
        ended = True

    reader = csv.reader(watched(), delimiter=delimiter, skipinitialspace=True)
    start = lines_before + 1
    try:
        for cells in reader:
            if ended:  # only an open quote makes the reader look past the last line
                raise csv.Error("a quote is never closed")
            yield start, cells
            start = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {start}: {error}") from None


def _split_tabs(
    path: Path, lines: Iterator[str], delimiter: str, lines_before: int
) -> Iterator[tuple[int, list[str]]]:
    """Some TSV quotes its cells as CSV does, and some takes every quote literally."""
    number = lines_before
    for line in lines:
        number += 1
        reader = csv.reader(chain([line], lines), delimiter=delimiter, strict=True)
        try:
            yield number, next(reader)
        except csv.Error:
            if reader.line_num > 1:
                raise UsageError(f"{path}, line {number}: a quote is never closed") from None
            yield number, line.rstrip("\n").split(delimiter)
        number += reader.line_num - 1
