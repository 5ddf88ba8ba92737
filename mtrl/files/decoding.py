"""Opening a text file, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from mtrl.errors import UsageError

MAX_LINE_CHARS = 64_000_000
_SNIFF_BYTES = 1 << 23
_WHOLE_WORDS_NOT_ASCII = re.compile(rb"[\x80-\xff]{4}")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark begins the same way
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open Unicode or Windows-1252 text, plain or gzipped. Errors in reading name the file."""
    try:
        with _open_bytes(path) as raw:
            encoding = _encoding(path, raw.read(_SNIFF_BYTES))
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding)
    except UnicodeError:
        line = _first_undecodable_line(path)
        raise UsageError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def numbered_lines(path: Path, stream: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise UsageError(f"{path}, line {number}: longer than {MAX_LINE_CHARS:,} characters")
        yield number, line.removeprefix("\ufeff")  # files joined end to end keep their marks


def read_text(path: Path, max_chars: int) -> str:
    with open_text(path) as stream:
        text = stream.read(max_chars + 1)
    if len(text) > max_chars:
        raise UsageError(f"{path}: longer than the limit of {max_chars:,} characters")
    return text


def _open_bytes(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if zipped else path.open("rb")


def _encoding(path: Path, head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path}: a workbook or an archive; export it as CSV or JSON Lines")
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    if _is_western(head):
        _say_western(path)
        return "cp1252"
    return "utf-8-sig"


def _is_western(head: bytes) -> bool:
    """Stray accents, as Excel saves them, with no sign of UTF-8 or of another script."""
    # The last bytes may be a UTF-8 character that the sniffing cut in two.
    whole = head[:-3] if len(head) == _SNIFF_BYTES else head
    if whole.isascii() or not head.decode(errors="ignore").isascii():
        return False
    return not _WHOLE_WORDS_NOT_ASCII.search(head)


@lru_cache(maxsize=64)  # a reader may open its file several times
def _say_western(path: Path) -> None:
    logging.getLogger("mtrl").warning("%s is not UTF-8, so it is read as Windows-1252.", path)


def _first_undecodable_line(path: Path) -> int:
    with _open_bytes(path) as raw:
        for number, line in enumerate(raw, 1):
            try:
                line.decode()
            except UnicodeError:
                return number
    return 1
