"""CSV and TSV as people and spreadsheets save them. Every cell stays text, as typed."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from mtrl.errors import UsageError
from mtrl.files.decoding import MAX_LINE_CHARS

_DELIMITERS = "\t,;|"
_MAX_LINES_ABOVE_HEADER = 30
_MAX_HEADER_CHARS = 10_000
_SEPARATORS = re.compile(r"[\s_-]+")

IsHeader = Callable[[list[str]], bool]


def field_name(written: object) -> str:
    """ "Golden Answers" and "golden_answers" are the same field."""
    return _SEPARATORS.sub("_", str(written).casefold()).strip("_:")


def table_rows(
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
