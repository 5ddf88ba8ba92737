"""Copies of a run's environments, lent to its episodes."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Timer
from typing import Any, TypeVar, cast

import gymnasium as gym

from mtrl.chat.actions import messages_of, parse_action
from mtrl.envs.core.chat_env import ChatEnv, Info
from mtrl.envs.tools.functions import failed
from mtrl.errors import Crash, EnvFailure, UsageError, named, warn_once
from mtrl.runtime.background import Abandoned, Worker, in_background
from mtrl.runtime.outages import is_outage
from mtrl.sampling.scheduler import Pending
from mtrl.types import Message, Step, Task

_T = TypeVar("_T")
_SECONDS_TO_CLEAN_UP = 5
_LIMITS = ("max_sandboxes", "max_sessions")  # the options that set max_parallel
_HUNG = "it was still running when max_episode_seconds had passed"


class PooledEnv:
    def __init__(self, wrapped: gym.Env[Any, Any]):
        self.wrapped, self.core = wrapped, cast(ChatEnv, wrapped.unwrapped)
        self.core.rubric.defers_judges = True
        self.worker: Worker | None = None
        self.seconds_for_a_call: Callable[[], float | None] = lambda: None
        self.is_in_a_call = False
        self.has_hung = False
        """A thread may still be at work in it, so no other episode gets it."""

    async def call(self, method: Callable[..., _T], *args: Any, **keywords: Any) -> _T:
        """With a worker, all of an episode's calls run in its thread, beside sampling."""
        self.is_in_a_call = True
        try:
            if self.worker is None:
                result = method(*args, **keywords)
            else:
                future = self.worker.submit(partial(method, *args, **keywords))
                _give_up_after(self.seconds_for_a_call(), future)
                result = await Pending(future, outside="environment")
        except (Exception, SystemExit) as error:  # a fault on one task must not cost all the others
            self.is_in_a_call = False
            if isinstance(error, Abandoned) and self.worker:
                self.has_hung, self.core.journal = True, None
                self.worker.replace_thread()
                raise EnvFailure(f"the environment hung: {error}") from None
            if isinstance(error, EnvFailure | UsageError):
                raise
            kind = EnvFailure if is_outage(error) else Crash
            raise kind(f"the environment raised {named(error)}") from error
        self.is_in_a_call = False
        return result

    async def step(self, chat: list[Message], action: Any) -> tuple[Any, Any, bool, bool, Info]:
        """A tool that hangs may be the policy's doing, and so that turn is scored."""
        try:
            return await self.call(self.wrapped.step, action)
        except EnvFailure:
            if not (self.has_hung and self.core.call_in_hand):
                raise
        transcript, hung = self.core.transcript, self.core.call_in_hand
        reason = f"TimeoutError: {_HUNG}"
        result = replace(failed(hung, reason), exception=reason)
        step = Step(parse_action(action), (result,), role=transcript.role)
        self.core.transcript = replace(transcript, steps=(*transcript.steps, step))
        new = messages_of(step, len(transcript.steps))
        rewards = await self.call(self.core.rubric.score, self.core.transcript, "turn")
        return (
            chat + new,
            sum(rewards.values()),
            False,
            False,
            {"rewards": rewards, "invalid": True, "new_messages": new},
        )

    async def conclude(self) -> Info:
        if not self.has_hung:
            return await self.call(self.core.conclude)
        transcript = self.core.transcript = replace(self.core.transcript, solved=False)
        rewards = await self.call(self.core.rubric.score, transcript, "outcome")
        return {"rewards": rewards, "success": False, "metrics": {}}

    def clean_up(self) -> None:
        """For an episode that failed, or that the run has left."""
        try:
            if self.worker:
                self.worker.call(self.core.abandon_episode, _SECONDS_TO_CLEAN_UP)
            else:
                self.core.abandon_episode()
        except (Exception, SystemExit) as error:
            self.has_hung = self.has_hung or isinstance(error, Abandoned)
            warn_once(f"Warning: on_end failed after an unfinished episode: {named(error)}")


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
    """Of its tasks, among those of the whole pool."""

    def __post_init__(self) -> None:
        first = PooledEnv(self.make())
        self.made, self._idle = [first], [first]
        self.wrapped, self.env = first.wrapped, first.core

    def own_numbers(self, tasks: Iterable[int]) -> set[int]:
        """Those of the pool's tasks that are its own, as its environment numbers them."""
        return {task - self.numbers.start for task in tasks if task in self.numbers}

    @contextmanager
    def lend(self, in_a_thread: bool) -> Iterator[PooledEnv]:
        if not self._idle:
            self.made.append(PooledEnv(self.make()))
            self._idle.append(self.made[-1])
        env = self._idle.pop()
        env.worker = Worker() if in_a_thread or self.env.slow_tools else None
        try:
            yield env
        finally:
            if not env.is_in_a_call:
                env.clean_up()
            if env.worker:
                env.worker.stop()
        env.core.journal = env.core.rubric.errors = None  # the expert plays on the first copy too
        self._idle += [] if env.has_hung else [env]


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
        """One that is stuck in a call must not keep the run from ending."""
        copies = [env for member in self.members for env in member.made]
        stuck = [env for env in copies if env.has_hung or env.is_in_a_call]
        closing = [in_background(env.wrapped.close) for env in stuck]
        for env in copies:
            if env not in stuck:
                env.wrapped.close()
        wait(closing, _SECONDS_TO_CLEAN_UP)


def _give_up_after(seconds: float | None, future: Future[Any]) -> None:
    def give_up() -> None:
        with suppress(InvalidStateError):
            future.set_exception(Abandoned(_HUNG))

    if seconds is not None:
        timer = Timer(min(seconds, 1e6), give_up)
        timer.daemon = True
        timer.start()
        future.add_done_callback(lambda _: timer.cancel())
