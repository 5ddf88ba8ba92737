"""Runs in processes of their own: side by side, and each with its own peak of memory."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.connection import wait as wait_for_pipes
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch

from mtrl import registry
from mtrl.errors import EnvFailure, UsageError, named
from mtrl.evaluation.scores import Scores
from mtrl.runs.folder import RESULT, RunFolder
from mtrl.runs.trends import COLLAPSE_LOG
from mtrl.runtime.progress import Progress
from mtrl.trainers.catalog import FROM_PYTHON
from mtrl.training.api import open_run

_EXPECTED_ERRORS = (UsageError, EnvFailure, OSError, FloatingPointError)
_MEMORY_OVER_WARM_START = 2
# What every run imports, if it is installed. Forked workers then share one import of each.
PRELOADED = [__name__, "scipy.stats", "bitsandbytes"]


@dataclass(frozen=True)
class RunJob:
    env: str
    keys: dict[str, Any]
    out: Path
    base_score: tuple[Scores, list[bool | None]] | None = None
    export: bool = False
    may_diverge: bool = False
    """If true, weights that stop being finite leave the run without a result, and raise nothing."""

    @property
    def finished(self) -> bool:
        return (self.out / RESULT).is_file()


def default_workers(device: torch.device, warm_start_mb: float) -> int:
    if device.type != "cpu":
        return max(1, torch.cuda.device_count())
    fit = psutil.virtual_memory().available / 1e6 // (_MEMORY_OVER_WARM_START * warm_start_mb)
    return max(1, min(_cores(), int(fit)))


def run_jobs(
    jobs: Sequence[RunJob], device: torch.device, workers: int, on_finished: Callable[[], None]
) -> None:
    """Take or resume each run that has no result yet. The first error stops them all."""
    waiting = [job for job in jobs if not job.finished]
    workers = max(1, min(workers, len(waiting)))
    slots: dict[Future[None], int] = {}  # a running job's slot decides its GPU
    with _pool(device, workers) as pool:
        while waiting or slots:
            for slot in sorted({*range(workers)} - {*slots.values()})[: len(waiting)]:
                job = waiting.pop(0)
                place = _Place.of(device, slot, workers, job.env)
                slots[pool.submit(_work, _pickled(job, place))] = slot
            for future in wait(slots, return_when=FIRST_COMPLETED).done:
                future.result()
                del slots[future]
                on_finished()


@contextmanager
def _pool(device: torch.device, workers: int) -> Iterator[ProcessPoolExecutor]:
    """Its workers end when the block does, or when this process dies."""
    can_fork = device.type == "cpu" and sys.platform == "linux"
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(PRELOADED)
    lifeline, our_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _end_with, (lifeline,), max_tasks_per_child=1)
    try:
        with lifeline, pool, our_end:  # our end closes first, or the pool would wait for its jobs
            yield pool
    except BrokenProcessPool:
        raise OSError(
            "a run's process died. If memory ran out, lower --workers. "
            'A script must call compare under `if __name__ == "__main__":`'
        ) from None


def _end_with(lifeline: Connection) -> None:
    """A run that is ended loses no more than the steps since its checkpoint."""

    def watch() -> None:
        wait_for_pipes([lifeline])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C then ends even a call that is stuck in C
    threading.Thread(target=watch, daemon=True).start()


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


def _pickled(job: RunJob, place: _Place) -> bytes:
    """cloudpickle also takes closures, and what a notebook defines."""
    try:
        return bytes(cloudpickle.dumps((job, place)))
    except Exception as error:
        raise UsageError(
            f"compare cannot copy the environment to its workers ({error}). Open connections and "
            "clients in on_reset, or define the tools in a module that can be imported"
        ) from error


def _work(pickled: bytes) -> None:
    job, place = cloudpickle.loads(pickled)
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
    except _EXPECTED_ERRORS as error:
        if not (job.may_diverge and isinstance(error, FloatingPointError)):
            kind = next(kind for kind in _EXPECTED_ERRORS if isinstance(error, kind))
            raise kind(f"{job.out}: {error}") from None
    except (Exception, SystemExit) as error:  # the user's own kinds may not survive pickling
        raise RuntimeError(f"{job.out} failed: {named(error)}") from error


def _log_under_its_name(job: RunJob, level: int) -> None:
    log, handler = logging.getLogger("mtrl"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(run)s: %(message)s", defaults={"run": job.out.name}))
    log.setLevel(level)
    log.addHandler(handler)
    COLLAPSE_LOG.disabled = job.may_diverge


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
