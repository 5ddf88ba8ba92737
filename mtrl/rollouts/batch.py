"""Playing many episodes at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, cast

import gymnasium as gym
import numpy as np

from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import EnvFailure
from mtrl.rollouts.branching import play_branching
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.judging import ask_the_judges
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.player import Player, Start
from mtrl.rollouts.sampler import Sampler
from mtrl.rollouts.schedule import Schedule
from mtrl.types import Episode


class Rollouts:
    """Plays the tasks of one environment, on copies of it that are made once and reused."""

    def __init__(self, make_env: Callable[[], gym.Env[Any, Any]], parallel_episodes: int):
        self._make_env, self._parallel = make_env, parallel_episodes
        self._envs = [self._new_env()]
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
        share: slice | None = None,
        step: int | None = None,
    ) -> list[Episode]:
        """`group_size` episodes of each task. They share its seed, but no sampling stream.

        With `branching`, most of them start at a turn boundary of another. A `share` of the
        tasks is played just as it would be among the rest. `step` is that of training.
        """
        groups = [_starts(task, group, group_size, seed) for group, task in enumerate(tasks)]
        groups = groups[share] if share else groups
        seats = max(1, min(len(groups) * group_size, self._parallel))
        self._envs += [self._new_env() for _ in range(seats - len(self._envs))]
        for env in self._envs:
            cast(ChatEnv, env.unwrapped).rubric.step = step
        threads = ThreadPoolExecutor(seats) if self.env.slow_tools else None
        with open_sampler() as sampler, threads or nullcontext():
            schedule = Schedule(self._envs[:seats], sampler, threads, on_finished)
            play = partial(schedule.play, begin=lambda env, at: Player(env, chat, limits, at))
            if branching:
                players = play_branching(groups, play, at_once=max(1, seats // group_size))
            else:
                players = play(list(chain(*groups)))
        ask_the_judges(self.env.rubric, players)
        episodes = [player.episode for player in players]
        return episodes if share else unless_all_failed(episodes)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _new_env(self) -> gym.Env[Any, Any]:
        env = self._make_env()
        cast(ChatEnv, env.unwrapped).rubric.defers_judges = True
        return env


def unless_all_failed(episodes: list[Episode]) -> list[Episode]:
    if all(episode.failure for episode in episodes):
        raise EnvFailure(f"all {len(episodes)} episodes failed: {episodes[0].failure}")
    return episodes


def _starts(task: int, group: int, count: int, seed: Sequence[int]) -> list[Start]:
    env_seed = int(np.random.SeedSequence([*seed, group]).generate_state(1)[0])
    streams = (np.random.default_rng([*seed, group, 1 + member]) for member in range(count))
    return [Start(task, group, env_seed, rng) for rng in streams]
