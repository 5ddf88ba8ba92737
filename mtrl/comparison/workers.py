"""Runs in processes of their own: side by side, and each with its own peak of memory."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch

from mtrl import registry
from mtrl.errors import EnvFailure, UsageError
from mtrl.evaluation.scores import Scores
from mtrl.runs.folder import RESULT, RunFolder
from mtrl.runs.trends import COLLAPSE_LOG
from mtrl.runtime.progress import Progress
from mtrl.trainers.catalog import FROM_PYTHON
from mtrl.training.api import open_run

_EXPECTED_ERRORS = (UsageError, EnvFailure, OSError, FloatingPointError)
_MEMORY_OVER_WARM_START = 2


@dataclass(frozen=True)
class Job:
    env: str
    keys: dict[str, Any]
    out: Path
    base_score: tuple[Scores, list[bool | None]] | None = None
    export: bool = False
    may_diverge: bool = False
    """Weights that stop being finite leave it without a result; no error, and no warning."""

    @property
    def finished(self) -> bool:
        return (self.out / RESULT).is_file()


def default_workers(device: torch.device, warm_start_mb: float) -> int:
    if device.type != "cpu":
        return max(1, torch.cuda.device_count())
    fit = psutil.virtual_memory().available / 1e6 // (_MEMORY_OVER_WARM_START * warm_start_mb)
    return max(1, min(_cores(), int(fit)))


def run_jobs(
    jobs: Sequence[Job], device: torch.device, workers: int, on_finished: Callable[[], None]
) -> None:
    """Take or resume each run that has no result yet. The first error stops them all."""
    waiting = [job for job in jobs if not job.finished]
    workers = max(1, min(workers, len(waiting)))
    context: Any = _context(device)
    running: dict[Any, tuple[Any, Job, int]] = {}
    try:
        while waiting or running:
            for slot in set(range(workers)) - {slot for *_, slot in running.values()}:
                if waiting:
                    job, (reader, writer) = waiting.pop(0), context.Pipe(duplex=False)
                    place = _Place.of(device, slot, workers, job.env)
                    process = context.Process(target=_work, args=(_pickled(job, place), writer))
                    process.start()
                    writer.close()
                    running[reader] = process, job, slot
            for reader in wait(list(running)):
                process, job, _ = running.pop(reader)
                _collect(reader, process, job)
                on_finished()
    finally:
        for process, *_ in running.values():
            process.kill()  # a run loses no more than the steps since its checkpoint
            process.join()


@dataclass(frozen=True)
class _Place:
    """What a worker needs of its parent, and its share of the machine."""

    environ: dict[str, str]
    threads: int
    gpu: int | None
    bundles: dict[str, registry.Bundle]
    trainers: dict[str, Any]
    log_level: int

    @classmethod
    def of(cls, device: torch.device, slot: int, workers: int, env: str) -> "_Place":
        gpu = slot % torch.cuda.device_count() if device.type == "cuda" else None
        threads = max(1, min(torch.get_num_threads(), _cores() // workers))
        level = logging.getLogger("mtrl").getEffectiveLevel()
        bundles = {name: registry.require(name) for name in registry.members_of(env) or [env]}
        return cls(dict(os.environ), threads, gpu, bundles, FROM_PYTHON, level)


def _context(device: torch.device) -> Any:
    if device.type != "cpu" or sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # torch is then imported once, not for each run
    return context


def _pickled(job: Job, place: _Place) -> bytes:
    """cloudpickle also takes closures, and what a notebook defines."""
    try:
        return bytes(cloudpickle.dumps((job, place)))
    except Exception as error:
        raise UsageError(
            f"compare cannot copy the environment to its workers ({error}). Open connections and "
            "clients in on_reset, or define the tools in a module that can be imported"
        ) from error


def _work(pickled: bytes, report: Connection) -> None:
    job, place = cloudpickle.loads(pickled)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and ends us
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.update(place.environ)
    sys.stdout = sys.stderr  # the parent's stdout is for its result
    _log_under_its_name(job, place.log_level)
    torch.set_num_threads(place.threads)
    if place.gpu is not None:
        torch.cuda.set_device(place.gpu)
    try:
        registry.add(place.bundles, "compare")
        FROM_PYTHON.update(place.trainers)
        with open_run(job.env, job.keys, job.out, RunFolder(job.out).is_run, Progress()) as loop:
            if job.base_score:
                loop.adopt_score("base", *job.base_score)
            loop.run(job.export)
        report.send(None)
    except _EXPECTED_ERRORS as error:
        kind = next(kind for kind in _EXPECTED_ERRORS if isinstance(error, kind))
        report.send(kind(f"{job.out}: {error}"))
    except Exception:
        report.send(RuntimeError(f"{job.out} failed:\n{traceback.format_exc()}"))


def _log_under_its_name(job: Job, level: int) -> None:
    log, handler = logging.getLogger("mtrl"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(run)s: %(message)s", defaults={"run": job.out.name}))
    log.setLevel(level)
    log.addHandler(handler)
    COLLAPSE_LOG.disabled = job.may_diverge


def _collect(reader: Any, process: Any, job: Job) -> None:
    try:
        error = reader.recv()
    except EOFError:
        process.join()
        raise OSError(
            f"{job.out}: its process died with status {process.exitcode}. If memory ran out, "
            'lower --workers. A script must call compare under `if __name__ == "__main__":`'
        ) from None
    finally:
        reader.close()
    process.join()
    if error and not (job.may_diverge and isinstance(error, FloatingPointError)):
        raise error


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
