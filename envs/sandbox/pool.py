"""Fresh sandboxes for the copies of an environment. None is ever used by two episodes."""

import atexit
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from threading import Lock

from mtrl.envs.sandbox.e2b import E2BBackend
from mtrl.envs.sandbox.interface import Run, Sandbox, SandboxOptions
from mtrl.envs.sandbox.local import LocalBackend
from mtrl.errors import EnvFailure, SetupError
from mtrl.runtime.background import in_background


class _Pool:
    """Where a start is slow, it keeps a few sandboxes started ahead."""

    def __init__(self, options: SandboxOptions):
        self._backend = (E2BBackend if options.sandbox == "e2b" else LocalBackend)(options)
        self._wanted = options.spares
        self._spares: deque[Future[Sandbox]] = deque()
        self.users: set[Session] = set()

    def take(self) -> Sandbox:
        if not self._wanted:
            return self._backend.start()
        with _lock:
            while len(self._spares) <= self._wanted:
                self._spares.append(in_background(self._backend.start))
            oldest = self._spares.popleft()
        return oldest.result()

    def close(self) -> None:
        while self._spares:
            with suppress(EnvFailure, SetupError):
                self._spares.pop().result().close()
        self._backend.close()


_pools: dict[SandboxOptions, _Pool] = {}
_lock = Lock()


class Session:
    """One environment's sandbox: taken when code first runs, and replaced if the code ends it."""

    def __init__(self, options: SandboxOptions):
        self._options = options.of_the_sandbox()
        self._sandbox: Sandbox | None = None

    def run(self, code: str) -> Run:
        if self._sandbox is None:
            self._sandbox = self._pool().take()
        run = self._sandbox.run(code)
        if run.fatal:
            self.clear()
        return run

    def clear(self) -> None:
        """The next code finds nothing of the earlier."""
        if sandbox := self._sandbox:
            self._sandbox = None
            sandbox.close()

    def close(self) -> None:
        self.clear()
        with _lock:
            if (pool := _pools.get(self._options)) and self in pool.users:
                pool.users.remove(self)
                if not pool.users:
                    _pools.pop(self._options).close()

    def _pool(self) -> _Pool:
        with _lock:
            if self._options not in _pools:
                _pools[self._options] = _Pool(self._options)
            _pools[self._options].users.add(self)
            return _pools[self._options]


@atexit.register
def _close_all() -> None:
    for session in [session for pool in _pools.values() for session in pool.users]:
        session.close()
