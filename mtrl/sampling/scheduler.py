"""Running many episodes, each a coroutine, in lock step with the built-in sampler.

It takes the place of asyncio's loop, for two reasons. Rounding depends on who is in a batch, so a
repeatable run must decode only when every episode has got as far as it can. And no event loop may
be running in the caller's thread: notebooks have their own, and a tool may call `asyncio.run`.
"""

from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Generic, Literal, TypeVar

_T = TypeVar("_T")
_Task = Coroutine["Pending[Any]", None, Any]
_STEPS_AWAY = 4
_RETURNS_PER_STEP = 32


@dataclass(frozen=True)
class Pending(Generic[_T]):
    """What a coroutine awaits. Unless it is `decoded` or `outside`, another coroutine sets it."""

    future: Future[_T] = field(default_factory=Future)
    decoded: Callable[[], bool] | None = None
    """One step of the sampler that will set it. The step says whether more are needed."""
    outside: Literal["environment", "server"] | None = None
    """What another thread is waiting for."""

    def __await__(self) -> Generator["Pending[_T]", None, _T]:
        yield self
        return self.future.result()


class Scheduler:
    """If `repeatable`, an episode rejoins the batch a fixed number of steps after a slow tool call.

    Otherwise it rejoins as soon as the call returns.
    """

    def __init__(self, repeatable: bool = False):
        self._repeatable, self._steps = repeatable, 0
        self._results: dict[_Task, Future[Any]] = {}
        self._ready: SimpleQueue[_Task] = SimpleQueue()
        self._decoding: dict[Callable[[], bool], None] = {}
        self._outside: dict[_Task, str] = {}
        self._due: deque[tuple[int, _Task]] = deque()

    def start(self, task: Coroutine[Any, None, _T]) -> Pending[_T]:
        result = Pending[_T]()
        self._results[task] = result.future
        self._ready.put(task)
        return result

    def run(self, patience: float | None = None, enough: Callable[[], bool] = bool) -> None:
        """Until every task has ended or waits for the caller. A task's exception is raised here.

        Once it has `enough`, it spends at most `patience` seconds waiting only for environments.
        """
        while True:
            self._resume_the_ready()
            if self._decoding or self._due:
                self._decode()
            elif not self._outside:
                return
            elif patience is None or "server" in self._outside.values() or not enough():
                self._resume(self._ready.get())
            else:
                deadline = monotonic() + max(0, patience)
                try:
                    task = self._ready.get(timeout=max(0, patience))
                except Empty:
                    return
                patience = deadline - monotonic()
                self._resume(task)

    def close(self) -> None:
        while self._results:
            self._results.popitem()[0].close()

    def _resume_the_ready(self) -> None:
        """A stream of calls that return must not hold up sampling, or episodes would bunch up."""
        returns = 0
        while not (self._ready.empty() or (self._decoding and returns >= _RETURNS_PER_STEP)):
            returns += (task := self._ready.get()) in self._outside
            self._resume(task)

    def _decode(self) -> None:
        is_idle, self._steps = not self._decoding, self._steps + 1
        self._decoding = dict.fromkeys(step for step in self._decoding if step())
        while self._due and (is_idle or self._due[0][0] <= self._steps):
            self._ready.put(self._due.popleft()[1])  # it blocks if its call is still running

    def _resume(self, task: _Task) -> None:
        self._outside.pop(task, None)
        try:
            pending = task.send(None)
        except StopIteration as end:
            self._results.pop(task).set_result(end.value)
            return
        if pending.outside and self._repeatable:
            self._due.append((self._steps + _STEPS_AWAY, task))
            return
        if pending.outside:
            self._outside[task] = pending.outside
        if pending.decoded:
            self._decoding[pending.decoded] = None
        pending.future.add_done_callback(lambda _: self._ready.put(task))


def run_together(tasks: Iterable[Coroutine[Any, None, _T]]) -> list[_T]:
    scheduler = Scheduler()
    results = [scheduler.start(task) for task in tasks]
    scheduler.run()
    return [result.future.result() for result in results]


def run_by_callbacks(task: Coroutine[Any, None, _T], result: Future[_T]) -> None:
    """With no scheduler and no thread of its own: it goes on in whichever thread ends its wait."""
    try:
        pending = task.send(None)
    except StopIteration as end:
        result.set_result(end.value)
    except BaseException as error:
        result.set_exception(error)
    else:
        pending.future.add_done_callback(lambda _: run_by_callbacks(task, result))
