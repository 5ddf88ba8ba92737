"""Episodes that outlast a training step. Each step takes a few more turns of every one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym

from mtrl.background import in_background
from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import UsageError
from mtrl.rollouts.batch import Rollouts
from mtrl.rollouts.judging import ask_the_judges
from mtrl.rollouts.player import Player, Start
from mtrl.rollouts.sampler import TokenSampler
from mtrl.rollouts.schedule import Schedule, Seat
from mtrl.types import Episode


@dataclass
class _Group:
    number: int
    seats: list[Seat]
    """An episode that has ended leaves its seat empty, until its whole group has."""
    segments: int = 0
    """That were handed over."""
    waiting: bool = False
    """Its last segments were handed over, and it has yet to begin the next."""

    @property
    def players(self) -> list[Player]:
        return [seat.player for seat in self.seats if seat.player]


class Segments:
    """A group's segments are handed over together, since they are compared with each other.

    With `patience`, a group that still waits on a tool that long after the others is left for a
    later step.
    """

    def __init__(
        self,
        rollouts: Rollouts,
        shape: tuple[int, int],
        starts_of: Callable[[int], Sequence[Start]],
        begin: Callable[[gym.Env[Any, Any], Start], Player],
        patience: float | None,
    ):
        """`shape` is groups by episodes, and `starts_of` takes a group's number."""
        self._rollouts, self._starts_of, self._begin = rollouts, starts_of, begin
        self._patience, self._begun = patience, 0
        seats = ([Seat(rollouts.new_env()) for _ in range(shape[1])] for _ in range(shape[0]))
        self._groups = [_Group(-1, own) for own in seats]

    def advance(self, sampler: TokenSampler, step: int) -> list[Episode]:
        seats = [seat for group in self._groups for seat in group.seats]
        for seat in seats:
            cast(ChatEnv, seat.env.unwrapped).rubric.step = step
        for group in self._groups:
            self._move_on(group, step)

        def ready() -> list[_Group]:
            return [group for group in self._groups if all(p.done for p in group.players)]

        submit = in_background if self._rollouts.env.slow_tools else None
        Schedule(seats, sampler, submit, patience=self._patience).finish(lambda: bool(ready()))
        groups = ready()
        players = [player for group in groups for player in group.players]
        ask_the_judges(cast(ChatEnv, seats[0].env.unwrapped).rubric, players)
        for group in groups:
            group.segments, group.waiting = group.segments + 1, True
            for seat in group.seats:
                seat.player = seat.player if seat.player and seat.player.paused else None
        return [player.episode for player in players]

    def state(self) -> list[list[int]]:
        """For each group: its number, its segments so far, and which of its episodes go on."""
        return [[g.number, g.segments, *(bool(s.player) for s in g.seats)] for g in self._groups]

    def restore(self, state: Sequence[Sequence[int]]) -> None:
        """From the episodes' journals."""
        self._begun = 1 + max(number for number, *_ in state)
        for group, (number, segments, *alive) in zip(self._groups, state, strict=True):
            group.number, group.segments, group.waiting = number, segments, segments > 0
            for seat, start, goes_on in zip(
                group.seats, self._starts_of(number), alive, strict=True
            ):
                seat.player = self._replayed(seat, start, segments) if goes_on else None

    def _replayed(self, seat: Seat, start: Start, segments: int) -> Player:
        player = self._begin(seat.env, start)
        for number in range(segments):
            if number:
                player.go_on()
            if not player.paused:
                cause = player.episode.failure or "it ends too soon"
                raise UsageError(f"cannot resume from {start.journal}: {cause}")
        return player

    def _move_on(self, group: _Group, step: int) -> None:
        if not group.players:
            group.number, group.segments, self._begun = self._begun, 0, self._begun + 1
            for seat, start in zip(group.seats, self._starts_of(group.number), strict=True):
                seat.player = self._begin(seat.env, start)
        elif group.waiting:
            for player in group.players:
                player.go_on()
        group.waiting = False
        for player in group.players:
            player.version = step
