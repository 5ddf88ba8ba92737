"""What happened in one episode, in order, so that it can be gone through again after a crash."""

import json
import os
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mtrl.errors import NotReplayable, UsageError
from mtrl.files.documents import parse_json
from mtrl.redaction import scrubbed

_VERSION = 1
Entry = dict[str, Any]


class Journal:
    """Recall each entry before making it. Only once none is left may new ones be written."""

    def __init__(self, path: Path):
        self._path, self._earlier = path, deque[Entry]()
        if not path.exists():
            return
        *lines, torn = path.read_bytes().split(b"\n")
        os.truncate(path, path.stat().st_size - len(torn))
        for number, line in enumerate(lines, 1):
            entry = parse_json(line.decode(errors="replace"), path, number)
            if not isinstance(entry, dict) or entry.get("version") != _VERSION:
                raise UsageError(
                    f"{path}, line {number}: not a journal entry of version {_VERSION}"
                )
            self._earlier.append(entry)

    @property
    def next_kind(self) -> str | None:
        """Of the entry that is to be recalled next; None if the episode has caught up."""
        return next(iter(self._earlier[0].keys() - {"version"}), None) if self._earlier else None

    @property
    def ahead(self) -> Sequence[Entry]:
        """The entries that are still to be recalled."""
        return self._earlier

    @property
    def ending(self) -> Any:
        """The whole result of an episode that has ended, which then needs no replay."""
        return self._earlier[-1].get("ended") if self._earlier else None

    def recall(self, kind: str) -> Any:
        """None if the episode has caught up."""
        if not self._earlier:
            return None
        if kind not in (entry := self._earlier.popleft()):
            raise self.mismatch()
        return entry[kind]

    def write(self, kind: str, value: Any) -> None:
        with self._path.open("ab") as file:
            file.write(_line_of(kind, value).encode() + b"\n")

    def catch_up(self, recalled: int, written: Iterable[Entry]) -> None:
        """Do what was done to an `Excerpt` of it."""
        for _ in range(recalled):
            self._earlier.popleft()
        for entry in written:
            for kind in entry.keys() - {"version"}:
                self.write(kind, entry[kind])

    def mismatch(self) -> NotReplayable:
        return NotReplayable(f"the environment no longer replies as it did in {self._path.name}")


class Excerpt(Journal):
    """The part of a journal that one call needs, for a process that cannot reach the file."""

    def __init__(self) -> None:
        self._path = Path("its journal")
        self.begin(())

    def begin(self, entries: Iterable[Entry]) -> None:
        self._earlier, self.written = deque(entries), list[Entry]()

    def write(self, kind: str, value: Any) -> None:
        self.written.append(json.loads(_line_of(kind, value)))


def _line_of(kind: str, value: Any) -> str:
    return scrubbed(json.dumps({"version": _VERSION, kind: value}))
