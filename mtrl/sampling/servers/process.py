"""Which server a run samples on, and on which GPUs; and starting, watching and stopping it."""

import logging
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from time import monotonic
from typing import TypeVar

import httpx

from mtrl.config.groups import SamplerKeys
from mtrl.errors import EnvFailure, SetupError, UsageError
from mtrl.runtime import watchdog
from mtrl.sampling.servers.client import InferenceClient, ServerSpec, ServerStopped
from mtrl.sampling.servers.sglang import SGLang
from mtrl.sampling.servers.vllm import VLLM

_KINDS: dict[str, type[InferenceClient]] = {"vllm": VLLM, "sglang": SGLang}
_START_KEYS = ("server_program", "server_args", "server_gpus")
START_SECONDS = 1800.0  # a large model loads and compiles for many minutes
_HOST = "127.0.0.1"
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 3  # a server stops answering a little before it exits
_TAIL_LINES, _TAIL_BYTES = 15, 1 << 18
# With these variables of torchrun's, the server's workers would try to join the trainer's ranks.
_OF_THE_LAUNCHER = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)
_T = TypeVar("_T")
_log = logging.getLogger("mtrl")


@dataclass(frozen=True)
class Gpus:
    """The GPUs of the first rank's machine, as CUDA_VISIBLE_DEVICES names them."""

    training: Sequence[str] = ()
    spare: Sequence[str] = ()

    @classmethod
    def visible(cls, count: int, training: Sequence[int]) -> "Gpus":
        """`training` holds torch's indices of the GPUs that a rank trains on."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [name.strip() for name in listed.split(",")] if listed else range(count)
        spare = [number for number in range(count) if number not in training]
        return cls([str(names[n]) for n in training], [str(names[n]) for n in spare])

    def for_server(self, wanted: int | None, heads: Sequence[int]) -> Sequence[str]:
        """Spare GPUs are preferred. Their number must divide each count of `heads`."""
        if wanted:
            return self.spare[:wanted]
        usable = self.spare if self.spare and wanted is None else self.training
        count = 1
        while 2 * count <= len(usable) and all(number % (2 * count) == 0 for number in heads):
            count *= 2
        return usable[:count]


@dataclass(frozen=True)
class ServerChoice:
    kind: type[InferenceClient]
    url: str | None = None
    """The user's own server. Without one, mtrl starts `program`."""
    program: str = ""
    gpus: Gpus = Gpus()
    may_fall_back: bool = False


def choose_server(config: SamplerKeys, gpus: Gpus, helps: bool) -> ServerChoice | None:
    """None means the built-in sampler. `helps` says whether `auto` should take a server."""
    choice = _choice(config, gpus, helps)
    if choice is None or choice.url:
        for key in _START_KEYS:
            if getattr(config, key) is not None:
                _log.warning("Note: %s has no effect, because this run starts no server.", key)
    elif (config.server_gpus or 0) > len(gpus.spare):
        raise UsageError(
            f"server_gpus: it is {config.server_gpus}, but the number of GPUs that no rank "
            f"trains on is {len(gpus.spare)}"
        )
    return choice


def _choice(config: SamplerKeys, gpus: Gpus, helps: bool) -> ServerChoice | None:
    name, url = config.running_server or (config.sampler, None)
    is_auto = name == "auto"
    if name == "local" or (is_auto and not (helps and gpus.training)):
        return None
    kind = VLLM if is_auto else _KINDS[name]
    if url:
        return ServerChoice(kind, url)
    program = _find(config.server_program or kind.program) if os.name == "posix" else None
    if program:
        return ServerChoice(kind, None, program, gpus, may_fall_back=is_auto)
    if os.name != "posix" and not is_auto:
        raise SetupError(f"sampler {name}: mtrl cannot start a server on Windows; give {name}_url")
    if config.server_program:
        raise SetupError(f"server_program: {config.server_program} is not a program that can run")
    if not is_auto:
        raise SetupError(
            f"sampler {name}: the program {name} is not on the PATH; install {kind.title}, "
            "or name its program in server_program"
        )
    return None


def _find(program: str) -> str | None:
    """mtrl's own virtual environment counts, also when it is not activated."""
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    found = shutil.which(os.path.expanduser(program), path=os.pathsep.join(folders))  # noqa: PTH111
    return found and str(Path(found).absolute())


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
        self._log_start, self._asleep = 0, False
        self.restarts, self._restarting = 0, Lock()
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

    def surviving(self, call: Callable[[], _T]) -> _T:
        """The first time that the server dies, it is started again, and so is every open call."""
        with self._restarting:
            restarts = self.restarts
        try:
            return call()
        except EnvFailure as failure:
            with self._restarting:
                if restarts == self.restarts:  # or another call has found it dead already
                    if restarts or not isinstance(failure, ServerStopped):
                        raise
                    _log.warning("Warning: %s\nStarting it again.", failure)
                    self.restarts += 1
                    self.stop()
                    self.start()
        return call()

    def set_asleep(self, asleep: bool) -> None:
        """Asleep, it leaves the GPUs to the trainer. It sleeps only if they are shared."""

        def change() -> None:
            if self.spec.sleeps and asleep != self._asleep:
                (self.client.sleep if asleep else self.client.wake)()
                self._asleep = asleep

        self.surviving(change)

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


def _environment(program: str, spec: ServerSpec, asked: dict[str, str | None]) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not _OF_THE_LAUNCHER.fullmatch(k)}
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    changed = asked | {
        # It compiles kernels with the tools of its own virtual environment.
        "PATH": os.pathsep.join([str(Path(program).parent), os.environ.get("PATH", os.defpath)]),
        "no_proxy": f"{_HOST},{no_proxy}" if no_proxy else _HOST,  # it sends itself requests
        "PYTHONUNBUFFERED": "1",
    }
    if spec.gpus:
        changed["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpus)
    return {name: value for name, value in {**inherited, **changed}.items() if value is not None}
