"""The order in which a run meets its tasks."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum, auto
from functools import lru_cache, partial
from heapq import merge
from itertools import count as count_up
from itertools import islice
from statistics import fmean, pstdev
from typing import Any, NamedTuple, cast

import numpy as np

from mtrl.config.base import import_callable
from mtrl.config.objects import name_of
from mtrl.errors import UsageError, named, unknown
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.skipping import Skipping, Taken
from mtrl.rollouts.task_samplers import SAMPLERS, SKIP_SOLVED, Attempt, TaskSampler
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
        self._sampler = sampler_of(sampler)
        self._skipping = [
            Skipping(partial(self._task_at, source), [seed, Stream.TASK_SAMPLER, source])
            for source in range(len(self._orders) if sampler == SKIP_SOLVED else 0)
        ]
        self.keeps_history = bool(self._sampler or self._skipping)
        self.history: list[Attempt] = []
        self._segments: list[SegmentScore] = []  # of the groups that go on

    def take(self, start: int, count: int, before_step: int = 0) -> list[int]:
        """A sampler learns of the attempts `before_step`."""
        places, chosen = self._interleaving.take(start, count), {}
        known = [attempt for attempt in self.history if attempt.step < before_step]
        for source in range(len(self._orders)):
            if indices := [index for other, index in places if other == source]:
                chosen[source] = iter(self._from(source, indices[0], len(indices), known))
        return [next(chosen[source]) for source, _ in places]

    def weight_at(self, place: int) -> int:
        """How many tasks the one that was taken there stands for, since others were skipped."""
        [(source, index)] = self._interleaving.take(place, 1)
        return self._skipping[source].taken[index].weight if self._skipping else 1

    def state(self) -> dict[str, Sequence[Sequence[float]]]:
        taken = [(n, *row) for n, skipping in enumerate(self._skipping) for row in skipping.taken]
        return {"attempts": self.history, "segments": self._segments, "taken": taken}

    def load(self, tables: Mapping[str, Sequence[Sequence[Any]]]) -> None:
        self.history = [Attempt(int(t), int(n), *rest) for t, n, *rest in tables["attempts"]]
        self._segments = [SegmentScore(*row) for row in tables.get("segments", ())]
        for source, skipping in enumerate(self._skipping):
            skipping.taken = [Taken(*map(int, row)) for n, *row in tables["taken"] if n == source]

    def record(self, step: int, ended: Mapping[int, int], episodes: Sequence[Episode]) -> None:
        """`ended` are the groups that these episodes complete, each with its task."""
        self._segments += (
            SegmentScore(e.group, e.member, e.reward, e.success, bool(e.failure)) for e in episodes
        )
        for group, task in ended.items():
            scores = [score for score in self._segments if score.group == group]
            failed = {score.member for score in scores if score.failed}
            rewards, solved = defaultdict[int, float](float), dict[int, bool]()
            for score in (score for score in scores if score.member not in failed):
                rewards[score.member] += score.reward
                solved[score.member] = score.success
            if rewards:
                success, spread = fmean(solved.values()), pstdev(rewards.values())
                self.history.append(Attempt(task, step, success, spread))
        self._segments = [score for score in self._segments if score.group not in ended]

    def _from(self, source: int, start: int, count: int, known: list[Attempt]) -> list[int]:
        if self._skipping:
            return self._skipping[source].take(start, count, known)
        if self._sampler:
            return self._sample(source, start, count, known)
        return [self._task_at(source, position) for position in range(start, start + count)]

    def _task_at(self, source: int, position: int) -> int:
        return self._envs.members[source].numbers[self._orders[source].take(position, 1)[0]]

    def _sample(self, source: int, start: int, count: int, known: list[Attempt]) -> list[int]:
        """The sampler sees one environment's tasks, without those that are set aside."""
        member, items = self._envs.members[source], self._orders[source].items
        index_of = {member.numbers[item]: index for index, item in enumerate(items)}
        history = [a._replace(task=index_of[a.task]) for a in known if a.task in index_of]
        rng = np.random.default_rng([self._seed, Stream.TASK_SAMPLER, source, start])
        sampler, tasks = cast(TaskSampler, self._sampler), [member.env.tasks[n] for n in items]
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
        return [member.numbers[items[index]] for index in chosen]


def sampler_of(given: str | TaskSampler | None) -> TaskSampler | None:
    if not isinstance(given, str):
        return given
    if ":" not in given and given not in SAMPLERS:
        raise UsageError(unknown("task sampler", given, SAMPLERS))
    return SAMPLERS[given] if given in SAMPLERS else import_callable(given)
