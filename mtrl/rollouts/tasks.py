"""The order in which a run meets its tasks."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum, auto
from functools import lru_cache
from heapq import merge
from itertools import count as count_up
from itertools import islice
from statistics import fmean, pstdev
from typing import NamedTuple, cast

import numpy as np

from mtrl.config.base import import_callable
from mtrl.config.objects import name_of
from mtrl.errors import UsageError, named, unknown
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.task_samplers import SAMPLERS, Attempt, TaskSampler
from mtrl.types import Episode

_RUN = 8  # tasks: more would save little, and leave a batch less varied


class Stream(IntEnum):
    """The random streams of a run, which keep any two uses of its seed apart."""

    DEMONSTRATIONS = auto()
    TASKS = auto()
    ROLLOUTS = auto()
    EVALUATION = auto()
    PARTNERS = auto()
    TASK_SAMPLER = auto()
    FIRST_LOOK = auto()


class SegmentScore(NamedTuple):
    group: int
    member: int
    reward: float
    success: bool
    failed: bool


class Order:
    """Endless shuffled passes over items, with each kind spread evenly through a pass.

    Items with one of the `contexts` in common come a few at a time, so a batch computes it once.
    """

    def __init__(
        self,
        kinds: Sequence[str],
        seed: Sequence[int],
        but_for: Collection[int] = (),
        contexts: Sequence[str] = (),
    ):
        self.items = [item for item in range(len(kinds)) if item not in but_for]
        self._size, self._seed, self._contexts = len(self.items), seed, contexts
        self._by_kind = defaultdict(list)
        for index, item in enumerate(self.items):
            self._by_kind[kinds[item]].append(index)
        self._pass = lru_cache(maxsize=2)(self._shuffle)

    def take(self, start: int, count: int) -> list[int]:
        positions = (divmod(position, self._size) for position in range(start, start + count))
        return [self._pass(number)[offset] for number, offset in positions]

    def _shuffle(self, number: int) -> list[int]:
        rng = np.random.default_rng([*self._seed, number])
        places = np.empty(self._size)
        for members in self._by_kind.values():
            places[members] = (rng.permutation(len(members)) + rng.random()) / len(members)
        items = [self.items[index] for index in places.argsort(kind="stable")]
        return self._in_runs(items) if any(self._contexts) else items

    def _in_runs(self, items: list[int]) -> list[int]:
        runs, unfilled = list[list[int]](), dict[str, list[int]]()
        for item in items:
            if not (run := unfilled.pop(context := self._contexts[item], [])):
                runs.append(run)
            run.append(item)
            if context and len(run) < _RUN:
                unfilled[context] = run
        return [item for run in runs for item in run]


class Interleaving:
    """Several endless sequences as one, in which every stretch holds each by its share."""

    def __init__(self, shares: Sequence[float]):
        def places(source: int, share: float) -> Iterator[tuple[float, int, int]]:
            return (((index + 0.5) / share, source, index) for index in count_up())

        self._coming = merge(*(places(source, share) for source, share in enumerate(shares)))
        self._known: list[tuple[int, int]] = []

    def take(self, start: int, count: int) -> list[tuple[int, int]]:
        """For each position, which sequence it is from, and where in that it stands."""
        missing = max(0, start + count - len(self._known))
        self._known += (place[1:] for place in islice(self._coming, missing))
        return self._known[start : start + count]


class TaskSource:
    """Shares decide the environment, and then a shuffled order or a task sampler the task."""

    def __init__(
        self,
        envs: EnvPool,
        seed: int,
        set_aside: Collection[int],
        sampler: str | TaskSampler | None,
    ):
        self._envs, self._seed = envs, seed
        self._interleaving = Interleaving([member.share for member in envs.members])
        self._orders = [
            Order(
                [task.kind for task in member.env.tasks],
                [seed, Stream.TASKS, *[number] * bool(number)],
                member.own_numbers(set_aside),
                [task.shared_context for task in member.env.tasks],
            )
            for number, member in enumerate(envs.members)
        ]
        self.sampler = sampler_of(sampler)
        self.history: list[Attempt] = []
        self.segments: list[SegmentScore] = []
        """Those of the groups that go on. Both lists are kept only for a sampler."""

    def take(self, start: int, count: int, before_step: int = 0) -> list[int]:
        """A sampler learns of the attempts `before_step`."""
        places, chosen = self._interleaving.take(start, count), {}
        for source, order in enumerate(self._orders):
            if indices := [index for other, index in places if other == source]:
                first, size = indices[0], len(indices)
                sampled = self.sampler and self._sample(source, first, size, before_step)
                chosen[source] = iter(sampled or order.take(first, size))
        return [self._envs.members[source].numbers[next(chosen[source])] for source, _ in places]

    def record(self, step: int, ended: Mapping[int, int], episodes: Sequence[Episode]) -> None:
        """`ended` are the groups that these episodes complete, each with its task."""
        self.segments += (
            SegmentScore(e.group, e.member, e.reward, e.success, bool(e.failure)) for e in episodes
        )
        for group, task in ended.items():
            scores = [score for score in self.segments if score.group == group]
            failed = {score.member for score in scores if score.failed}
            rewards, solved = defaultdict[int, float](float), dict[int, bool]()
            for score in (score for score in scores if score.member not in failed):
                rewards[score.member] += score.reward
                solved[score.member] = score.success
            if rewards:
                success, spread = fmean(solved.values()), pstdev(rewards.values())
                self.history.append(Attempt(task, step, success, spread))
        self.segments = [score for score in self.segments if score.group not in ended]

    def _sample(self, source: int, start: int, count: int, before_step: int) -> list[int]:
        """The sampler sees one environment's tasks, without those that are set aside."""
        member, items = self._envs.members[source], self._orders[source].items
        index_of = {member.numbers[item]: index for index, item in enumerate(items)}
        known = (a for a in self.history if a.step < before_step and a.task in index_of)
        history = [attempt._replace(task=index_of[attempt.task]) for attempt in known]
        rng = np.random.default_rng([self._seed, Stream.TASK_SAMPLER, source, start])
        sampler, tasks = cast(TaskSampler, self.sampler), [member.env.tasks[n] for n in items]
        try:
            chosen = list(map(operator.index, sampler(tasks, history, count, rng)))
        except Exception as error:
            raise UsageError(
                f"the task sampler {name_of(sampler)} failed: {named(error)}"
            ) from error
        if len(chosen) != count or not all(0 <= index < len(items) for index in chosen):
            raise UsageError(
                f"the task sampler {name_of(sampler)} must return {count} numbers from 0 to "
                f"{len(items) - 1}, not {chosen!r:.80}"
            )
        return [items[index] for index in chosen]


def sampler_of(given: str | TaskSampler | None) -> TaskSampler | None:
    if not isinstance(given, str):
        return given
    if ":" not in given and given not in SAMPLERS:
        raise UsageError(unknown("task sampler", given, SAMPLERS))
    return SAMPLERS.get(given) or import_callable(given)
