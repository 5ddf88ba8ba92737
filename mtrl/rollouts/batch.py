"""Playing many episodes at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np

from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import EnvFailure
from mtrl.rollouts.branching import play_branching
from mtrl.rollouts.judging import ask_the_judges
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.player import Encoders, Player, Start
from mtrl.rollouts.sampler import TokenSampler
from mtrl.rollouts.schedule import Schedule, Seat
from mtrl.types import Episode


class Rollouts:
    """Plays the tasks of one environment, on copies of it that are made once and reused."""

    def __init__(self, make_env: Callable[[], gym.Env[Any, Any]], parallel_episodes: int):
        self._make_env, self._parallel = make_env, parallel_episodes
        self._made: list[gym.Env[Any, Any]] = []
        self._envs = [self.new_env()]
        self.wrapped, self.env = self._envs[0], cast(ChatEnv, self._envs[0].unwrapped)

    def play(
        self,
        open_sampler: Callable[[], AbstractContextManager[TokenSampler]],
        chat: Encoders,
        limits: Limits,
        tasks: Sequence[int],
        group_size: int,
        seed: Sequence[int],
        on_finished: Callable[[], None] = lambda: None,
        branching: bool = False,
        share: slice | None = None,
        step: int | None = None,
        version: int | None = None,
        journals: Path | None = None,
    ) -> list[Episode]:
        """`group_size` episodes of each task. They share its seed, but no sampling stream.

        With `branching`, most of them start at a turn boundary of another. A `share` of the
        tasks is played just as it would be among the rest. `step` is that of training, and the
        names of the episodes' journals begin with `journals`.
        """
        groups = [
            [
                replace(start, version=version)
                for start in starts_of_group(task, n, group_size, seed, journals)
            ]
            for n, task in enumerate(tasks)
        ]
        groups = groups[share] if share else groups
        seats = max(1, min(len(groups) * group_size, self._parallel))
        self._envs += [self.new_env() for _ in range(seats - len(self._envs))]
        for env in self._envs:
            cast(ChatEnv, env.unwrapped).rubric.step = step
        threads = ThreadPoolExecutor(seats) if self.env.slow_tools else None
        with open_sampler() as sampler, threads or nullcontext():
            schedule = Schedule(
                [Seat(env) for env in self._envs[:seats]],
                sampler,
                threads.submit if threads else None,
            )
            play = partial(
                schedule.play,
                begin=lambda env, at: Player(env, chat, limits, at),
                on_finished=on_finished,
            )
            if branching:
                players = play_branching(groups, play, at_once=max(1, seats // group_size))
            else:
                players = play(list(chain(*groups)))
        ask_the_judges(self.env.rubric, players)
        self.env.journal = None  # the demonstrator plays on this copy too
        episodes = [episode for player in players for episode in player.episodes]
        return episodes if share else unless_all_failed(episodes)

    def close(self) -> None:
        for env in self._made:
            env.close()

    def new_env(self, defers_judges: bool = True) -> gym.Env[Any, Any]:
        self._made.append(env := self._make_env())
        cast(ChatEnv, env.unwrapped).rubric.defers_judges = defers_judges
        return env


def unless_all_failed(episodes: list[Episode]) -> list[Episode]:
    if all(episode.failure for episode in episodes):
        raise EnvFailure(f"all {len(episodes)} episodes failed: {episodes[0].failure}")
    return episodes


def starts_of_group(
    task: int, group: int, count: int, seed: Sequence[int], journals: Path | None
) -> list[Start]:
    env_seed = int(np.random.SeedSequence([*seed, group]).generate_state(1)[0])
    return [
        Start(
            task,
            group,
            env_seed,
            np.random.default_rng([*seed, group, 1 + member]),
            journal=journals and Path(f"{journals}-{group}-{member}.jsonl"),
        )
        for member in range(count)
    ]
