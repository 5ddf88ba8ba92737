"""Calls that wait on the outside world, made beside other work.

The threads are daemons: an executor's would hold up Ctrl-C until their calls had returned.
"""

import asyncio
import inspect
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue
from threading import Lock, Thread, current_thread, local
from typing import Any, TypeVar

from mtrl.errors import warn_once

_T = TypeVar("_T")
_Calls = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
SLOW_SECONDS = 120.0
_of_this_thread = local()


class Abandoned(Exception):
    """A call outlasted its limit. Python cannot stop a thread, so it may still be running."""


def in_background(function: Callable[..., _T], *args: Any, **keywords: Any) -> Future[_T]:
    future: Future[_T] = Future()
    Thread(target=_fulfil, args=(future, partial(function, *args, **keywords)), daemon=True).start()
    return future


class Worker:
    """One thread for a series of calls, for objects that must stay in the thread that made them."""

    def __init__(self) -> None:
        self._start()

    def submit(self, call: Callable[[], _T]) -> Future[_T]:
        self._calls.put((future := Future[_T](), call))
        return future

    def call(self, call: Callable[[], _T], seconds: float | None = None) -> _T:
        """If it takes longer than `seconds`, the thread is left to it, and a new one takes over."""
        if current_thread() is self._thread:
            return call()
        if wait([future := self.submit(call)], seconds).not_done:
            self.replace_thread()
            raise Abandoned(f"it did not return within {seconds:g} seconds")
        return future.result()

    def replace_thread(self) -> None:
        self.stop()
        self._start()

    def _start(self) -> None:
        self._calls = _Calls()
        self.stop = weakref.finalize(self, self._calls.put, None)
        self._thread = Thread(target=_work, args=(self._calls,), daemon=True)
        self._thread.start()


def awaited(value: Any) -> Any:
    """What a user's function returned; or if that was `async`, what it comes to.

    A thread keeps its event loop, since clients and locks are tied to the one that first used them.
    """
    if not inspect.isawaitable(value):
        return value
    if _has_a_running_loop():  # as in a notebook, and loops do not nest
        return _spare_worker().call(partial(awaited, value))
    if not hasattr(_of_this_thread, "loop"):
        _of_this_thread.loop = asyncio.new_event_loop()
        weakref.finalize(current_thread(), _close_if_idle, _of_this_thread.loop)
    result, error = _of_this_thread.loop.run_until_complete(_outcome_of(value))
    if error:
        raise error
    return result


class SlowCalls:
    """Names each call that has been running for minutes, so that a hung run says why."""

    def __init__(self) -> None:
        self._running: dict[object, tuple[float, str]] = {}
        self._lock, self._watcher = Lock(), Thread()

    @contextmanager
    def watching(self, name: str, limit: str) -> Iterator[None]:
        """`limit` is the option that would end the call."""
        with self._lock:
            if not self._watcher.is_alive():
                self._watcher = Thread(target=self._watch, daemon=True)
                self._watcher.start()
        notice = f"Note: {name} has been running for minutes. To limit it, set the option {limit}."
        self._running[key := object()] = time.monotonic(), notice
        try:
            yield
        finally:
            del self._running[key]

    def _watch(self) -> None:
        while True:
            time.sleep(SLOW_SECONDS / 10)
            for started, notice in self._running.copy().values():
                if time.monotonic() - started > SLOW_SECONDS:
                    warn_once(notice)


SLOW_CALLS = SlowCalls()
_spare_worker = cache(Worker)


def _has_a_running_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


async def _outcome_of(value: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """asyncio would take `sys.exit` as meant for its loop, and a cancellation is no `Exception`."""
    try:
        return await value, None
    except SystemExit as error:
        return None, error
    except asyncio.CancelledError:
        return None, RuntimeError("it was cancelled")


def _close_if_idle(loop: asyncio.AbstractEventLoop) -> None:
    if not loop.is_running():
        loop.close()


def _work(calls: _Calls) -> None:
    while entry := calls.get():
        _fulfil(*entry)
        del entry  # or an idle thread would keep the caller's objects alive


def _fulfil(future: Future[_T], call: Callable[[], _T]) -> None:
    with suppress(InvalidStateError):  # the caller has cancelled it, or given it up
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
