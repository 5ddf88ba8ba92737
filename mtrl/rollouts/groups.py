"""A request for a group of episodes goes in, and scored episodes come out.

Requests and results are plain data. Environments, snapshots, journals and judges stay inside.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from pathlib import Path
from typing import Any

import numpy as np

from mtrl.rollouts.actors import Inference
from mtrl.rollouts.branching import trunk_count, unbiased_branches
from mtrl.rollouts.episode_request import EpisodeRequest
from mtrl.rollouts.judging import Rollout, ask_the_judges, put_crashes_last
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.prefixes import from_a_solved_prefix
from mtrl.rollouts.session import CurrentStep, Session, rollout
from mtrl.runtime.launcher import Ranks
from mtrl.sampling.scheduler import Pending, Scheduler
from mtrl.types import Episode, Turn

FAILED = -1
"""In place of an episode's `segments_emitted`: it is not played again on resuming."""
OnFinished = Callable[[int], None]
"""It is told how many more episodes have ended, for a progress bar."""


@dataclass(frozen=True)
class GroupRequest:
    """`size` episodes of one task. They share the environment's seed, but no sampling stream."""

    group: int
    task: int
    size: int
    seed: list[int]
    limits: Limits
    temperature: float = 1.0
    branching: bool = False
    solved_prefixes: bool = False
    asks_the_expert: bool = False
    journals: Path | None = None
    """The beginning of the names of its journal files."""
    segments_emitted: list[int] | None = None
    """To resume a group: for each episode, the segments that are only replayed."""
    imitates: bool = False
    """Whether the expert demonstrates the task if no episode solves it."""
    is_the_experts: bool = False
    """Whether it asks only for a demonstration, and for no episodes of the policy."""
    task_weight: int = 1
    """Its episodes' `task_weight`. It travels here, as only one rank plans a batch ahead."""


@dataclass(frozen=True)
class GroupResult:
    group: int
    episodes: list[Episode]
    """Whole episodes, or their latest segments. Those that failed are among them."""
    segments_emitted: list[int] | None = None
    """What a request needs to resume the group from here. None once it has ended."""
    demonstration: list[Turn] = field(default_factory=list)
    """If the request `is_the_experts`, and the expert solved the task."""


def requests_for(
    tasks: Iterable[int], size: int, seed: Sequence[int], limits: Limits, **fields: Any
) -> list[GroupRequest]:
    """A group for each task, with the same `fields`."""
    return [GroupRequest(n, task, size, [*seed], limits, **fields) for n, task in enumerate(tasks)]


@dataclass
class _Group:
    request: GroupRequest
    starts: Sequence[EpisodeRequest]
    sessions: list[Session] = field(default_factory=list)
    has_ended: bool = False
    demonstration: list[Turn] = field(default_factory=list)

    @property
    def is_ready(self) -> bool:
        """Its episodes are handed over together, since they are compared with each other."""
        return all(session.played or session.has_ended for session in self.sessions)

    def take_rollouts(self) -> list[Rollout]:
        """An outcome that is a rank, or the group's lowest, waits for the whole group."""
        taken, is_ranked = [], self.starts[0].env.env.rubric.rankers
        for session in self.sessions if self.is_ready else ():
            if played := session.played:
                waits = session.has_ended and (is_ranked or played.scores_lowest)
                if self.has_ended or not waits:
                    taken.append(played)
                    session.played = None
        return taken

    def result(self, rollouts: list[Rollout]) -> GroupResult:
        episodes = [episode for played in rollouts for episode in played.episodes]
        if self.has_ended:
            put_crashes_last([session.last for session in self.sessions if session.last])
            return GroupResult(self.request.group, episodes, demonstration=self.demonstration)
        counts = [start.segments_emitted for start in self.starts]
        for session in self.sessions:
            handed_over = session.segments_emitted - bool(session.played)
            is_gone = session.has_failed and not session.played
            member = session.start.member
            counts[member] = FAILED if is_gone else max(counts[member], handed_over)
        return GroupResult(self.request.group, episodes, counts)


class RolloutWorker:
    """It plays the groups of one process, side by side.

    With `patience`, a group that waits on a tool so long after the others joins a later step.
    """

    def __init__(
        self,
        envs: EnvPool,
        inference: Inference,
        ranks: Ranks,
        patience: float | None = None,
        on_finished: OnFinished | None = None,
    ):
        self._envs, self._inference, self._ranks = envs, inference, ranks
        self._scheduler = Scheduler(inference.repeatable and patience is None)
        self._patience, self._on_finished, self._step = patience, on_finished, CurrentStep()
        self._playing: list[_Group] = []
        self._free_places = envs.parallel_episodes
        self._queue: list[tuple[int, int, Pending[None]]] = []

    def submit(self, request: GroupRequest) -> None:
        """A request for a group that is being played already changes nothing."""
        if all(group.request.group != request.group for group in self._playing):
            self._playing.append(group := _Group(request, self._starts_of(request)))
            play = self._play_the_expert if request.is_the_experts else self._play_group
            self._scheduler.start(play(group))

    def advance(self, step: int | None) -> list[GroupResult]:
        """Play every episode to its end, or to that of its segment, and ask the judges.

        `step` is the training step, which a rubric's weights may follow.
        """
        groups = self._playing
        for session in (session for group in groups for session in group.sessions):
            session.go_on()
        with self._inference.actors() as self._step.actors:
            self._step.number = step
            self._scheduler.run(self._patience, lambda: any(group.is_ready for group in groups))
        self._step.actors = {}  # or the sampler's KV cache would outlast the update
        self._playing = [group for group in groups if not group.has_ended]
        taken = [group.take_rollouts() for group in groups]
        for member in self._envs.members:
            member.env.rubric.step = step
            rollouts = [
                r for of_group in taken for r in of_group if r.episodes[0].env == member.name
            ]
            ask_the_judges(member.env.rubric, rollouts, self._ranks)
        return [group.result(rollouts) for group, rollouts in zip(groups, taken, strict=True)]

    def close(self) -> None:
        self._scheduler.close()

    def _starts_of(self, request: GroupRequest) -> list[EpisodeRequest]:
        env, seed = self._envs.member_of(request.task), [*request.seed, request.group]
        stem = request.journals and f"{request.journals}-{request.group}"
        return [
            EpisodeRequest(
                env,
                request.task - env.numbers.start,
                request.group,
                member,
                env_seed=int(np.random.SeedSequence(seed).generate_state(1)[0]),
                seed=np.random.SeedSequence([*seed, 1 + member]),
                temperature=request.temperature,
                journal=Path(f"{stem}-{member}.jsonl") if stem else None,
                segments_emitted=emitted,
                asks_the_expert=request.asks_the_expert,
            )
            for member, emitted in enumerate(request.segments_emitted or [0] * request.size)
        ]

    async def _play_group(self, group: _Group) -> None:
        """With branching, some of the group are trunks that play first.

        Each of the others starts before a turn of a trunk, and plays to its own end. So a group
        samples no more episodes than without branching, and none of the shared past.
        """
        starts, trunks = group.starts, []
        if group.request.branching:
            count = trunk_count(len(starts))
            kept = [replace(start, keeps_snapshots=True) for start in starts[:count]]
            trunks = await self._play_all(group, kept)
            snapshots = [[] if trunk.has_failed else trunk.snapshots for trunk in trunks]
            starts = unbiased_branches(starts[count:], snapshots)
        await self._play_all(group, starts)
        for trunk in trunks:  # the branches have found their past in its KV cache
            trunk.release()
        if group.request.solved_prefixes and not any(map(_was_solved, group.sessions)):
            await self._play_all(group, await self._from_a_solved_prefix(group))
        if group.request.imitates and not any(map(_was_solved, group.sessions)):
            await self._demonstrate(group)
        group.has_ended = True

    async def _play_the_expert(self, group: _Group) -> None:
        group.demonstration = await self._by_the_expert(group, "expert", [])
        group.has_ended = True

    async def _demonstrate(self, group: _Group) -> None:
        """An expert never errs, so it also takes over from a first call that a tool turned down."""
        played = [s.played.episodes[0] for s in group.sessions if s.played and not s.has_failed]
        if not (played and (shown := await self._by_the_expert(group, "expert", []))):
            return
        firsts = (turn for episode in played for turn in episode.turns[:1])
        refused = [t.text for t in firsts if t.invalid and t.got_reply and not t.malformed]
        recovery = refused and await self._by_the_expert(group, "recovery", refused[:1])
        played[0].demonstration = [shown[0], *recovery] if recovery else shown

    async def _by_the_expert(self, group: _Group, name: str, prefix: list[str]) -> list[Turn]:
        """No turns if it fails, or only states the answer, which would teach guessing."""
        first = group.starts[0]
        journal = first.journal and first.journal.with_stem(f"{first.journal.stem}-{name}")
        start = replace(first, journal=journal, prefix=prefix, is_the_experts=True)
        session = Session(start, group.request.limits, self._step)
        await self._play(group.request, session)
        turns = session.played.episodes[0].turns if session.played and _was_solved(session) else []
        own = [replace(turn, copied=False) for turn in turns[len(prefix) :]]
        return turns[: len(prefix)] + own if len(own) > 1 else []

    async def _from_a_solved_prefix(self, group: _Group) -> list[EpisodeRequest]:
        member = group.starts[0].env
        seconds = group.request.limits.with_own(member.limits).seconds
        async with self._a_place(group.request, 0):
            in_a_thread = self._inference.always_threads or seconds is not None
            with member.lend(in_a_thread, self._inference.repeatable) as env:
                return await from_a_solved_prefix(group.starts, env, seconds)

    async def _play_all(self, group: _Group, starts: Sequence[EpisodeRequest]) -> list[Session]:
        request, playable = group.request, (s for s in starts if s.segments_emitted != FAILED)
        sessions = [Session(start, request.limits, self._step) for start in playable]
        group.sessions += sessions
        for episode in [self._scheduler.start(self._play(request, s)) for s in sessions]:
            await episode
        return sessions

    async def _play(self, request: GroupRequest, session: Session) -> None:
        start = session.start
        async with self._a_place(request, start.member):
            in_a_thread = self._inference.always_threads or session.has_a_deadline
            with start.env.lend(in_a_thread, self._inference.repeatable) as env:
                await rollout(session, env)
            if not start.keeps_snapshots:
                session.release()
            if self._on_finished:
                self._on_finished(self._ranks.count)  # the other ranks keep pace

    @asynccontextmanager
    async def _a_place(self, request: GroupRequest, member: int) -> AsyncIterator[None]:
        """An ended episode's place goes to the earliest group, so that few trunks stay cached."""
        if request.limits.segment:  # a paused episode keeps its environment, so none can wait
            yield
            return
        if self._free_places:
            self._free_places -= 1
        else:
            place = Pending[None]()
            heappush(self._queue, (request.group, member, place))
            await place
        yield
        if self._queue:
            heappop(self._queue)[2].future.set_result(None)
        else:
            self._free_places += 1


def _was_solved(session: Session) -> bool:
    return bool(session.played and session.played.episodes[0].success)
