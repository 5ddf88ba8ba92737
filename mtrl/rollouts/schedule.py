"""Keeping the sampler busy: an ended episode's place is refilled, and slow tools run beside it."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from time import monotonic
from typing import Any

import gymnasium as gym

from mtrl.rollouts.player import Player, Reply, Start
from mtrl.rollouts.sampler import TokenSampler

_DRAWS_AWAY = 4


@dataclass(eq=False)
class Seat:
    """An environment, and the episode that is being played in it."""

    env: gym.Env[Any, Any]
    player: Player | None = None
    reply: Future[Reply] | None = None
    due: int = 0
    """The draw for which the reply is waited for, where timing must not matter."""


class Schedule:
    """With `submit`, environments step in threads. None waits for another's turn to end."""

    def __init__(
        self,
        seats: Sequence[Seat],
        sampler: TokenSampler,
        submit: Callable[[Callable[[], Reply]], Future[Reply]] | None,
        patience: float | None = None,
    ):
        self._seats, self._sampler, self._submit = seats, sampler, submit
        self._patience, self._draws = patience, 0
        self._by_the_draw = bool(submit) and sampler.repeatable and patience is None

    def play(
        self,
        starts: Sequence[Start],
        begin: Callable[[gym.Env[Any, Any], Start], Player],
        on_finished: Callable[[], None],
    ) -> list[Player]:
        waiting, players = deque(starts), list[Player]()
        while True:
            for seat in self._seats:
                while (seat.player is None and waiting) or (seat.player and seat.player.done):
                    if seat.player:
                        on_finished()
                    seat.player = begin(seat.env, waiting.popleft()) if waiting else None
                    players += filter(None, [seat.player])
            if not any(seat.player for seat in self._seats):
                return players
            self._draw()
            # A seat that has just come free is refilled before any tool is waited for.
            if self._submit:
                self._take_replies(
                    None, may_wait=len(self._playing()) == sum(bool(s.player) for s in self._seats)
                )

    def finish(self, enough: Callable[[], bool]) -> None:
        """Until the seated players are done. Once `enough`, it waits only `patience` in all."""
        patience = self._patience
        while self._playing():
            if not self._draw() and patience is not None and enough():
                started = monotonic()
                self._take_replies(max(0, patience))
                if (patience := patience - (monotonic() - started)) <= 0 and not self._ready():
                    return
            else:
                self._take_replies(0 if patience is not None and enough() else None)

    def _playing(self) -> list[Seat]:
        return [seat for seat in self._seats if seat.player and not seat.player.done]

    def _ready(self) -> list[tuple[Seat, Player]]:
        return [(s, s.player) for s in self._seats if s.player and not (s.player.done or s.reply)]

    def _draw(self) -> bool:
        if not (ready := self._ready()):
            return False
        self._draws += 1
        drawn = self._sampler.draw([player.context for _, player in ready])
        for (seat, player), draws in zip(ready, drawn, strict=True):
            if not player.accept(draws):
                continue
            if self._submit:
                seat.reply, seat.due = self._submit(player.act), self._draws + _DRAWS_AWAY
            else:
                player.hear(player.act())
        return True

    def _take_replies(self, seconds: float | None, may_wait: bool = True) -> None:
        """A batch's rounding depends on who is in it, so a repeatable run goes by the draw."""
        away = [(seat, seat.player, seat.reply) for seat in self._seats if seat.reply]
        idle = may_wait and not self._ready()
        if away and idle and not self._by_the_draw:
            wait([reply for *_, reply in away], seconds, FIRST_COMPLETED)
        for seat, player, reply in away:
            assert player is not None
            if (idle or seat.due <= self._draws) if self._by_the_draw else reply.done():
                seat.reply = None
                player.hear(reply.result())
