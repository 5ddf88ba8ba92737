"""Passing over the tasks that a run has mastered, whose groups teach nothing."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from mtrl.rollouts.task_samplers import Attempt

_WEIGHTS = (1, 3, 9)  # by a task's mastered groups in a row; it is never dropped, as it may be lost


class Taken(NamedTuple):
    position: int
    """In the shuffled passes."""
    weight: int
    """It had one chance in so many of being played, and so it stands for that many tasks."""


class Skipping:
    """One environment's tasks, in their usual order but for those that are skipped."""

    def __init__(self, task_at: Callable[[int], int], seed: Sequence[int]):
        self._task_at, self._seed = task_at, seed
        self.taken: list[Taken] = []

    def take(self, start: int, size: int, history: Iterable[Attempt]) -> list[int]:
        """What was taken before stays as it was, whatever the history says now."""
        streaks = Counter[int]()
        for attempt in history:
            streaks[attempt.task] = streaks[attempt.task] + 1 if attempt.is_mastered else 0
        positions = count(self.taken[-1].position + 1 if self.taken else 0)
        while len(self.taken) < start + size:
            position = next(positions)
            weight = _WEIGHTS[min(streaks[self._task_at(position)], len(_WEIGHTS) - 1)]
            if weight == 1 or not np.random.default_rng([*self._seed, position]).integers(weight):
                self.taken.append(Taken(position, weight))
        return [self._task_at(taken.position) for taken in self.taken[start : start + size]]
