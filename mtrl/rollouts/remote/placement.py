"""Which worker an episode gets. Ray places the workers, and restarts those that die."""

from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from threading import Lock, RLock
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayActorError

from mtrl.errors import EnvFailure, SetupError, warn_once
from mtrl.rollouts.host import SECONDS_TO_CLEAN_UP
from mtrl.rollouts.remote.worker import HostCall, HostReply

_SECONDS_TO_START = 60
_SECONDS_TO_ANSWER = 1
_RETRIES_OF_A_LOAD = 5


class Placement:
    """One environment on the workers. An episode goes to the live one that has the fewest."""

    def __init__(self, actors: list[Any], package: bytes, digest: str):
        self.actors, self.env = actors, uuid4().hex
        self._package, self._digest = ray.put(package), digest
        self._episodes, self._choosing, self._sending = Counter[int](), RLock(), Lock()
        self._is_closed = False
        self._call_the_roll(_SECONDS_TO_START)

    def take_a_seat(self, in_a_thread: bool) -> "Seat":
        if not wait(self._roll, _SECONDS_TO_START, FIRST_COMPLETED).done:
            warn_once("Note: no worker is ready yet. On a cluster, each needs a free CPU.")
            wait(self._roll, return_when=FIRST_COMPLETED)
        with self._choosing:
            ready = [n for n, answer in enumerate(self._roll) if _is_ready(answer)]
            if ready:
                self._episodes[number := min(ready, key=self._episodes.__getitem__)] += 1
                return Seat(self, number, self._roll, in_a_thread)
        return self.take_a_seat(in_a_thread)  # the roll was called again meanwhile

    def give_up(self, seat: "Seat") -> None:
        self._episodes[seat.number] -= 1
        if not self._is_closed:
            self.send(self.actors[seat.number].release, seat.episode)

    def note_a_death(self, seat: "Seat") -> None:
        """Others may have died with it. The first episode that notices asks them all."""
        with self._choosing:
            if seat.roll is self._roll and not self._is_closed:
                warn_once("Note: a worker died. Ray restarts it, and its episodes go on.")
                self._call_the_roll(_SECONDS_TO_ANSWER)

    def send(self, method: Any, *arguments: Any) -> Future[Any]:
        with self._sending:  # Ray would start again for a call that came after its shutdown
            if self._is_closed:
                raise EnvFailure("the run has ended")
            future: Future[Any] = method.remote(*arguments).future()
            return future

    def close(self) -> None:
        closing = [self.send(actor.unload, self.env) for actor in self.actors]
        with self._sending:
            self._is_closed = True
        wait(closing, 2 * SECONDS_TO_CLEAN_UP)

    def _call_the_roll(self, seconds: float) -> None:
        """A worker answers once it is alive and has the environment."""
        loads = (actor.load.options(max_task_retries=_RETRIES_OF_A_LOAD) for actor in self.actors)
        self._roll = [self.send(load, self.env, self._package, self._digest) for load in loads]
        wait(self._roll, seconds)


@dataclass(frozen=True)
class Seat:
    """An episode's place on one worker."""

    placement: Placement
    number: int
    roll: list[Future[str | None]]
    in_a_thread: bool
    episode: str = field(default_factory=lambda: uuid4().hex)

    def ask(self, call: HostCall) -> HostReply | None:
        """None if the worker has died."""
        placement, actor = self.placement, self.placement.actors[self.number]
        future = placement.send(actor.call, placement.env, self.episode, self.in_a_thread, call)
        reply = None if isinstance(future.exception(), RayActorError) else future.result()
        if reply is None:
            placement.note_a_death(self)
        return reply

    def leave(self) -> None:
        self.placement.give_up(self)


def _is_ready(answer: Future[str | None]) -> bool:
    if not answer.done():
        return False
    if error := answer.exception():
        raise SetupError(f"a worker cannot start: {error}")
    if problem := answer.result():
        raise SetupError(problem)
    return True
