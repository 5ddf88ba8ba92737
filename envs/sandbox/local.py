"""Sandboxes on this machine."""

import json
import os
import selectors
import socket
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic

import psutil

from mtrl.envs.sandbox import interface
from mtrl.envs.sandbox.hidden import files_of, hidden_packages
from mtrl.envs.sandbox.inside.launcher import ForkServer, KernelRefusal
from mtrl.envs.sandbox.interface import Execution, SandboxOptions
from mtrl.errors import EnvFailure, SetupError

_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/bin", "/lib", "/lib64")
_WEIGH_EVERY_SECONDS = 0.05
_MAX_REPLY_BYTES = 1 << 16
NEEDS_NAMESPACES = (
    "It needs Linux with unprivileged user namespaces: on Ubuntu, set the sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0, and in Docker, run with --security-opt "
    "seccomp=unconfined --security-opt apparmor=unconfined."
)
_REMEDY = (
    f"{NEEDS_NAMESPACES} Or give the option sandbox=e2b; or, "
    "to let the model's code do all that you can, sandbox=unconfined."
)


@contextmanager
def explaining_a_failed_start(remedy: str) -> Iterator[None]:
    """A kernel's refusal is for the user to remedy. Any other failure may pass."""
    try:
        yield
    except KernelRefusal as cause:
        raise SetupError(f"The local sandbox cannot start here ({cause}). {remedy}") from None
    except OSError as error:
        raise EnvFailure(f"a local sandbox did not start: {error}") from error


class LocalBackend:
    def __init__(self, options: SandboxOptions):
        if sys.platform != "linux" and (options.sandbox == "local" or sys.platform == "win32"):
            raise SetupError(f"There is no local sandbox on {sys.platform}. {_REMEDY}")
        self._options, self._server = options, ForkServer(self._settings, hidden_packages)

    def start(self) -> "LocalSandbox":
        with explaining_a_failed_start(_REMEDY):
            return LocalSandbox(self._options, *self._server.fork(channels=2))

    def close(self) -> None:
        self._server.close()

    def _settings(self, hidden: list[str]) -> dict[str, object]:
        packages = sorted({sysconfig.get_path(kind) for kind in ("purelib", "platlib")})
        python = f"{sys.base_prefix}/{sys.platlibdir}", os.path.realpath(sys.executable)
        wanted = sorted({Path(path) for path in (*_SYSTEM, "/etc/ld.so.cache", *python, *packages)})
        shown = [p for p in wanted if p.exists() and not set(p.parents).intersection(wanted)]
        folders = [*packages, *(path for path in sys.path if set(Path(path).parents) & set(shown))]
        files = {n: [file for at in folders for file in files_of(n, at)] for n in hidden}
        return {
            **self._options.model_dump(),
            "confined": self._options.sandbox == "local",
            "packages": packages,
            "shown": list(map(str, shown)),
            "hidden_packages": [name for name in hidden if files[name]],
            "hidden": sorted({file for found in files.values() for file in found}),
        }


class LocalSandbox:
    """Nothing that comes back is trusted: the code can write to both of its sockets."""

    def __init__(self, options: SandboxOptions, keeper: int, sockets: tuple[socket.socket, ...]):
        self._options, self._keeper = options, keeper
        self._lifeline, self._commands, self._output = sockets
        self._output.setblocking(False)

    def run(self, code: str) -> Execution:
        printed, reply = bytearray(), bytearray()
        try:
            if not (reason := self._exchange(json.dumps(code).encode() + b"\n", printed, reply)):
                return Execution(printed.decode(errors="replace"), str(json.loads(reply)) or None)
        except TimeoutError:
            reason = interface.TIMED_OUT
        except (OSError, ValueError, RecursionError):
            self._drain_into(printed)
            reason = interface.CRASHED
        return Execution.stopped(printed.decode(errors="replace"), reason, self._options)

    def close(self) -> None:
        """It returns once the sandbox's last process has ended."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.recv(1)
        for end in (self._lifeline, self._commands, self._output):
            end.close()

    def _exchange(self, request: bytes, printed: bytearray, reply: bytearray) -> str | None:
        """It fills `printed` and `reply`, and returns why the code must be stopped, if it must."""
        options = self._options
        deadline, weighed = monotonic() + options.max_seconds, monotonic()
        self._commands.settimeout(options.max_seconds)
        self._commands.sendall(request)
        with selectors.PollSelector() as selector:
            selector.register(self._commands, selectors.EVENT_READ)
            selector.register(self._output, selectors.EVENT_READ)
            while not reply.endswith(b"\n"):
                if (left := deadline - monotonic()) <= 0:
                    raise TimeoutError
                if monotonic() - weighed >= _WEIGH_EVERY_SECONDS:
                    if self._memory_in_use() > options.max_memory_mb << 20:
                        return interface.TOO_LARGE
                    weighed = monotonic()
                events = selector.select(min(left, _WEIGH_EVERY_SECONDS))
                if any(key.fileobj is self._commands for key, _ in events):
                    reply += (more := self._commands.recv(_MAX_REPLY_BYTES))
                    if not more or len(reply) > _MAX_REPLY_BYTES:
                        raise ConnectionError
                if not self._drain_into(printed) and self._output in selector.get_map():
                    selector.unregister(self._output)
                if len(printed) > options.max_output_bytes:
                    return interface.FLOODED
        return None

    def _memory_in_use(self) -> int:
        """The system limits only each process. Pages that forks share are counted once."""
        total = 0
        with suppress(psutil.Error):
            processes = psutil.Process(self._keeper).children(recursive=True)
            for process in processes if len(processes) > 1 else ():
                with suppress(psutil.Error):
                    try:
                        total += process.memory_full_info().pss
                    except (psutil.AccessDenied, AttributeError):  # only Linux has it
                        total += process.memory_info().rss
        return total

    def _drain_into(self, printed: bytearray) -> bool:
        """It returns whether more output may come."""
        try:
            while len(printed) <= self._options.max_output_bytes:
                printed += (more := self._output.recv(1 << 16))
                if not more:
                    return False
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True
