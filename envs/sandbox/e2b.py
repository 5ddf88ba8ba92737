"""Sandboxes in E2B's cloud. They run the same interpreter as local ones."""

import inspect
import json
import os
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Lock, Thread
from time import monotonic, sleep
from typing import Any, TypeVar
from uuid import uuid4

from mtrl.config.base import require_extra
from mtrl.envs.sandbox.inside import interpreter
from mtrl.envs.sandbox.interface import Run, SandboxOptions
from mtrl.errors import EnvFailure, SetupError

LEASE_SECONDS = 60
"""A sandbox lives this long after its last renewal, and so never long after a crashed run."""

_CELL = """
if "_mtrl" not in globals():
    _mtrl = {{}}
    exec({source!r}, _mtrl)
    _mtrl["names"] = {{"__name__": "__main__"}}
print({marker!r} + __import__("json").dumps(_mtrl["execute"]({code!r}, _mtrl["names"])))
"""
RETRY_SECONDS = (1, 2, 4, 8, 15, 30)
_T = TypeVar("_T")


class _Pace:
    """One for the process, since the limit on starts is the account's."""

    def __init__(self) -> None:
        self._lock, self._next = Lock(), 0.0

    def wait(self, starts_per_second: float) -> None:
        with self._lock:
            sleep(max(0, self._next - monotonic()))
            self._next = monotonic() + 1 / starts_per_second


_pace = _Pace()


def _despite_rate_limits(request: Callable[[], _T]) -> _T:
    """A request that got HTTP 429 or 503 has had no effect. The SDK has no class for those."""
    for seconds in RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            if not str(error).startswith(("429", "503")):
                raise
        sleep(seconds)
    return request()


class _Flood(Exception):
    pass


class E2BBackend:
    def __init__(self, options: SandboxOptions):
        require_extra("e2b", "sandbox=e2b")
        if not os.environ.get("E2B_API_KEY"):
            raise SetupError("sandbox=e2b needs a key in E2B_API_KEY")
        self._options = options

    def start(self) -> "E2BSandbox":
        from e2b import AuthenticationException
        from e2b_code_interpreter import Sandbox

        def create() -> Any:
            _pace.wait(self._options.starts_per_second)
            return Sandbox.create(timeout=LEASE_SECONDS, allow_internet_access=False)

        try:
            remote = _despite_rate_limits(create)
        except AuthenticationException as error:
            raise SetupError(f"E2B refused the key in E2B_API_KEY: {error}") from None
        except Exception as error:  # the SDK's errors have no common base
            raise EnvFailure(f"E2B gave no sandbox: {error}") from error
        return E2BSandbox(remote, self._options)

    def close(self) -> None:
        pass


class E2BSandbox:
    def __init__(self, remote: Any, options: SandboxOptions):
        self._remote, self._options, self._closed = remote, options, Event()
        Thread(target=self._renew_the_lease, daemon=True).start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            with suppress(Exception):  # then its lease runs out
                self._remote.kill()

    def run(self, code: str) -> Run:
        options, marker, printed = self._options, uuid4().hex, list[str]()
        deadline, room = monotonic() + options.max_seconds, options.max_output_bytes

        def take(message: Any) -> None:
            nonlocal room
            printed.append(message.line)
            room -= len(message.line.partition(marker)[0].encode(errors="replace"))
            if room < 0:
                raise _Flood
            if monotonic() > deadline:  # the SDK's limit is on silence, not on the whole call
                raise TimeoutError

        cell = _CELL.format(source=inspect.getsource(interpreter), marker=marker, code=code)

        def execute() -> Any:
            nonlocal deadline
            deadline = monotonic() + (seconds := options.max_seconds)
            return self._remote.run_code(cell, on_stdout=take, on_stderr=take, timeout=seconds)

        try:
            execution = _despite_rate_limits(execute)
        except _Flood:
            return Run.flooded("".join(printed), options)
        except Exception as error:
            # The SDK raises the same error for code that is slow and for a sandbox that is gone.
            if monotonic() < deadline:
                raise EnvFailure(f"E2B failed: {error}") from error
            return Run.timed_out("".join(printed), options)
        output, ended, verdict = "".join(printed).partition(marker)
        if not ended and not execution.error:
            raise EnvFailure("E2B's reply ended before the code did")
        try:
            return Run(output, str(json.loads(verdict.partition("\n")[0])) or None)
        except (ValueError, RecursionError):
            return Run.crashed(output)

    def _renew_the_lease(self) -> None:
        while not self._closed.wait(LEASE_SECONDS / 4):
            with suppress(Exception):  # the next renewal may work; if none does, a run will fail
                self._remote.set_timeout(LEASE_SECONDS)
