"""Sandboxes in E2B's cloud. They run the same interpreter as local ones."""

import inspect
import json
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Event, Lock, Thread
from time import monotonic, sleep
from typing import Any, TypeVar
from uuid import uuid4

from mtrl.config.base import require_extra
from mtrl.envs.sandbox.inside import interpreter
from mtrl.envs.sandbox.interface import CRASHED, FLOODED, TIMED_OUT, Execution, SandboxOptions
from mtrl.errors import EnvFailure, SetupError
from mtrl.runtime.background import in_background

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
_starting, _next_start = Lock(), 0.0


def _wait_for_a_start(starts_per_second: float) -> None:
    """The whole process shares one pace, since the limit on starts is the account's."""
    global _next_start
    with _starting:
        sleep(max(0, _next_start - monotonic()))
        _next_start = monotonic() + 1 / starts_per_second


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
    def __init__(self, options: SandboxOptions, network: bool = False):
        require_extra("e2b", "sandbox=e2b")
        if not os.environ.get("E2B_API_KEY"):
            raise SetupError("sandbox=e2b needs a key in E2B_API_KEY")
        self._options, self._network, self._lock = options, network, Lock()
        self._spares: deque[Future[E2BSandbox]] = deque()

    def start(self) -> "E2BSandbox":
        """A start is slow, so a few more sandboxes are started ahead."""
        with self._lock:
            while len(self._spares) <= self._options.spares:
                self._spares.append(in_background(self._start_one))
            oldest = self._spares.popleft()
        return oldest.result()

    def close(self) -> None:
        while self._spares:
            with suppress(EnvFailure, SetupError):
                self._spares.pop().result().close()

    def _start_one(self) -> "E2BSandbox":
        from e2b import AuthenticationException
        from e2b_code_interpreter import Sandbox

        def create() -> Any:
            _wait_for_a_start(self._options.starts_per_second)
            return Sandbox.create(timeout=LEASE_SECONDS, allow_internet_access=self._network)

        try:
            remote = _despite_rate_limits(create)
        except AuthenticationException as error:
            raise SetupError(f"E2B refused the key in E2B_API_KEY: {error}") from None
        except Exception as error:  # the SDK's errors have no common base
            raise EnvFailure(f"E2B gave no sandbox: {error}") from error
        return E2BSandbox(remote, self._options)


class E2BSandbox:
    def __init__(self, remote: Any, options: SandboxOptions):
        self._remote, self._options, self._closed = remote, options, Event()
        Thread(target=self._renew_the_lease, daemon=True).start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            with suppress(Exception):  # then its lease runs out
                self._remote.kill()

    def run(self, code: str, seconds: float | None = None) -> Execution:
        options, marker, printed = self._options, uuid4().hex, list[str]()
        limit = seconds or options.max_seconds
        deadline, room = monotonic() + limit, options.max_output_bytes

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
            deadline = monotonic() + limit
            return self._remote.run_code(cell, on_stdout=take, on_stderr=take, timeout=limit)

        try:
            reply = _despite_rate_limits(execute)
        except _Flood:
            return Execution.stopped("".join(printed), FLOODED, options)
        except Exception as error:
            # The SDK raises the same error for code that is slow and for a sandbox that is gone.
            if monotonic() < deadline:
                raise EnvFailure(f"E2B failed: {error}") from error
            return Execution.stopped("".join(printed), TIMED_OUT, options)
        output, ended, verdict = "".join(printed).partition(marker)
        if not ended and not reply.error:
            raise EnvFailure("E2B's reply ended before the code did")
        try:
            return Execution(output, str(json.loads(verdict.partition("\n")[0])) or None)
        except (ValueError, RecursionError):
            return Execution.stopped(output, CRASHED, options)

    def _renew_the_lease(self) -> None:
        while not self._closed.wait(LEASE_SECONDS / 4):
            with suppress(Exception):  # the next renewal may work; if none does, a run will fail
                self._remote.set_timeout(LEASE_SECONDS)
