"""What runs in an actor: an `EnvHost` for each of many episodes. It keeps nothing that matters.

The trainer holds every episode's record, so an actor may die at any time.
"""

import asyncio
import gc
import hashlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue
from socket import gethostname
from time import monotonic
from typing import Any, TypeVar

import cloudpickle

from mtrl import errors
from mtrl.errors import EnvFailure, SetupError, UsageError, log_once, named
from mtrl.files.journal import Entry, Excerpt
from mtrl.rollouts.host import EnvHost, Outcome
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.remote.shipping import unpacked
from mtrl.runtime.background import Worker, in_background
from mtrl.sampling.scheduler import run_by_callbacks
from mtrl.types import Task

_T = TypeVar("_T")
SECONDS_TO_GATHER = 0.02
_COLLECTIONS_PER_FULL_ONE = 200


@dataclass(frozen=True)
class HostCall:
    method: str
    arguments: dict[str, Any]
    entries: Sequence[Entry] = ()
    """What the journal holds for this call, if the call was made before."""
    in_a_thread: bool = False


@dataclass
class HostReply:
    value: Any = None
    error: Exception | None = None
    recalled: int = 0
    written: list[Entry] = field(default_factory=list)
    outcome: Outcome | None = None
    """Once the episode has ended, which saves a call."""
    so_far: Outcome = field(default_factory=lambda: Outcome(False))
    seconds: float = 0.0
    notices: list[str] = field(default_factory=list)


Batch = dict[str, HostCall | None]
"""By episodes. None asks again for the reply to a call that was still running."""
Replies = dict[str, HostReply | None]
"""None if this process does not know the episode, because it has taken a dead one's place."""


def digest_of(tasks: Sequence[Task]) -> str:
    listing = [(task.id, task.question, task.answers) for task in tasks]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """A full garbage collection stalls every episode at once, and they then stay bunched up."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], _COLLECTIONS_PER_FULL_ONE)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class EnvWorker:
    """Environments are made in one thread, and quick ones run there, as they do in the trainer."""

    def __init__(self) -> None:
        self._thread, self._for_life = Worker(), ExitStack()
        self._for_life.enter_context(rare_full_collections())
        self._pools: dict[str, EnvPool] = {}
        self._episodes: dict[str, tuple[EnvHost, Excerpt, ExitStack]] = {}
        self._running: dict[str, Future[HostReply | None]] = {}
        self._notices = SimpleQueue[logging.LogRecord]()
        logging.getLogger("mtrl").addHandler(QueueHandler(self._notices))

    async def load(self, env: str, package: bytes, digest: str) -> str | None:
        """It returns what is wrong, if anything is."""
        try:
            await self._in_the_thread(self._load, env, package, digest)
        except Exception as error:
            cause = error if isinstance(error, UsageError) else named(error)
            return f"the worker on {gethostname()} cannot make the environment: {cause}"
        return None

    async def exchange(self, env: str, batch: Batch) -> Replies:
        """Start the calls, and return soon after the first has ended, with all that have."""
        running = self._running
        for episode, call in batch.items():
            if call:
                running[episode] = self._start(env, episode, call)
        if unknown := batch.keys() - running.keys():
            return dict.fromkeys(unknown)
        calls = {episode: running[episode] for episode in batch}
        await asyncio.wrap_future(in_background(_wait_for_some, calls.values()))
        return {e: running.pop(e).result() for e, call in calls.items() if call.done()}

    async def release(self, episode: str) -> None:
        if episode in self._episodes:
            await self._in_the_thread(self._episodes.pop(episode)[2].close)

    async def unload(self, env: str) -> None:
        if env in self._pools:
            await self._in_the_thread(self._pools.pop(env).close)

    def _start(self, env: str, episode: str, call: HostCall) -> Future[HostReply | None]:
        reply = Future[HostReply | None]()
        start = partial(run_by_callbacks, self._reply_to(env, episode, call), reply)
        if episode in self._episodes and self._episodes[episode][0].worker:
            start()  # it passes at once to the episode's own thread
        else:
            self._thread.submit(start)
        return reply

    async def _reply_to(self, env: str, episode: str, call: HostCall) -> HostReply | None:
        if call.method == "reset" and env in self._pools and episode not in self._episodes:
            try:
                self._lend(env, episode, call.in_a_thread)
            except Exception as error:
                return HostReply(error=SetupError(f"on {gethostname()}: {named(error)}"))
        if episode not in self._episodes:
            return None
        host, journal, _ = self._episodes[episode]
        reply, started = HostReply(), monotonic()
        journal.begin(call.entries)
        try:
            reply.value = await _answer(host, journal, call)
            if call.method == "step" and host.knows_its_outcome:
                reply.outcome = await host.conclude()
        except (EnvFailure, UsageError) as error:  # a user's own class may not survive a pickle
            kind = next(k for k in type(error).__mro__ if k.__module__ == errors.__name__)
            reply.error = kind(str(error))
        reply.recalled, reply.written = len(call.entries) - len(journal.ahead), journal.written
        reply.so_far, reply.seconds = host.after_a_failure(), monotonic() - started
        with suppress(Empty):  # another episode's thread may take the last one
            while not self._notices.empty():
                reply.notices.append(self._notices.get_nowait().getMessage())
        return reply

    def _load(self, env: str, package: bytes, digest: str) -> None:
        if env not in self._pools:
            log_once.cache_clear()  # what an earlier run was warned of bears on this one too
            self._pools[env] = EnvPool(unpacked(package), 1)
        if digest_of(self._pools[env].tasks) != digest:
            raise UsageError("its tasks there are not those that the trainer has")

    def _lend(self, env: str, episode: str, in_a_thread: bool) -> None:
        lease = ExitStack()
        host = lease.enter_context(self._pools[env].members[0].lend_here(in_a_thread))
        self._episodes[episode] = host, Excerpt(), lease

    async def _in_the_thread(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.wrap_future(self._thread.submit(partial(function, *arguments)))


def _wait_for_some(calls: Collection[Future[Any]]) -> None:
    wait(calls, return_when=FIRST_COMPLETED)
    wait(calls, SECONDS_TO_GATHER)


async def _answer(host: EnvHost, journal: Excerpt, call: HostCall) -> Any:
    """A snapshot travels as bytes, so that the trainer need not know what it holds."""
    if call.method == "reset":
        return await host.reset(**call.arguments, journal=journal)
    if call.method == "restore":
        return await host.restore(cloudpickle.loads(call.arguments["snapshot"]))
    value = await getattr(host, call.method)(**call.arguments)
    try:
        return cloudpickle.dumps(value) if call.method == "snapshot" else value
    except Exception as error:
        raise UsageError(f"a snapshot cannot leave its worker: {named(error)}") from error
