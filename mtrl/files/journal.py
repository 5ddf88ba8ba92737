"""What happened in one episode, in order, so that it can be gone through again after a crash."""

import json
import os
from collections import deque
from pathlib import Path
from typing import Any

from mtrl.errors import NotReplayable, UsageError
from mtrl.files.documents import parse_json
from mtrl.redaction import scrubbed

_VERSION = 1


class Journal:
    """Recall each entry before making it. Only once none is left may new ones be written."""

    def __init__(self, path: Path):
        self._path, self._earlier = path, deque[dict[str, Any]]()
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
            file.write(scrubbed(json.dumps({"version": _VERSION, kind: value})).encode() + b"\n")

    def mismatch(self) -> NotReplayable:
        return NotReplayable(f"the environment no longer replies as it did in {self._path.name}")
