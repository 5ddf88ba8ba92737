"""Which worker an episode gets. Ray places the workers, and restarts those that die."""

from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from threading import Lock, RLock
from typing import Any
from uuid import uuid4

import ray

from mtrl.errors import EnvFailure, SetupError, warn_once
from mtrl.rollouts.host import SECONDS_TO_CLEAN_UP
from mtrl.rollouts.remote.channel import Channel
from mtrl.rollouts.remote.worker import HostCall, HostReply

_SECONDS_TO_START = 60
_SECONDS_TO_ANSWER = 1


class Placement:
    """One environment on the workers. An episode goes to the live one that has the fewest."""

    def __init__(self, actors: list[Any], package: bytes, digest: str):
        self._actors, self._env = actors, uuid4().hex
        self._package, self._digest = ray.put(package), digest
        self._episodes, self._choosing, self._sending = Counter[int](), RLock(), Lock()
        self._is_closed = False
        self.channels = [Channel(partial(self._send, a.exchange, self._env)) for a in actors]
        self._call_the_roll(_SECONDS_TO_START, retries=3)  # making the environment may kill it

    def take_a_seat(self) -> "Seat":
        if not wait(self._roll, _SECONDS_TO_START, FIRST_COMPLETED).done:
            warn_once("Note: no worker is ready yet. On a cluster, each needs a free CPU.")
            wait(self._roll, return_when=FIRST_COMPLETED)
        with self._choosing:
            ready = [n for n, answer in enumerate(self._roll) if _is_ready(answer)]
            if ready:
                self._episodes[number := min(ready, key=self._episodes.__getitem__)] += 1
                return Seat(self, number, self._roll)
        return self.take_a_seat()  # the roll was called again meanwhile

    def give_up(self, seat: "Seat") -> None:
        self._episodes[seat.number] -= 1
        if not self._is_closed:
            self._send(self._actors[seat.number].release, seat.episode)

    def note_a_death(self, seat: "Seat") -> None:
        """Others may have died with it. The first episode that notices asks them all."""
        with self._choosing:
            if seat.roll is self._roll and not self._is_closed:
                warn_once("Note: a worker died. Ray restarts it, and its episodes go on.")
                self._call_the_roll(_SECONDS_TO_ANSWER, retries=-1)

    def _send(self, method: Any, *arguments: Any) -> Future[Any]:
        with self._sending:  # Ray would start again for a call that came after its shutdown
            if self._is_closed:
                raise EnvFailure("the run has ended")
            future: Future[Any] = method.remote(*arguments).future()
            return future

    def close(self) -> None:
        closing = [self._send(actor.unload, self._env) for actor in self._actors]
        with self._sending:
            self._is_closed = True
        for channel in self.channels:
            channel.close()
        wait(closing, 2 * SECONDS_TO_CLEAN_UP)

    def _call_the_roll(self, seconds: float, retries: int) -> None:
        """A worker answers once it is alive and has the environment."""
        loads = (actor.load.options(max_task_retries=retries) for actor in self._actors)
        self._roll = [self._send(load, self._env, self._package, self._digest) for load in loads]
        wait(self._roll, seconds)


@dataclass(frozen=True)
class Seat:
    """An episode's place on one worker."""

    placement: Placement
    number: int
    roll: list[Future[str | None]]
    episode: str = field(default_factory=lambda: uuid4().hex)

    def ask(self, call: HostCall) -> Future[HostReply | None]:
        """The reply is None if the worker has died."""
        return self.placement.channels[self.number].ask(self.episode, call)


def _is_ready(answer: Future[str | None]) -> bool:
    if not answer.done():
        return False
    if error := answer.exception():
        raise SetupError(f"a worker cannot start: {error}")
    if problem := answer.result():
        raise SetupError(problem)
    return True
