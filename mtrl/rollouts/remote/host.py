"""An episode's side of a worker. It records every call, to make them again if the worker dies."""

from concurrent.futures import Future
from dataclasses import replace
from itertools import takewhile
from time import monotonic
from typing import Any, cast

from mtrl.errors import EnvFailure, warn_once
from mtrl.files.journal import Entry, Journal
from mtrl.rollouts.host import EnvStep, Observation, Outcome, WorkerLost
from mtrl.rollouts.remote.placement import Placement, Seat
from mtrl.rollouts.remote.worker import HostCall, HostReply
from mtrl.runtime.background import in_background
from mtrl.sampling.scheduler import Pending, run_by_callbacks
from mtrl.types import Message

MOST_DEATHS = 3
"""At one point of an episode, whose own call may be what kills the worker."""
_SESSIONS_KINDS = {"turn", "reply", "seconds", "ended"}
_MORE_FOLLOWS: Entry = {"turn": None}  # so that a call that differs from its record cannot go on


class RemoteHost:
    """An `EpisodeHost`. It gives way to the scheduler once in a call, whether or not a worker dies.

    So a death changes no batch. Unless it `overlaps`, it never gives way, like a quick `EnvHost`.
    """

    def __init__(self, placement: Placement, in_a_thread: bool, overlaps: bool):
        self._placement, self._in_a_thread, self._overlaps = placement, in_a_thread, overlaps
        self._seat: Seat | None = placement.take_a_seat()
        self._past: list[tuple[HostCall, Any]] = []
        self._latest, self._deaths, self._furthest = HostReply(), 0, 0
        self._journal: Journal | None = None
        self.seconds_lost = 0.0

    async def reset(
        self,
        task: int,
        seed: int,
        training_step: int | None = None,
        seconds: float | None = None,
        journal: Journal | None = None,
        policy_is_served: bool = False,
    ) -> Observation:
        self._journal, self._past = journal, []
        terms = {"training_step": training_step, "seconds": seconds}
        call = self._call("reset", task=task, seed=seed, policy_is_served=policy_is_served, **terms)
        return cast(Observation, await call)

    async def step(
        self, action: str | Message, training_step: int | None = None, seconds: float | None = None
    ) -> EnvStep:
        call = self._call("step", action=action, training_step=training_step, seconds=seconds)
        return cast(EnvStep, await call)

    async def conclude(self) -> Outcome:
        return self._latest.outcome or cast(Outcome, await self._call("conclude"))

    def after_a_failure(self) -> Outcome:
        return self._latest.so_far

    async def demonstrate(self) -> str:
        return cast(str, await self._call("demonstrate"))

    async def snapshot(self) -> Any:
        return await self._call("snapshot")

    async def restore(self, snapshot: Any) -> None:
        await self._call("restore", snapshot=snapshot)

    def clean_up(self) -> None:
        if seat := self._seat:
            self._seat = None
            self._placement.give_up(seat)

    async def _call(self, method: str, **arguments: Any) -> Any:
        journal, started = self._journal, monotonic()
        ahead = journal.ahead if journal else ()
        entries = list(takewhile(_SESSIONS_KINDS.isdisjoint, ahead))
        last = [_MORE_FOLLOWS] if len(ahead) > len(entries) else []
        call = HostCall(method, arguments, entries + last, self._in_a_thread)
        run_by_callbacks(self._reply_to(call), future := Future[HostReply]())
        reply = await Pending(future, outside="environment") if self._overlaps else future.result()
        self._latest = reply
        self.seconds_lost += monotonic() - started - reply.seconds
        for notice in reply.notices:
            warn_once(notice)
        if journal:
            journal.catch_up(reply.recalled, reply.written)
        if reply.error:
            raise reply.error
        if method != "snapshot":
            record = [*entries[: reply.recalled], *reply.written, _MORE_FOLLOWS]
            self._past.append((replace(call, entries=record), reply.value))
        if len(self._past) > self._furthest:
            self._deaths, self._furthest = 0, len(self._past)
        return reply.value

    async def _reply_to(self, call: HostCall) -> HostReply:
        """Only a death takes a thread, since a new seat has to be waited for."""
        if self._seat and (reply := await Pending(self._seat.ask(call))):
            return reply
        return await Pending(in_background(self._ask_another_worker, call))

    def _ask_another_worker(self, call: HostCall) -> HostReply:
        while True:
            seat = self._move_to_a_live_worker()
            if self._replay(seat) and (reply := seat.ask(call).result()):
                return reply

    def _move_to_a_live_worker(self) -> Seat:
        if self._seat:
            self._placement.note_a_death(self._seat)
        self.clean_up()
        self._deaths += 1
        if self._deaths >= MOST_DEATHS:
            raise EnvFailure(f"its worker died {MOST_DEATHS} times in a row")
        self._seat = self._placement.take_a_seat()
        return self._seat

    def _replay(self, seat: Seat) -> bool:
        """Whether the worker lived until the episode had caught up. No recorded call runs again."""
        for call, value in self._past:
            if not (reply := seat.ask(call).result()):
                return False
            if reply.error or reply.value != value:
                cause = reply.error or "the environment replied differently"
                raise WorkerLost(f"its worker died, and it cannot be replayed, because {cause}")
        return True
