"""Following a log that a run is still writing, and that a resumed run cuts back."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from threading import RLock
from typing import Any, BinaryIO

from pydantic import ValidationError

from mtrl.config.base import describe
from mtrl.runs.folder import without_version
from mtrl.text import shorten

_LINES_AT_A_TIME = 200
_NAMED_LINES = 3


class Log(ABC):
    """It reads only what was added since it last looked. A broken line is counted and skipped."""

    def __init__(self, path: Path):
        self.path, self.lock, self._failure = path, RLock(), ""
        self.epoch = 0
        """How often it has started over, because the file was cut back or replaced."""
        self._clear()

    @property
    def progress(self) -> float:
        return self._offset / self._size if self._size else 1.0

    def advance(self) -> bool:
        """Whether there was more to read."""
        with self.lock:
            self._failure = ""
            try:
                with self.path.open("rb") as file:
                    return self._read_on(file)
            except FileNotFoundError:
                return self._start_over() if self._offset else False
            except OSError as error:
                self._failure = f"{self.path.name} cannot be read: {error.strerror}."
                return False

    def catch_up(self) -> None:
        while self.advance():
            pass

    def left_out(self, is_being_written: bool) -> list[str]:
        notes = [self._failure] if self._failure else []
        if self.unreadable:
            more = "; and others" * (self.unreadable > len(self._errors))
            notes.append(
                f"{counted(self.unreadable, 'line')} of {self.path.name} cannot be read: "
                f"{'; '.join(self._errors)}{more}."
            )
        if self._is_torn and not is_being_written:
            notes.append(f"Line {self.lines + 1} of {self.path.name}, its last, is cut short.")
        return notes

    @abstractmethod
    def _add(self, line: bytes, offset: int) -> None:
        """Take in line number `self.lines`, or raise a ValueError that says what is wrong."""

    def _clear(self) -> None:
        self._offset = self._size = self.lines = self.unreadable = 0
        self._last, self._is_torn, self._errors = b"", False, list[str]()

    def _read_on(self, file: BinaryIO) -> bool:
        file.seek(self._offset - len(self._last))
        if file.read(len(self._last)) != self._last:
            return self._start_over()
        self._size, start = self.path.stat().st_size, self._offset
        for _ in range(_LINES_AT_A_TIME):
            if not (line := file.readline()).endswith(b"\n"):
                self._size, self._is_torn = self._offset, bool(line.strip())
                break
            self._take(line)
        return self._offset > start

    def _start_over(self) -> bool:
        self.epoch += 1
        self._clear()
        return True

    def _take(self, line: bytes) -> None:
        offset, self._last = self._offset, line
        self._offset += len(line)
        self.lines += 1
        try:
            if not line.isspace():
                self._add(line, offset)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            self.unreadable += 1
            if len(self._errors) < _NAMED_LINES:
                cause = describe(error) if isinstance(error, ValidationError) else str(error)
                self._errors.append(f"line {self.lines} ({shorten(cause, 200)})")


def parse_line(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line.decode("utf-8-sig", "replace"), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}") from None
    return without_version(record, "its record")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
