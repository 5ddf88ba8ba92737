"""What a paid model has cost a run so far, kept on disk so that a cap holds across resumes."""

import json
from contextlib import suppress
from pathlib import Path
from threading import Lock

SPENDING = "spending.jsonl"
JUDGEMENTS = "judgements-1.sqlite"  # what it paid for; the number is the format's version
_VERSION = 1


class Ledger:
    def __init__(self, path: Path | None = None, payee: str = ""):
        """Several payees may share a file. Without one, it counts in memory."""
        self._path, self._payee, self._lock = path, payee, Lock()
        self.calls, self.cost = 0, 0.0
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            with suppress(ValueError):  # a crash may have torn a line
                if (entry := json.loads(line))["payee"] == payee:
                    self.calls, self.cost = self.calls + entry["calls"], self.cost + entry["cost"]

    def add(self, calls: int = 0, cost: float = 0.0) -> None:
        entry = {"version": _VERSION, "payee": self._payee, "calls": calls, "cost": cost}
        with self._lock:
            self.calls, self.cost = self.calls + calls, self.cost + cost
            if self._path and (calls or cost):
                with self._path.open("ab") as file:
                    file.write(b"\n" + json.dumps(entry).encode())
