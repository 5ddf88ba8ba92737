"""Fresh sandboxes for the copies of an environment. None is ever used by two episodes."""

import atexit
from collections import defaultdict
from collections.abc import Callable
from threading import Lock
from typing import Any, Generic, Protocol, TypeVar, cast

from mtrl.envs.sandbox.e2b import E2BBackend, E2BSandbox
from mtrl.envs.sandbox.interface import Execution, SandboxOptions
from mtrl.envs.sandbox.local import LocalBackend, LocalSandbox


class _Closable(Protocol):
    def close(self) -> None: ...


_Backend = TypeVar("_Backend", bound=_Closable)
_Sandbox = TypeVar("_Sandbox", bound=_Closable)
# Leases with the same options share a back end, which the last of them closes.
_backends: dict[SandboxOptions, _Closable] = {}
_users: defaultdict[SandboxOptions, set["Lease[Any, Any]"]] = defaultdict(set)
_lock = Lock()


class Lease(Generic[_Backend, _Sandbox]):
    """A share in a back end, and at most one of its sandboxes."""

    def __init__(self, options: SandboxOptions, kind: Callable[[Any], _Backend]):
        self._options, self._kind = options.of_the_sandbox(), kind
        self._sandbox: _Sandbox | None = None

    def clear(self) -> None:
        """The next code runs in a new sandbox."""
        if sandbox := self._sandbox:
            self._sandbox = None
            sandbox.close()

    def close(self) -> None:
        self.clear()
        with _lock:
            _users[self._options].discard(self)
            if self._options in _backends and not _users[self._options]:
                _backends.pop(self._options).close()

    def _backend(self) -> _Backend:
        with _lock:
            if (options := self._options) not in _backends:
                _backends[options] = self._kind(options)
            _users[options].add(self)
            return cast(_Backend, _backends[options])


class Session(Lease[E2BBackend | LocalBackend, E2BSandbox | LocalSandbox]):
    """One environment's Python: started when code first runs, and replaced if the code ends it."""

    def __init__(self, options: SandboxOptions):
        super().__init__(options, E2BBackend if options.sandbox == "e2b" else LocalBackend)

    def run(self, code: str) -> Execution:
        if self._sandbox is None:
            self._sandbox = self._backend().start()
        execution = self._sandbox.run(code)
        if execution.fatal:
            self.clear()
        return execution


@atexit.register
def _close_all() -> None:
    for lease in [lease for leases in _users.values() for lease in leases]:
        lease.close()
