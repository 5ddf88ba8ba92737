"""Playing many episodes at once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import gymnasium as gym
import numpy as np

from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import EnvFailure
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.player import Limits, Player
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
    ) -> list[Episode]:
        """`group_size` episodes of each task. They share its seed, but no sampling stream."""
        jobs = [(task, group, n) for group, task in enumerate(tasks) for n in range(group_size)]
        while len(self._envs) < min(len(jobs), self._parallel):
            self._envs.append(self._make_env())
        episodes = []
        for start in range(0, len(jobs), self._parallel):
            players = []
            for env, (task, group, member) in zip(self._envs, jobs[start:], strict=False):
                env_seed = int(np.random.SeedSequence([*seed, group]).generate_state(1)[0])
                rng = np.random.default_rng([*seed, group, 1 + member])
                players.append(Player(env, chat, limits, task, group, env_seed, rng))
            with open_sampler() as sampler:
                _play_out(players, sampler, on_finished)
            episodes += [player.episode for player in players]
        if all(episode.failure for episode in episodes):
            raise EnvFailure(f"all {len(episodes)} episodes failed: {episodes[0].failure}")
        return episodes

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _play_out(players: list[Player], sampler: Sampler, on_finished: Callable[[], None]) -> None:
    """Draw for every episode at once. None waits for another's turn to end."""
    while players:
        for _ in (player for player in players if player.done):
            on_finished()
        if players := [player for player in players if not player.done]:
            drawn = sampler.draw([player.context for player in players])
            for player, draws in zip(players, drawn, strict=True):
                player.accept(draws)
