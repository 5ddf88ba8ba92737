"""Calls that wait on the outside world, made beside other work."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

_T = TypeVar("_T")


def in_background(function: Callable[..., _T], *args: Any, **keywords: Any) -> Future[_T]:
    """In a daemon thread: an executor's would hold up Ctrl-C until the call has returned."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args, **keywords))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
