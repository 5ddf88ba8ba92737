"""Calls that wait on the outside world, made beside other work.

The threads are daemons: an executor's would hold up Ctrl-C until their calls had returned.
"""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

_T = TypeVar("_T")


def in_background(function: Callable[..., _T], *args: Any, **keywords: Any) -> Future[_T]:
    future: Future[_T] = Future()
    Thread(target=_fulfil, args=(future, partial(function, *args, **keywords)), daemon=True).start()
    return future


class Worker:
    """One thread for a series of calls, for objects that must stay in the thread that made them."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        in_background(self._work)

    def submit(self, call: Callable[[], _T]) -> Future[_T]:
        self._calls.put((future := Future[_T](), call))
        return future

    def stop(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            _fulfil(future, call)


def _fulfil(future: Future[_T], call: Callable[[], _T]) -> None:
    with suppress(InvalidStateError):  # the caller has cancelled it
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
