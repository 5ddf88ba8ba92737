"""A lasting shell. Its state is a snapshot out here, of which a sandbox is only a live copy."""

import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mtrl.envs.sandbox import interface
from mtrl.envs.sandbox.e2b_shell import E2BShellBackend, E2BShellSandbox
from mtrl.envs.sandbox.inside import files
from mtrl.envs.sandbox.inside.files import Snapshot
from mtrl.envs.sandbox.interface import Execution, ShellOptions
from mtrl.envs.sandbox.local_shell import ShellBackend, ShellSandbox
from mtrl.envs.sandbox.pool import Lease
from mtrl.errors import NotReplayable

Remember = Callable[[Callable[[], Any]], Any]
VERSION = 1
"""Of the stored form of a snapshot, and of a command's changes."""
_LIMITS = {"time": interface.TIMED_OUT, "output": interface.FLOODED, "memory": interface.TOO_LARGE}
_DISKS_OF_CHANGES = 4
"""Every change is kept for branches and resumes, so their sum needs a limit too."""
_SMALL_REPLY_BYTES = 1 << 16


def forget(ask: Callable[[], Any]) -> Any:
    return ask()


def working_folder(snapshot: Snapshot) -> str:
    return os.fsdecode(snapshot[files.SHELL].data.partition(b"\0")[0])


class Shell(Lease[ShellBackend | E2BShellBackend, ShellSandbox | E2BShellSandbox]):
    """With an environment's `remember`, a replayed command brings back its changes and never runs.

    Give it a snapshot to `restore` before the first command.
    """

    def __init__(
        self, options: ShellOptions, hidden: Iterable[Path] = (), remember: Remember = forget
    ):
        self.is_remote = options.sandbox == "e2b"
        super().__init__(options, E2BShellBackend if self.is_remote else ShellBackend)
        self._hidden, self._remember = tuple(hidden), remember
        self.snapshot = Snapshot()
        """The files, working folder and variables. It is replaced, and never changed in place."""

    def restore(self, snapshot: Snapshot) -> None:
        """Running processes end. The limit on the disk counts from these files."""
        self.clear()
        self.snapshot, self._inodes = snapshot, len(snapshot)
        allowed = self._options.max_disk_mb << 20
        self._disk_bytes = allowed + sum(files.size_of(p, len(e.data)) for p, e in snapshot.items())
        self._room_for_changes = _DISKS_OF_CHANGES * allowed

    def run(self, command: str, **limits: float) -> Execution:
        """`limits` may replace `max_seconds` and `max_output_bytes`."""
        options = self._options.model_copy(update=limits)
        record = self._remember(partial(self._record_of, command, options))
        if record["version"] != VERSION:
            raise NotReplayable(f"its files are stored in version {record['version']}")
        packed = b64decode(record["reply"])
        reply, changes = files.unpack(zlib.decompress(packed))
        self.snapshot = files.apply(self.snapshot, changes)
        self._room_for_changes -= len(packed)
        if cause := reply.get("unsaved"):
            error = f"the command was undone, because its files could not be kept: {cause}"
            return Execution("", error, status=1)
        if limit := reply["limit"]:
            stopped = Execution.stopped(reply["output"], _LIMITS[limit], options)
            return replace(stopped, fatal=False, status=1)
        return Execution(reply["output"], status=reply["status"])

    def _record_of(self, command: str, options: ShellOptions) -> dict[str, Any]:
        if self._sandbox is None:
            disk = self._disk_bytes, self._inodes
            self._sandbox = self._backend().start(self.snapshot, *disk, self._hidden)
        seconds, room = options.max_seconds, options.max_output_bytes
        request = {"command": command, "seconds": seconds, "max_output_bytes": room}
        try:
            reply = self._sandbox.ask(files.pack(request, {}), seconds)
            cause = files.unpack(reply)[0].get("unsaved")
        except OSError:  # a command can bring this about, and so the episode must go on
            cause = "it broke the sandbox"
        else:
            packed = zlib.compress(reply, 1)
            if len(packed) > max(self._room_for_changes, _SMALL_REPLY_BYTES):
                cause = "this episode has written too much"
        if cause:
            self.clear()
            packed = zlib.compress(files.pack({"unsaved": cause}, {}))
        return {"version": VERSION, "reply": b64encode(packed).decode()}
