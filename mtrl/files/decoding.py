"""Opening a text file, whatever its compression, encoding and line ends."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import chardet

from mtrl.errors import UsageError, warn_once

MAX_LINE_CHARS = 64_000_000
_SNIFF_BYTES = 1 << 23
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Offered so that text in another script is recognised and refused, and not taken for Windows-1252.
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030")
_CANDIDATES = ("ascii", "utf-8", "utf-8-sig", *_WIDE, "cp1252", *_OTHER_SCRIPTS)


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
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path}: an archive or a workbook; save it as .xlsx, CSV or JSON Lines")
    found = chardet.detect(
        head, max_bytes=_SNIFF_BYTES, include_encodings=_CANDIDATES, compat_names=False
    )["encoding"]
    # If some of its accents are in UTF-8, the file is damaged, and Windows-1252 would garble them.
    if found == "cp1252" and head.decode(errors="ignore").isascii():
        warn_once(f"Warning: {path} is not UTF-8, so it is read as Windows-1252.")
        return found
    return found if found and found.startswith("utf") else "utf-8"


def _first_undecodable_line(path: Path) -> int:
    with _open_bytes(path) as raw:
        for number, line in enumerate(raw, 1):
            try:
                line.decode()
            except UnicodeError:
                return number
    return 1
