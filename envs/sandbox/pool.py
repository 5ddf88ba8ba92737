"""Fresh sandboxes for the copies of an environment. None is ever used by two episodes."""

import atexit
from collections import defaultdict
from threading import Lock

from mtrl.envs.sandbox.e2b import E2BBackend, E2BSandbox
from mtrl.envs.sandbox.interface import Execution, SandboxOptions
from mtrl.envs.sandbox.local import LocalBackend, LocalSandbox

# Sessions with the same options share a back end, which the last of them closes.
_backends: dict[SandboxOptions, E2BBackend | LocalBackend] = {}
_users: defaultdict[SandboxOptions, set["Session"]] = defaultdict(set)
_lock = Lock()


class Session:
    """One environment's sandbox: taken when code first runs, and replaced if the code ends it."""

    def __init__(self, options: SandboxOptions):
        self._options = options.of_the_sandbox()
        self._sandbox: E2BSandbox | LocalSandbox | None = None

    def run(self, code: str) -> Execution:
        if self._sandbox is None:
            self._sandbox = self._backend().start()
        execution = self._sandbox.run(code)
        if execution.fatal:
            self.clear()
        return execution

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

    def _backend(self) -> E2BBackend | LocalBackend:
        with _lock:
            if (options := self._options) not in _backends:
                kind = E2BBackend if options.sandbox == "e2b" else LocalBackend
                _backends[options] = kind(options)
            _users[options].add(self)
            return _backends[options]


@atexit.register
def _close_all() -> None:
    for session in [session for sessions in _users.values() for session in sessions]:
        session.close()
