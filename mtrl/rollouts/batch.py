"""Playing many episodes at once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any, cast

import gymnasium as gym
import numpy as np

from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import EnvFailure
from mtrl.rollouts.branching import play_branching
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.player import Limits, Player, Start
from mtrl.rollouts.sampler import Sampler
from mtrl.types import Episode


class Rollouts:
    """Plays the tasks of one environment, on copies of it that are made once and reused."""

    def __init__(self, make_env: Callable[[], gym.Env[Any, Any]], parallel_episodes: int):
        self._make_env, self._parallel = make_env, parallel_episodes
        self._envs = [make_env()]
        self.env = cast(ChatEnv, self._envs[0].unwrapped)

    def play(
        self,
        open_sampler: Callable[[], AbstractContextManager[Sampler]],
        chat: ChatEncoder,
        limits: Limits,
        tasks: Sequence[int],
        group_size: int,
        seed: Sequence[int],
        on_finished: Callable[[], None] = lambda: None,
        branching: bool = False,
    ) -> list[Episode]:
        """`group_size` episodes of each task. They share its seed, but no sampling stream.

        With `branching`, most of them start at a turn boundary of another.
        """
        groups = [_starts(task, group, group_size, seed) for group, task in enumerate(tasks)]
        at_once = max(1, self._parallel // group_size)
        episodes: list[Episode] = []
        for first in range(0, len(groups), at_once):
            with open_sampler() as sampler:  # one cache, so that a branch finds its past in it
                play = partial(self._play_starts, sampler, chat, limits, on_finished)
                some = groups[first : first + at_once]
                players = play_branching(some, play) if branching else play(list(chain(*some)))
            episodes += [player.episode for player in players]
        if all(episode.failure for episode in episodes):
            raise EnvFailure(f"all {len(episodes)} episodes failed: {episodes[0].failure}")
        return episodes

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _play_starts(
        self,
        sampler: Sampler,
        chat: ChatEncoder,
        limits: Limits,
        on_finished: Callable[[], None],
        starts: Sequence[Start],
    ) -> list[Player]:
        while len(self._envs) < min(len(starts), self._parallel):
            self._envs.append(self._make_env())
        finished = []
        for first in range(0, len(starts), self._parallel):
            pairs = zip(self._envs, starts[first:], strict=False)
            players = [Player(env, chat, limits, start) for env, start in pairs]
            _play_out(players, sampler, on_finished)
            finished += players
        return finished


def _starts(task: int, group: int, count: int, seed: Sequence[int]) -> list[Start]:
    env_seed = int(np.random.SeedSequence([*seed, group]).generate_state(1)[0])
    streams = (np.random.default_rng([*seed, group, 1 + member]) for member in range(count))
    return [Start(task, group, env_seed, rng) for rng in streams]


def _play_out(players: list[Player], sampler: Sampler, on_finished: Callable[[], None]) -> None:
    """Draw for every episode at once. None waits for another's turn to end."""
    while players:
        for _ in (player for player in players if player.done):
            on_finished()
        if players := [player for player in players if not player.done]:
            drawn = sampler.draw([player.context for player in players])
            for player, draws in zip(players, drawn, strict=True):
                player.accept(draws)
