"""Programs named `vllm` and `sglang`, which mtrl starts as it would the real ones."""

import shlex
import sys
from argparse import ArgumentError
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from sglang_server import SGLangStandIn
from stand_ins import listening
from vllm_server import VLLMStandIn

_KINDS = {"vllm": VLLMStandIn, "sglang": SGLangStandIn}
KEYS = {
    "trainer": "training:by_parity",
    "warmup": 0,
    "steps": 1,
    "tasks_per_step": 1,
    "eval_episodes": 1,
    "max_turn_tokens": 4,
    "learning_rate": 1e-2,
    "device": "cpu",
}
"""A short run for these programs to serve."""


class Programs:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.started, self.pids = [], []
        """Each stand-in, with its `flags`, `environment` and `pid`; and every process."""
        self.fate, self.log = "serve", "Loading the model."
        self.on_start = lambda server: None

    def answer(self, route, body, authorization):
        self.pids += body["pids"]
        if self.fate != "serve":
            return {"fate": self.fate, "log": self.log}
        kind = _KINDS[body["kind"]]
        try:
            flags, unknown = kind.parser().parse_known_args(body["arguments"])
        except ArgumentError as error:
            return {"fate": "exit", "log": f"error: {error}"}
        if unknown:
            return {"fate": "exit", "log": f"error: unrecognized arguments: {' '.join(unknown)}"}
        server = self._stack.enter_context(listening(kind.started_with(flags, body["environment"])))
        server.flags, server.environment, server.pid = flags, body["environment"], body["pids"][0]
        self.started.append(server)
        self.on_start(server)
        address = {"host": flags.host, "port": flags.port}
        return {"fate": "serve", "log": self.log, "engine": server.port, **address}


@contextmanager
def installed_in(folder):
    folder.mkdir()
    with ExitStack() as stack:
        programs = stack.enter_context(listening(Programs(folder, stack)))
        front = [sys.executable, "-ISu", str(Path(__file__).with_name("server_front.py"))]
        for kind in _KINDS:
            command = shlex.join([*front, programs.url, kind])
            (folder / kind).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / kind).chmod(0o755)
        yield programs


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
