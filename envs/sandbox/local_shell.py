"""Shells on this machine, with the programs of an image or else with its own."""

import os
import socket
import stat
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from mtrl.envs.sandbox.hidden import files_of, hidden_packages
from mtrl.envs.sandbox.inside import files
from mtrl.envs.sandbox.inside.files import Entry, Snapshot
from mtrl.envs.sandbox.inside.launcher import START_SECONDS, ForkServer, KernelRefusal
from mtrl.envs.sandbox.interface import ShellOptions
from mtrl.envs.sandbox.local import NEEDS_NAMESPACES, explaining_a_failed_start
from mtrl.errors import SetupError

_PROGRAMS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
SYSTEM = tuple(f"{above}/{name}" for above in ("", "/usr", "/usr/local") for name in _PROGRAMS)
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The rest of /etc may hold passwords, as pip.conf does.
OF_ETC = (
    *("alternatives", "ld.so.cache", "os-release", "debian_version", "mime.types", "protocols"),
    *("services", "ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "python3.*", "java-*"),
)
_USERS = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
}
_NAMES = {"/etc/hostname": "sandbox\n", "/etc/hosts": "127.0.0.1 localhost sandbox\n"}
FIRST_VARIABLES = {"PATH": PATH, "HOME": "/root", "LANG": "C.UTF-8", "TERM": "dumb"}
_EXPORTS = " ".join(f"{name}={value}" for name, value in FIRST_VARIABLES.items())
_FIRST_STATE = f"/\0export {_EXPORTS}; shopt -s expand_aliases"
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/ptmx": "pts/ptmx",
    **{f"/dev/std{name}": f"fd/{number}" for number, name in enumerate(("in", "out", "err"))},
}
_REMEDY = (
    f"{NEEDS_NAMESPACES} A shell also needs Linux 5.14 or later with overlayfs, and in Docker "
    "--security-opt systempaths=unconfined. It never runs unconfined, but sandbox=e2b "
    "runs it in the cloud."
)


def bare_system(image: Path | None = None) -> Snapshot:
    """The files of a new shell. `image` is a root folder to use in place of the host's programs."""
    snapshot = {files.SHELL: Entry(stat.S_IFREG, _FIRST_STATE.encode())}
    for path in ("/root", "/home", "/opt", "/run", "/var/log", "/usr/local/bin"):
        files.put(snapshot, path, files.FOLDER)
    for path in ("/tmp", "/var/tmp", "/dev/shm"):
        files.put(snapshot, path, Entry(stat.S_IFDIR | 0o1777))
    for path, text in (_NAMES if image else _NAMES | _USERS).items():
        files.put(snapshot, path, Entry(stat.S_IFREG | 0o644, text.encode()))
    links = files.links_among(SYSTEM)
    if image:
        snapshot[files.IMAGE], links = Entry(stat.S_IFREG, bytes(image)), {}
    for path, target in (_LINKS | links).items():
        files.put(snapshot, path, files.link(target))
    return snapshot


class ShellBackend:
    def __init__(self, options: ShellOptions):
        if sys.platform != "linux":
            raise SetupError(f"There is no local sandbox on {sys.platform}. {_REMEDY}")
        self._options, self._server = options, ForkServer(self._settings, hidden_packages)
        self._has_started = False

    def start(
        self, snapshot: Snapshot, disk_bytes: int, inodes: int, hidden: Iterable[Path]
    ) -> "ShellSandbox":
        """`hidden` are folders of the host, which matter only where they lie among its programs."""
        real = [path.resolve() for path in (*hidden, Path.home(), Path.cwd())]
        shown = [str(path) for path in real if set(map(str, path.parents)).intersection(SYSTEM)]
        request = {"disk_bytes": disk_bytes, "inodes": inodes, "hidden": shown}
        with explaining_a_failed_start(_REMEDY), ExitStack() as on_failure:
            sandbox = ShellSandbox(*self._server.fork(channels=1))
            on_failure.callback(sandbox.close)
            reply, _ = files.unpack(sandbox.ask(files.pack(request, snapshot), 0))
            if cause := reply.get("refusal"):  # after one success, the kernel is not to blame
                raise OSError(cause) if self._has_started else KernelRefusal(cause)
            on_failure.pop_all()
        self._has_started = True
        return sandbox

    def close(self) -> None:
        self._server.close()

    def _settings(self, packages: list[str]) -> dict[str, Any]:
        from mtrl.envs.sandbox.inside import system  # it imports what only Linux has

        places = [os.path.realpath(path) for path in sys.path]
        places = [path for path in places if path.startswith(tuple(f"{f}/" for f in SYSTEM))]
        return {
            **self._options.model_dump(),
            **system.mounts_for(SYSTEM, OF_ETC),
            "confined": True,
            "hidden": [file for name in packages for at in places for file in files_of(name, at)],
        }


class ShellSandbox:
    def __init__(self, keeper: int, sockets: tuple[socket.socket, ...]):
        self._keeper, (self._lifeline, self._commands) = psutil.Process(keeper), sockets

    def ask(self, request: bytes, seconds: float) -> bytes:
        self._commands.settimeout(seconds + START_SECONDS)
        files.send(self._commands, request)
        return files.receive(self._commands)

    def close(self) -> None:
        """It returns once the sandbox's last process has ended."""
        with suppress(psutil.Error):
            self._keeper.kill()
            self._keeper.wait(START_SECONDS)
        self._lifeline.close()
        self._commands.close()
