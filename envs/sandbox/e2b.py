"""Sandboxes in E2B's cloud. They run the same interpreter as local ones."""

import inspect
import json
import os
from contextlib import suppress
from threading import Event, Thread
from time import monotonic
from typing import Any
from uuid import uuid4

from mtrl.envs.sandbox.inside import interpreter
from mtrl.envs.sandbox.interface import Run, SandboxOptions
from mtrl.errors import EnvFailure, SetupError
from mtrl.settings import require_extra

LEASE_SECONDS = 60
"""A sandbox lives this long after its last renewal, and so never long after a crashed run."""

_CELL = """
if "_mtrl" not in globals():
    _mtrl = {{}}
    exec({source!r}, _mtrl)
    _mtrl["names"] = {{"__name__": "__main__"}}
print({marker!r} + __import__("json").dumps(_mtrl["execute"]({code!r}, _mtrl["names"])))
"""


class _Flood(Exception):
    pass


class E2BBackend:
    spares = 4

    def __init__(self, options: SandboxOptions):
        require_extra("e2b", "sandbox=e2b")
        if not os.environ.get("E2B_API_KEY"):
            raise SetupError("sandbox=e2b needs a key in E2B_API_KEY")
        self._options = options

    def start(self) -> "E2BSandbox":
        from e2b import AuthenticationException
        from e2b_code_interpreter import Sandbox

        try:
            remote = Sandbox.create(timeout=LEASE_SECONDS, allow_internet_access=False)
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
        try:
            execution = self._remote.run_code(
                cell, on_stdout=take, on_stderr=take, timeout=options.max_seconds
            )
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
