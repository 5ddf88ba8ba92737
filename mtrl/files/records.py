"""Records from JSON, JSON Lines, a table, Parquet or a hub dataset, each with its origin."""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from mtrl.config.objects import Rows, Source
from mtrl.errors import BadRow, UsageError, warn_once
from mtrl.files.decoding import numbered_lines, open_text
from mtrl.files.documents import json_values
from mtrl.files.tables import IsHeader, field_name, text_rows, workbook_rows
from mtrl.text import encodable

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_WORKBOOKS = (".xlsx", ".xlsm")
_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<config>[\w.-]*))?(:(?P<split>.+))?")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "questions", "passages", "documents")
_QUOTED_LIST = re.compile(r"""\[\s*["'].*["']\s*,?\s*\]""", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_LEAST_GOOD_ROWS, _GOOD_FOR_EACH_BAD, _HOPELESS, _NAMED = 10, 4, 1000, 5
_T = TypeVar("_T")


@dataclass(frozen=True)
class Record:
    where: str
    value: Any
    """A `BadRow` if it could not be read."""

    def get(self, *names: str) -> Any:
        """The first of these fields that is set, whatever the case of its name."""
        if isinstance(self.value, BadRow):
            raise self.value
        if not isinstance(self.value, Mapping):
            raise self.error(f"expected an object with named fields, not {self.value!r:.60}")
        fields = {field_name(key): value for key, value in self.value.items()}
        found = next((fields[name] for name in names if fields.get(name) not in (None, "")), None)
        if isinstance(found, BadRow):
            raise found
        return found

    def text(self, *names: str) -> str:
        return self.as_text(self.get(*names), names[0])

    def as_text(self, value: Any, name: str) -> str:
        if isinstance(value, list | Mapping):
            raise self.error(f"{name} must be text, not {value!r:.60}")
        if isinstance(value, float):  # a table library's spelling of 1969, or of an empty cell
            value = int(value) if value.is_integer() else None if value != value else value
        return "" if value is None else encodable(str(value)).replace("\ufeff", "").strip()

    def as_texts(self, value: Any, name: str) -> Iterator[str]:
        """One text, or those in a list, in a cell that spells a list, or in a nested record."""
        if isinstance(value, Mapping):
            inner = Record(self.where, value)
            value = [inner.get("text", "value", "target", "ground_truth"), inner.get("aliases")]
        elif isinstance(value, str) and _QUOTED_LIST.fullmatch(value.strip()):
            value = self._list_in(value)
        if isinstance(value, list | tuple):
            for item in value:
                yield from self.as_texts(item, name)
        elif text := self.as_text(value, name):
            yield text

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

    def other_fields(self, *used: Collection[str]) -> dict[str, Any]:
        """For `Task.info`: all but the first that is set among each group of names."""
        taken = {next((name for name in names if self.get(name) is not None), "") for names in used}
        fields = {str(k): v for k, v in self.value.items() if field_name(k) not in taken | {""}}
        for name in (name for name, value in fields.items() if isinstance(value, BadRow)):
            warn_once(
                f"Warning: a cell of the column {name!r} cannot be read, and is left out of info."
            )
        return {k: with_floats(v) for k, v in fields.items() if not isinstance(v, BadRow)}

    def error(self, problem: str) -> BadRow:
        return BadRow(f"{self.where}: {problem}")

    def _list_in(self, cell: str) -> Any:
        """A list as JSON, Python or NumPy prints it. NumPy leaves out the commas."""
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        try:
            return [ast.literal_eval(item) for item in _QUOTED.findall(cell)]
        except (ValueError, SyntaxError):
            raise self.error(f"cannot read the list {cell:.60}") from None


def usable(
    source: object,
    records: Iterable[Record],
    convert: Callable[[Record, int], _T],
    unused: Collection[str] = (),
) -> Iterator[_T]:
    """What `convert` makes of each record and its number. A few bad ones among many are left out.

    `unused` are fields that would change training, and that `convert` has no use for.
    """
    good, bad, problems, unused = 0, 0, list[str](), list(unused)
    for number, record in enumerate(records):
        try:
            converted = convert(record, number)
        except BadRow as problem:
            bad, problems = bad + 1, [*problems, str(problem)][:_NAMED]
            if bad >= _HOPELESS and not good:
                break
            continue
        if unused and isinstance(record.value, Mapping):
            for key, value in record.value.items():
                if (name := field_name(key)) in unused and value:
                    warn_once(
                        f"Warning: {record.where}: the field {name!r} is not used, here or below."
                    )
                    unused.remove(name)
        good += 1
        yield converted
    if bad and good < max(_LEAST_GOOD_ROWS, _GOOD_FOR_EACH_BAD * bad):
        count = f" ({bad:,} of the {good + bad:,} rows read are bad)" if bad > 1 else ""
        raise UsageError(problems[0] + count)
    if bad:
        named = "".join(f"\n  {line}" for line in problems + ["..."] * (bad > _NAMED))
        warn_once(f"Warning: left out {bad:,} of the {good + bad:,} rows of {source}:{named}")


def is_url(source: str | None) -> bool:
    return source is not None and source.startswith(("http://", "https://"))


def is_hub_name(source: str) -> bool:
    """`owner/name[:config[:split]]`, unless it looks like a mistyped path."""
    path, suffixes = Path(source).expanduser(), (*SUFFIXES, *_WORKBOOKS, ".gz")
    looks_local = path.exists() or path.parent.exists() or path.suffix.lower() in suffixes
    return source.startswith("hf:") or (not looks_local and bool(_HUB_NAME.fullmatch(source)))


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(source: Source, is_header: IsHeader, expected: str) -> Iterator[Record]:
    """`is_header` recognises a table's header, which `expected` describes."""
    if isinstance(source, Rows):
        yield from (Record(f"the row at index {n}", row) for n, row in enumerate(source))
        return
    if is_hub_name(source):
        yield from _hub_records(source)
        return
    path = Path(source).expanduser()
    if format_of(path) == ".parquet":
        yield from _parquet_records(path)
        return
    if format_of(path) in _WORKBOOKS:
        yield from (Record(*row) for row in workbook_rows(path, is_header, expected))
        return
    with open_text(path) as stream:
        opening = stream.read(4096).lstrip("\ufeff \t\n")[:1]
        is_json = format_of(path) in SUFFIXES[:3] or (
            opening in ("{", "[") and format_of(path) not in SUFFIXES
        )
        if not is_json:
            stream.seek(0)
            lines = (line for _, line in numbered_lines(path, stream))
            yield from (Record(*row) for row in text_rows(path, lines, is_header, expected))
            return
    # Numbers stay as they were typed: the answer 3.10 is not 3.1.
    yield from json_records(path, parse_float=_TypedFloat)


class _TypedFloat(str):
    pass


def with_floats(value: Any) -> Any:
    """For a field that holds data and not text: with its decimal numbers as numbers again."""
    if isinstance(value, dict):
        return {key: with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_floats, value))
    return float(value) if isinstance(value, _TypedFloat) else value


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
