"""On a cloud machine: it starts one shell's sandbox there, and passes messages to its keeper."""

import zlib
from base64 import b64decode, b64encode
from typing import Any

from . import files, system
from .launcher import ForkServer


class Relay:
    def __init__(self, settings: dict[str, Any]):
        mounts = system.mounts_for(settings["system"], settings["of_etc"])
        self._server = ForkServer(lambda _: settings | mounts)
        _, (self._lifeline, self._commands) = self._server.fork(channels=1)

    def ask(self, request: bytes, seconds: float) -> None:
        """Both the request and the reply, which it prints, are compressed and in base 64."""
        self._commands.settimeout(seconds)
        files.send(self._commands, zlib.decompress(b64decode(request)))
        print(b64encode(zlib.compress(files.receive(self._commands), 1)).decode())
