"""An inference server that mtrl starts, watches and stops."""

import logging
import os
import re
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import TypeVar

import httpx

from mtrl.rollouts import watchdog
from mtrl.rollouts.inference import InferenceClient, ServerSpec, ServerStopped

START_SECONDS = 1800.0  # a large model loads and compiles for many minutes
_HOST = "127.0.0.1"
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 3  # a server stops answering a little before it exits
_TAIL_LINES, _TAIL_BYTES = 15, 1 << 18
# With these of torchrun's, the server's workers would try to join the trainer's ranks.
_OF_THE_LAUNCHER = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)
_T = TypeVar("_T")
_log = logging.getLogger("mtrl")


class ServerProcess:
    """Making it starts nothing. It listens on loopback only, with a key of its own."""

    def __init__(
        self,
        kind: type[InferenceClient],
        program: str,
        spec: ServerSpec,
        extra_arguments: Sequence[str],
        log: Path,
    ):
        self.spec, self._kind, self._log_file = spec, kind, log
        port, key = _free_port(), secrets.token_urlsafe(32)
        self._url = f"http://{_HOST}:{port}"
        self._command = [program, "serve", spec.model, f"--host={_HOST}", f"--port={port}"]
        self._command += [*kind.arguments(spec), *extra_arguments]  # the last of a flag wins
        self._environment = _environment(program, spec, kind.environment(spec, key))
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._log_start, self._asleep, self._restarted = 0, False, False
        self.client = kind(self._url, key, on_outage=self._raise_if_stopped)

    def start(self) -> None:
        """Return once the server takes requests."""
        with self._log_file.open("ab") as log:
            self._log_start, self._asleep = log.tell(), False
            self._watchdog = process = subprocess.Popen(
                [sys.executable, "-P", watchdog.__file__, str(os.getpid()), *self._command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )
        deadline = monotonic() + START_SECONDS
        with httpx.Client(trust_env=False, timeout=5) as probe:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    if probe.get(f"{self._url}/health").is_success:
                        return
                if monotonic() > deadline or self.client.closed.wait(_POLL_SECONDS):
                    raise self._failure(f"was not ready after {START_SECONDS:.0f} s")
        raise self._failure(f"exited with status {process.returncode} before it was ready")

    def run(self, sample: Callable[[], _T], on_restart: Callable[[], None]) -> _T:
        """Call `sample` with the server awake. The first time that it dies, both start again."""
        try:
            return self._run_awake(sample)
        except ServerStopped as failure:
            if self._restarted:
                raise
            _log.warning("Warning: %s\nStarting it again, and repeating the batch.", failure)
        self._restarted = True
        self.stop()
        self.start()
        on_restart()
        return self._run_awake(sample)

    def sleep(self) -> None:
        """Free the GPUs for the trainer, if they are shared."""
        if self.spec.sleeps and not self._asleep:
            self.client.sleep()
            self._asleep = True

    def move_log(self, path: Path) -> None:
        self._log_file = self._log_file.replace(path)

    def stop(self) -> None:
        if process := self._watchdog:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(3 * watchdog.GRACE_SECONDS)
            watchdog.end_session(process.pid, grace=0)  # in case the watchdog itself was killed
            process.wait()
            self._watchdog = None

    def _run_awake(self, sample: Callable[[], _T]) -> _T:
        if self._asleep:
            self.client.wake()
            self._asleep = False
        result = sample()
        self.sleep()
        return result

    def _raise_if_stopped(self) -> None:
        if process := self._watchdog:
            with suppress(subprocess.TimeoutExpired):
                raise self._failure(f"exited with status {process.wait(_EXIT_SECONDS)}")

    def _failure(self, problem: str) -> ServerStopped:
        with self._log_file.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = [line for line in log.read().decode(errors="replace").splitlines() if line]
        earlier, tail = lines[:-_TAIL_LINES], lines[-_TAIL_LINES:]
        # A worker's error comes long before the last traceback, which only points to it.
        causes = [line for line in earlier if re.search(r"\wError: ", line)]
        shown = [causes[0], "...", *tail] if causes else tail or ["(nothing)"]
        quoted = "".join(f"\n  {line[:300]}" for line in shown)
        return ServerStopped(
            f"the {self._kind.title} server {problem}. Its log, {self._log_file}, ends:{quoted}"
        )


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def _environment(program: str, spec: ServerSpec, own: dict[str, str | None]) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not _OF_THE_LAUNCHER.fullmatch(k)}
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    changed = own | {
        # It compiles kernels with the tools of its own virtual environment.
        "PATH": os.pathsep.join([str(Path(program).parent), os.environ.get("PATH", os.defpath)]),
        "no_proxy": f"{_HOST},{no_proxy}" if no_proxy else _HOST,  # it sends itself requests
        "PYTHONUNBUFFERED": "1",
    }
    if spec.gpus:
        changed["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpus)
    return {name: value for name, value in {**inherited, **changed}.items() if value is not None}
