"""Copies of a run's environments, lent to its episodes."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym

from mtrl.envs.core.chat_env import ChatEnv
from mtrl.errors import warn_once
from mtrl.rollouts.host import SECONDS_TO_CLEAN_UP, EnvHost, EpisodeHost
from mtrl.runtime.background import Worker, in_background
from mtrl.types import Task

_LIMITS = ("max_sandboxes", "max_sessions")  # the options that set max_parallel


@dataclass
class Member:
    """One environment of a run. Copies are made as they are needed, and reused."""

    make: Callable[[], gym.Env[Any, Any]]
    name: str = ""
    """Only in a mixture."""
    share: float = 1.0
    limits: Mapping[str, Any] = field(default_factory=dict)
    """Settings of its own, in place of the run's."""
    numbers: range = range(0)
    """The numbers that its tasks have in the whole pool."""

    def __post_init__(self) -> None:
        first = EnvHost(self.make())
        self.made, self._idle = [first], [first]
        self.wrapped, self.env = first.wrapped, first.core

    def own_numbers(self, tasks: Iterable[int]) -> set[int]:
        """Those of the pool's tasks that are its own, as its environment numbers them."""
        return {task - self.numbers.start for task in tasks if task in self.numbers}

    def lend(
        self, in_a_thread: bool, repeatable: bool = False
    ) -> AbstractContextManager[EpisodeHost]:
        """If `repeatable`, episodes must reach the sampler in the same order wherever they run."""
        return self.lend_here(in_a_thread)

    def disconnect(self) -> None:
        """From its workers, if it has any."""

    @contextmanager
    def lend_here(self, in_a_thread: bool) -> Iterator[EnvHost]:
        if not self._idle:
            self.made.append(EnvHost(self.make()))
            self._idle.append(self.made[-1])
        host = self._idle.pop()
        host.worker = Worker() if in_a_thread or self.env.slow_tools else None
        try:
            yield host
        finally:
            if not host.is_in_a_call:
                host.clean_up()
            if host.worker:
                host.worker.stop()
        self._idle += [] if host.has_hung or host.is_in_a_call else [host]


class EnvPool:
    """Its `tasks` are those of its members, in a row. `env` and `wrapped` are its first copy."""

    def __init__(self, first: Callable[[], gym.Env[Any, Any]] | Member, parallel_episodes: int):
        self.members: list[Member] = []
        self.tasks: list[Task] = []
        self.parallel_episodes, self.max_turns = parallel_episodes, 1
        self.add(first if isinstance(first, Member) else Member(first))
        self.wrapped, self.env = self.members[0].wrapped, self.members[0].env

    def add(self, member: Member) -> None:
        member.numbers = range(len(self.tasks), len(self.tasks) + len(member.env.tasks))
        self.members.append(member)
        self.tasks += member.env.tasks
        self.max_turns = max(self.max_turns, member.env.options.max_turns)
        if (most := member.env.max_parallel) and most < self.parallel_episodes:
            self.parallel_episodes = most
            limit = next((n for n in _LIMITS if hasattr(member.env.options, n)), "max_parallel")
            warn_once(f"Note: {limit} allows {most} episode{'s' * (most > 1)} at a time.")

    @property
    def by_name(self) -> dict[str, ChatEnv]:
        return {member.name: member.env for member in self.members}

    def begin_a_run(self, folder: Path | None) -> None:
        """Its judges keep their answers and their spending there."""
        for rubric in (member.env.rubric for member in self.members):
            for judge in (*rubric.judges.values(), *rubric.rankers.values()):
                judge.client.begin_a_run(folder)

    def unsound_tasks(self) -> set[int]:
        return {member.numbers[n] for member in self.members for n in member.env.unsound_tasks()}

    def member_of(self, task: int) -> Member:
        place = bisect_right(self.members, task, key=lambda member: member.numbers.start)
        return self.members[place - 1]

    def close(self) -> None:
        """A copy that is stuck in a call must not keep the run from ending."""
        for member in self.members:
            member.disconnect()
        hosts = [host for member in self.members for host in member.made]
        stuck = [host for host in hosts if host.has_hung or host.is_in_a_call]
        closing = [in_background(host.wrapped.close) for host in stuck]
        for host in hosts:
            if host not in stuck:
                host.wrapped.close()
        wait(closing, SECONDS_TO_CLEAN_UP)
