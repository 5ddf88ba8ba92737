"""Starting `server.py` and asking it for sandboxes, on the user's machine or on a cloud's."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from threading import Lock

START = (
    "import json, sys; sys.path.insert(0, sys.argv.pop()); from inside.server import serve;"
    "del sys.path[0]; serve(json.loads(sys.argv.pop()))"
)
VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "MALLOC_ARENA_MAX": "1",  # or each thread takes 64 MB of the address space
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
START_SECONDS = 60


class KernelRefusal(OSError):
    """This machine does not allow a sandbox, so another try would fail too."""


class ForkServer:
    """The process that forks sandboxes.

    `settings` takes the names of the packages to hide. When those change, the process starts anew.
    """

    def __init__(
        self,
        settings: Callable[[list[str]], dict[str, object]],
        hidden_packages: Callable[[], list[str]] = list,
    ):
        self._settings, self._hidden_packages, self._lock = settings, hidden_packages, Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._hidden: list[str] = []

    def fork(self, channels: int) -> tuple[int, tuple[socket.socket, ...]]:
        """The keeper's process id; and its lifeline, followed by so many other sockets."""
        ours, theirs = zip(*(socket.socketpair() for _ in range(1 + channels)), strict=True)
        try:
            with self._lock:
                socket.send_fds(self._requests(), [b"."], [end.fileno() for end in theirs])
            for end in theirs:
                end.close()
            ours[0].settimeout(START_SECONDS)
            if not (greeting := ours[0].recv(1000).decode()):
                raise OSError("its process has gone")
            if not greeting.isdigit():
                raise KernelRefusal(greeting)
            return int(greeting), ours
        except BaseException:
            for end in (*theirs, *ours):
                end.close()
            raise

    def close(self) -> None:
        if self._server:
            (process, requests), self._server = self._server, None
            requests.close()
            process.kill()
            process.wait()

    def _requests(self) -> socket.socket:
        hidden = self._hidden_packages()
        if self._server is None or self._server[0].poll() is not None or hidden != self._hidden:
            self.close()
            self._hidden = hidden
            ours, theirs = socket.socketpair()
            python = os.path.realpath(sys.executable)  # not through a venv, which is not shown
            settings, folder = json.dumps(self._settings(hidden)), str(Path(__file__).parents[1])
            command = [python, "-S", "-s", "-P", "-c", START, settings, folder]
            with theirs:
                process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=VARIABLES,
                    start_new_session=True,
                )
            self._server = process, ours
        return self._server[1]
