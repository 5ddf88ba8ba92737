"""Calls that may never return, made in other processes. Unlike a thread, a process can be ended.

This file is also the program that those processes run, so it imports only the standard library.
"""

import atexit
import faulthandler
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from threading import Semaphore
from time import monotonic
from typing import Any


class SubprocessPool:
    """Each process runs a Python file once, and then serves calls to one function of that file."""

    def __init__(self, file: str | Path, function: str, size: int, needs_packages: bool):
        flags = "-P" if needs_packages else "-IS"  # without packages it starts in milliseconds
        self._command, self._size = [sys.executable, flags, __file__, str(file), function], size
        self._start_empty()
        atexit.register(lambda: list(map(_stop, self._idle)))
        if hasattr(os, "register_at_fork"):  # a child would read its parent's replies
            os.register_at_fork(after_in_child=self._start_empty)

    def call(self, seconds: float, *arguments: Any) -> Any:
        """Raises `TimeoutError`, or `ChildProcessError` if the call ends its process sooner."""
        with self._slots:
            process, started = self._take(), monotonic()
            try:
                result = _exchange(process, pickle.dumps((seconds, arguments)))
            except ChildProcessError:
                if monotonic() - started >= seconds:
                    raise TimeoutError from None
                raise
            self._idle.append(process)
        return result

    def _start_empty(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._slots = Semaphore(self._size)

    def _take(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while True:
                if (process := self._idle.pop()).poll() is None:
                    return process
        process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # which spares it the terminal's Ctrl-C
        )
        try:
            _exchange(process, b"")  # wait, or its start would count against a call's time
        except ChildProcessError as error:
            raise OSError(f"{error} at its start") from None
        return process


def _exchange(process: subprocess.Popen[bytes], request: bytes) -> Any:
    assert process.stdin and process.stdout
    try:
        process.stdin.write(request)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except BaseException as error:
        _stop(process)
        if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
            raise ChildProcessError(f"it exited with status {process.returncode}") from None
        raise


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


def _serve(file: str, function: str) -> None:
    """It keeps the time itself, and so also stops if its owner has crashed."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    names: dict[str, Any] = {"__name__": "__main__"}
    exec(Path(file).read_bytes(), names)
    result = None  # the first reply only says that the process is ready
    while True:
        pickle.dump(result, replies)
        replies.flush()
        seconds, arguments = pickle.load(sys.stdin.buffer)  # which fails once the owner has gone
        faulthandler.dump_traceback_later(seconds, exit=True)
        result = names[function](*arguments)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
