"""Keeping the sampler busy: an ended episode's place is refilled, and slow tools run beside it."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from mtrl.rollouts.player import Player, Reply, Start
from mtrl.rollouts.sampler import Sampler

_DRAWS_AWAY = 4


@dataclass(eq=False)
class _Seat:
    """An environment, and the episode that is being played in it."""

    env: gym.Env[Any, Any]
    player: Player | None = None
    reply: Future[Reply] | None = None
    due: int = 0
    """The draw for which the reply is waited for, where timing must not matter."""


class Schedule:
    """With `threads`, environments step in them. None waits for another's turn to end."""

    def __init__(
        self,
        envs: Sequence[gym.Env[Any, Any]],
        sampler: Sampler,
        threads: ThreadPoolExecutor | None,
        on_finished: Callable[[], None],
    ):
        self._seats = [_Seat(env) for env in envs]
        self._sampler, self._threads, self._on_finished = sampler, threads, on_finished
        self._draws = 0

    def play(
        self, starts: Sequence[Start], begin: Callable[[gym.Env[Any, Any], Start], Player]
    ) -> list[Player]:
        waiting, players = deque(starts), []
        while True:
            self._take_replies()
            for seat in self._seats:
                while self._is_free(seat) and waiting:
                    seat.player = begin(seat.env, waiting.popleft())
                    players.append(seat.player)
            if not any(seat.player for seat in self._seats):
                return players
            self._draw()

    def _is_free(self, seat: _Seat) -> bool:
        if seat.player and seat.player.done:
            seat.player = None
            self._on_finished()
        return seat.player is None

    def _draw(self) -> None:
        ready = [(seat, seat.player) for seat in self._seats if seat.player and not seat.reply]
        if not ready:
            return
        self._draws += 1
        drawn = self._sampler.draw([player.context for _, player in ready])
        for (seat, player), draws in zip(ready, drawn, strict=True):
            if not player.accept(draws):
                continue
            if self._threads:
                seat.reply, seat.due = self._threads.submit(player.act), self._draws + _DRAWS_AWAY
            else:
                player.hear(player.act())

    def _take_replies(self) -> None:
        """A batch's rounding depends on who is in it, so a repeatable run goes by the draw."""
        away = [(seat, seat.player, seat.reply) for seat in self._seats if seat.reply]
        idle = all(seat.reply for seat in self._seats if seat.player)
        if away and idle and not self._sampler.repeatable:
            wait([reply for *_, reply in away], return_when=FIRST_COMPLETED)
        for seat, player, reply in away:
            assert player is not None
            if (idle or seat.due <= self._draws) if self._sampler.repeatable else reply.done():
                seat.reply = None
                player.hear(reply.result())
