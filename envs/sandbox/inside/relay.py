"""On a cloud machine: it starts one shell's sandbox there, and passes messages to its keeper."""

import json
import os
import socket
import subprocess
import sys
import zlib
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

from . import keeper, system


class Relay:
    """`start` is the code that runs the server, and `variables` are its environment."""

    def __init__(self, settings: dict[str, Any], start: str, variables: dict[str, str]):
        settings = settings | system.mounts_for(settings["system"], settings["of_etc"])
        python, folder = os.path.realpath(sys.executable), str(Path(__file__).parents[1])
        command = [python, "-S", "-s", "-c", start, json.dumps(settings), folder]
        ours, (server, *passed) = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self._requests, self._lifeline, self._commands = ours
        self._server = subprocess.Popen(
            command, stdin=server.fileno(), stdout=subprocess.DEVNULL, env=variables
        )
        socket.send_fds(self._requests, [b"."], [end.fileno() for end in passed])
        for end in (server, *passed):
            end.close()
        if not (greeting := self._lifeline.recv(1000).decode()).isdigit():
            raise OSError(greeting or "its process has gone")

    def ask(self, request: bytes, seconds: float) -> None:
        """Both the request and the reply, which it prints, are compressed and in base 64."""
        self._commands.settimeout(seconds)
        keeper.send(self._commands, zlib.decompress(b64decode(request)))
        print(b64encode(zlib.compress(keeper.receive(self._commands), 1)).decode())
