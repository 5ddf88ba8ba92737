"""CSV, TSV and Excel files, as people and spreadsheets save them. Every cell stays text."""

import csv
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from datetime import datetime, time
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mtrl.errors import BadRow, UsageError, warn_once
from mtrl.files.decoding import MAX_LINE_CHARS

IsHeader = Callable[[list[str]], bool]
Row = dict[str, str | BadRow]
"""By field name. A cell that cannot be read is an error only for whoever needs it."""
_Cells = tuple[str, list[Any]]
_DELIMITERS = "\t,;|"
_MAX_LINES_ABOVE_HEADER = 30
_MAX_HEADER_CHARS = 10_000
_MAX_WORKBOOK_BYTES = 2_000_000_000
_ROWS_IN_SIGHT = 1000
_NO_ROWS = ("", "```")  # the latter closes a table that was pasted from Markdown
_QUOTING = 'write a cell with quotes in it as "a ""quoted"" word"'
_SEPARATORS = re.compile(r"[\s_-]+")
_HOLDS_ANSWERS = re.compile(r"answer|solution|ground_truth")
_DECIMAL_COMMA = re.compile(r"[-−+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+( ?[%€])?")
_THOUSANDS = re.compile(r"[-−+$€£]{0,2}[1-9]\d{0,2},\d{3}(\.\d+)?( ?[%€])?")


class DecimalComma(str):
    """A number such as 2.5, which the file has as 2,5."""

    typed: str


@lru_cache(maxsize=1024)
def field_name(written: object) -> str:
    """`Golden Answers` and `golden_answers` are the same field."""
    return _SEPARATORS.sub("_", str(written).casefold()).strip("_:")


def text_rows(
    path: Path, lines: Iterator[str], is_header: IsHeader, expected: str
) -> Iterator[tuple[str, Row | BadRow]]:
    """Each row with its file and line. The header decides the delimiter."""
    top = list(islice(lines, _MAX_LINES_ABOVE_HEADER))
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # so the most frequent one wins, and not a comma in a column's name
    for number, line in enumerate(top, 1):  # noqa: B007 (the rows are counted from it)
        line = line[:_MAX_HEADER_CHARS].rstrip("\n")
        # The added tab makes a lone column a TSV, whose cells may then hold commas.
        delimiter = sniffer.sniff(line + "\t", _DELIMITERS).delimiter
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if is_header(names := list(map(field_name, cells))):
            break
    else:
        found = f"; line 1 is {top[0].strip()[:80]!r}" if top else "; the file is empty"
        raise UsageError(f"{path}: no header with {expected}{found}")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    split = _split(path, chain(top[number:], lines), number, delimiter, len(names))
    if delimiter in ",;":
        split = (_with_decimal_commas if delimiter == ";" else _with_split_numbers)(split, names)
    return _by_name(f"{path}, line {number}", names, split, delimiter)


def workbook_rows(
    path: Path, is_header: IsHeader, expected: str
) -> Iterator[tuple[str, Row | BadRow]]:
    """Those of the first sheet that has such a header. A formula gives its saved result."""
    from openpyxl import load_workbook  # slow to import

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > _MAX_WORKBOOK_BYTES:
            raise ValueError(f"it unpacks to more than {_MAX_WORKBOOK_BYTES:,} bytes")
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            tables = [t for sheet in book.worksheets if (t := _table_in(path, sheet, is_header))]
            if not tables:
                raise UsageError(f"{path}: no sheet has a header with {expected}")
            if len(tables) > 1:
                warn_once(f"Warning: of {len(tables)} such tables, only {tables[0][0]} is read.")
            yield from _by_name(*tables[0])
    except UsageError:
        raise
    except Exception as error:  # the XML parsers raise many kinds
        raise UsageError(f"{path}: cannot be read as an Excel workbook ({error})") from None


def _table_in(
    path: Path, sheet: Any, is_header: IsHeader
) -> tuple[str, list[str], Iterator[_Cells]] | None:
    sheet.reset_dimensions()  # some programs state them wrongly, and rows would then be lost
    places = ((f"{path}, sheet {sheet.title!r}, row {n}", r) for n, r in enumerate(sheet.rows, 1))
    rows = ((where, [_as_shown(where, cell) for cell in row]) for where, row in places)
    for where, cells in islice(rows, _MAX_LINES_ABOVE_HEADER):
        if is_header(names := list(map(field_name, cells))):
            return where, names, ((at, row[: len(names)]) for at, row in rows)
    return None


def _as_shown(where: str, cell: Any) -> str | BadRow:
    value, shown = cell.value, cell.number_format or ""
    if cell.data_type == "e":
        return BadRow(f"{where}: a cell holds the error {value}")
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) not in (int, float):
        return "" if value is None else str(value)
    if "%" in shown:
        return f"{100 * value:.15g}%"
    text = str(value) if isinstance(value, int) else f"{value:.15g}"  # all that Excel keeps
    return text.zfill(len(shown)) if set(shown) == {"0"} and text.isdigit() else text


def _by_name(
    header: str, names: list[str], rows: Iterable[_Cells], delimiter: str = ""
) -> Iterator[tuple[str, Row | BadRow]]:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{header}: two columns are called {twice[0]!r}")
    for where, cells in rows:
        if any(str(cell).strip() for cell in cells[len(names) :]):
            count = f"{len(cells)} cells under {len(names)} headings"
            yield where, BadRow(f"{where}: {count}; put quotes around a cell with {delimiter!r}")
        elif "".join(map(str, cells)).strip() not in _NO_ROWS and not _repeats(cells, names):
            yield where, dict(zip(names, cells, strict=False))


def _repeats(cells: list[Any], header: list[str]) -> bool:
    return field_name(cells[0]) == header[0] and list(map(field_name, cells)) == header


def _split(
    path: Path, lines: Iterator[str], header_line: int, delimiter: str, width: int
) -> Iterator[_Cells]:
    """A stray quote spoils its row. One that runs on into later rows spoils the file."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    while True:
        start = reader.line_num + 1
        where = f"{path}, line {header_line + start}"
        try:
            cells: list[Any] = next(reader)
        except StopIteration:
            return
        except csv.Error:
            problem = f"{where}: a quote is never closed, or text follows it; {_QUOTING}"
            if reader.line_num > start:
                raise UsageError(problem) from None
            cells = [BadRow(problem)] * width
        joined = delimiter.join(cells).split("\n") if reader.line_num > start else []
        if {line.count(delimiter) for line in joined} == {width - 1} and width > 1:
            warn_once(
                f"Warning: {where}: a quote joins {len(joined)} lines that each look like a row."
            )
        yield where, cells


def _answer_columns(names: list[str]) -> list[int]:
    return [column for column, name in enumerate(names) if _HOLDS_ANSWERS.search(name)]


def _text_at(cells: list[Any], column: int) -> str:
    return str(cells[column]) if column < len(cells) else ""


def _with_decimal_commas(rows: Iterator[_Cells], names: list[str]) -> Iterator[_Cells]:
    """Spreadsheets put semicolons between cells where the comma is the decimal mark."""
    columns, has_said = _answer_columns(names), False
    for where, cells in rows:
        for column in columns:
            typed = _text_at(cells, column).strip()
            if _THOUSANDS.fullmatch(typed) and "." not in typed:
                either = f"{typed.replace(',', '.')} or {typed.replace(',', '')}"
                cells[column] = BadRow(f"{where}: {typed} may mean {either}; write one of those")
            elif _DECIMAL_COMMA.fullmatch(typed):
                cells[column] = number = DecimalComma(typed.replace(".", "").replace(",", "."))
                number.typed = typed
                if not has_said:
                    warn_once(f"Warning: {where}: answers such as {typed} are read as {number}.")
                has_said = True
        yield where, cells


def _with_split_numbers(rows: Iterator[_Cells], names: list[str]) -> Iterator[_Cells]:
    """An unquoted 1,500 leaves its end in the next column, unless that one always holds numbers."""
    first = list(islice(rows, _ROWS_IN_SIGHT))
    filled = [cells for _, cells in first if any(cells)]

    def holds_numbers(column: int) -> bool:
        texts = (_text_at(cells, column).strip() for cells in filled)
        return 2 * sum(text.replace(".", "").isdigit() for text in texts) > len(filled) > 1

    columns = [column for column in _answer_columns(names) if not holds_numbers(column + 1)]
    for where, cells in chain(first, rows):
        for column in columns:
            start, end = _text_at(cells, column), _text_at(cells, column + 1)
            if "," not in start and _THOUSANDS.fullmatch(f"{start},{end}"):
                advice = "if that is one number, put quotes around it, and if not, write"
                cells[column] = BadRow(f"{where}: {start},{end}: {advice} {start}.0")
        yield where, cells
