"""Shells in E2B's cloud. Each gets a machine, and on it the same sandbox as a local shell has."""

import json
import sys
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from pathlib import Path

from mtrl.envs.sandbox import local_shell
from mtrl.envs.sandbox.e2b import E2BBackend, E2BSandbox
from mtrl.envs.sandbox.inside import files
from mtrl.envs.sandbox.inside.files import Snapshot
from mtrl.envs.sandbox.inside.launcher import START_SECONDS
from mtrl.envs.sandbox.interface import ShellOptions
from mtrl.errors import EnvFailure, SetupError

_BEGIN = """
import json, pathlib, sys, tempfile
folder = pathlib.Path(tempfile.mkdtemp(dir=".")).absolute()
(folder / "inside").mkdir()
for name, source in {sources!r}.items():
    (folder / "inside" / name).write_text(source)
sys.path.insert(0, str(folder))
from inside import files, relay
shell = relay.Relay({settings!r})
print(json.dumps(files.links_among({programs!r})))
"""


class E2BShellBackend:
    def __init__(self, options: ShellOptions):
        # The keeper there limits a command. Its reply also holds the files that have changed.
        unlimited = options.model_copy(update={"max_output_bytes": sys.maxsize})
        self._options, self._machines = options, E2BBackend(unlimited, options.network)
        self._has_started = False

    def start(
        self, snapshot: Snapshot, disk_bytes: int, inodes: int, hidden: Iterable[Path]
    ) -> "E2BShellSandbox":
        """Nothing needs hiding there."""
        machine = self._machines.start()
        try:
            begun = machine.run(self._first_cell(), START_SECONDS)
            if begun.error:
                raise OSError(begun.error)
            snapshot = dict(snapshot)
            for path, target in json.loads(begun.output).items():  # such as /bin, to usr/bin
                files.put(snapshot, path, files.link(target))
            request = {"disk_bytes": disk_bytes, "inodes": inodes, "hidden": []}
            sandbox = E2BShellSandbox(machine)
            reply, _ = files.unpack(sandbox.ask(files.pack(request, snapshot), 0))
            if cause := reply.get("refusal"):
                raise OSError(cause)
        except BaseException as error:
            machine.close()
            if isinstance(error, OSError):  # after one success, the template is not to blame
                kind = EnvFailure if self._has_started else SetupError
                raise kind(f"a shell's sandbox did not start on E2B: {error}") from error
            raise
        self._has_started = True
        return sandbox

    def close(self) -> None:
        self._machines.close()

    def _first_cell(self) -> str:
        sources = {path.name: path.read_text() for path in Path(files.__file__).parent.glob("*.py")}
        settings = self._options.model_dump() | {"confined": True, "hidden": []}
        settings |= {"system": local_shell.SYSTEM, "of_etc": local_shell.OF_ETC}
        return _BEGIN.format(sources=sources, settings=settings, programs=local_shell.SYSTEM)


class E2BShellSandbox:
    def __init__(self, machine: E2BSandbox):
        self._machine = machine

    def ask(self, request: bytes, seconds: float) -> bytes:
        """A keeper that fails raises `OSError`, as it does locally. An outage of E2B's does not."""
        packed, patience = b64encode(zlib.compress(request, 1)), seconds + START_SECONDS
        ran = self._machine.run(f"shell.ask({packed!r}, {patience})", patience)
        if ran.error:
            raise OSError(ran.error)
        return zlib.decompress(b64decode(ran.output))

    def close(self) -> None:
        self._machine.close()
