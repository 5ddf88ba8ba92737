"""A batch of tasks, and the groups of its episodes that one process is playing."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from pathlib import Path

import numpy as np

from mtrl.rollouts.actors import Inference
from mtrl.rollouts.branching import trunk_count, unbiased_branches
from mtrl.rollouts.crashes import put_crashes_last
from mtrl.rollouts.judging import ask_the_judges
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.played import Rollout
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.prefixes import from_a_solved_prefix
from mtrl.rollouts.session import CurrentStep, EpisodeRequest, Session, rollout
from mtrl.runtime.launcher import Ranks
from mtrl.sampling.scheduler import Pending, Scheduler
from mtrl.types import Episode

FAILED = -1
"""In place of an episode's `segments_emitted`: it is not played again on resuming."""


@dataclass(frozen=True)
class Batch:
    """`group_size` episodes of each task. They share the task's seed, but no sampling stream."""

    envs: EnvPool
    tasks: Sequence[int]
    group_size: int
    seed: Sequence[int]
    limits: Limits
    temperature: float = 1.0
    branching: bool = False
    step: int | None = None
    """The training step, which a rubric's weights may follow."""
    journals: Path | None = None
    """The beginning of the names of its journal files."""
    on_finished: Callable[[int], None] = lambda episodes: None
    asks_the_expert: bool = False
    solved_prefixes: bool = False

    def starts(self, task: int, group: int) -> list[EpisodeRequest]:
        env_seed = int(np.random.SeedSequence([*self.seed, group]).generate_state(1)[0])
        starts, env = [], self.envs.member_of(task)
        for member in range(self.group_size):
            seed = np.random.SeedSequence([*self.seed, group, 1 + member])
            journal = self.journals and Path(f"{self.journals}-{group}-{member}.jsonl")
            start = EpisodeRequest(
                env, task - env.numbers.start, group, member, env_seed, seed, journal
            )
            starts.append(replace(start, asks_the_expert=self.asks_the_expert))
        return starts


@dataclass
class Group:
    starts: Sequence[EpisodeRequest]
    sessions: list[Session] = field(default_factory=list)
    has_ended: bool = False

    @property
    def is_ready(self) -> bool:
        """Its episodes are handed over together, since they are compared with each other."""
        return all(session.played or session.has_ended for session in self.sessions)

    @property
    def segments_emitted(self) -> list[int]:
        """For each episode, how many of its segments were handed over."""
        counts = [start.segments_emitted for start in self.starts]
        for session in self.sessions:
            handed = max(
                session.start.segments_emitted, session.segments_emitted - bool(session.played)
            )
            is_gone = session.has_failed and not session.played
            counts[session.start.member] = FAILED if is_gone else handed
        return counts


class Groups:
    """With `patience`, a group that waits on a tool so long after the others joins a later step."""

    def __init__(
        self, batch: Batch, inference: Inference, ranks: Ranks, patience: float | None = None
    ):
        self._batch, self._inference, self._ranks = batch, inference, ranks
        self._scheduler = Scheduler(inference.repeatable and patience is None)
        self._patience, self._step = patience, CurrentStep()
        self._playing: list[Group] = []
        # A paused episode keeps its environment, so with segments none can wait for another's.
        self._free_places = np.inf if batch.limits.segment else batch.envs.parallel_episodes
        self._queue: list[tuple[int, int, Pending[None]]] = []

    def add(self, starts: Sequence[EpisodeRequest]) -> Group:
        self._playing.append(group := Group(starts))
        self._scheduler.start(self._play_group(group))
        return group

    def advance(self, step: int | None) -> list[Episode]:
        """Play every episode to its end, or to that of its segment, and ask the judges."""
        for session in (session for group in self._playing for session in group.sessions):
            session.go_on()
        with self._inference.actors(self._batch.temperature) as self._step.actors:
            self._step.number = step
            self._scheduler.run(self._patience, lambda: any(g.is_ready for g in self._playing))
        self._step.actors = {}  # or the sampler's KV cache would outlast the update
        ready = [group for group in self._playing if group.is_ready]
        self._playing = [group for group in self._playing if not group.has_ended]
        batch = [played for group in ready for played in self._take_from(group)]
        for member in self._batch.envs.members:
            member.env.rubric.step = step
            own = [played for played in batch if played.episodes[0].env == member.name]
            ask_the_judges(member.env.rubric, own, self._ranks)
        for group in (group for group in ready if group.has_ended):
            put_crashes_last([session.last for session in group.sessions if session.last])
        return [episode for played in batch for episode in played.episodes]

    def close(self) -> None:
        self._scheduler.close()

    def _take_from(self, group: Group) -> list[Rollout]:
        """An outcome that is a rank, or the group's lowest, waits for the whole group."""
        taken, is_ranked = [], group.starts[0].env.env.rubric.rankers
        for session in group.sessions:
            if played := session.played:
                waits = session.has_ended and (is_ranked or played.scores_lowest)
                if group.has_ended or not waits:
                    taken.append(played)
                    session.played = None
        return taken

    async def _play_group(self, group: Group) -> None:
        """With branching, some of the group are trunks that play first.

        Each of the others starts before a turn of a trunk, and plays to its own end. So a group
        samples no more episodes than without branching, and none of the shared past.
        """
        starts, trunks, batch = group.starts, [], self._batch
        if batch.branching:
            count = trunk_count(len(starts))
            kept = [replace(start, keeps_snapshots=True) for start in starts[:count]]
            trunks = await self._play_all(group, kept)
            snapshots = [[] if trunk.has_failed else trunk.snapshots for trunk in trunks]
            starts = unbiased_branches(starts[count:], snapshots)
        sessions = await self._play_all(group, starts)
        if batch.solved_prefixes and not any(map(_was_solved, sessions)):
            await self._play_all(group, await self._from_a_solved_prefix(starts))
        for trunk in trunks:  # the branches have found their past in its KV cache
            trunk.release()
        group.has_ended = True

    async def _from_a_solved_prefix(self, failed: Sequence[EpisodeRequest]) -> list[EpisodeRequest]:
        member = failed[0].env
        seconds = self._batch.limits.with_own(member.limits).seconds
        async with self._a_place(failed[0]):
            with member.lend(self._inference.always_threads or seconds is not None) as env:
                return await from_a_solved_prefix(failed, env, seconds)

    async def _play_all(self, group: Group, starts: Sequence[EpisodeRequest]) -> list[Session]:
        sessions = [
            Session(s, self._batch.limits, self._step)
            for s in starts
            if s.segments_emitted != FAILED
        ]
        group.sessions += sessions
        for episode in [self._scheduler.start(self._play(session)) for session in sessions]:
            await episode
        return sessions

    async def _play(self, session: Session) -> None:
        async with self._a_place(start := session.start):
            in_a_thread = self._inference.always_threads or session.has_a_deadline
            with start.env.lend(in_a_thread) as env:
                await rollout(session, env)
            if not start.keeps_snapshots:
                session.release()
            self._batch.on_finished(self._ranks.count)  # the other ranks keep pace

    @asynccontextmanager
    async def _a_place(self, start: EpisodeRequest) -> AsyncIterator[None]:
        """An ended episode's place goes to the earliest group, so that few trunks stay cached."""
        if self._free_places:
            self._free_places -= 1
        else:
            place = Pending[None]()
            heappush(self._queue, (start.group, start.member, place))
            await place
        yield
        if self._queue:
            heappop(self._queue)[2].future.set_result(None)
        else:
            self._free_places += 1


def _was_solved(session: Session) -> bool:
    return bool(session.played and session.played.episodes[0].success)
