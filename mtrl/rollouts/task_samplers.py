"""Choosing a step's tasks by how earlier ones went."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mtrl.types import Task

_RECENT_GROUPS = 200
_ROUNDING = 1e-9


class Attempt(NamedTuple):
    """One group of episodes that was trained on."""

    task: int
    step: int
    success: float
    """The share of its episodes that succeeded."""
    reward_std: float

    @property
    def disagreed(self) -> bool:
        """Whether some of its episodes earned more than others."""
        return self.reward_std > _ROUNDING

    @property
    def is_mastered(self) -> bool:
        return self.success == 1 and not self.disagreed


TaskSampler = Callable[[Sequence[Task], Sequence[Attempt], int, np.random.Generator], Sequence[int]]
"""From the tasks, the attempts so far, a count and a generator, to so many indices of tasks."""


def disagreement(
    tasks: Sequence[Task], history: Sequence[Attempt], count: int, rng: np.random.Generator
) -> list[int]:
    """A group whose episodes all earn the same has no advantage, and teaches nothing.

    So up to half of a batch are tasks whose latest group disagreed. The rest are tasks that have
    seldom been tried, drawn in proportion to how often recent groups of their kind disagreed.
    """
    disagrees = {attempt.task: attempt.disagreed for attempt in history}
    contested = np.array([task for task, did in disagrees.items() if did], dtype=int)
    again = rng.permutation(contested)[: (count + rng.integers(2)) // 2]

    if len(again) == count:
        return list(map(int, again))
    recent = history[-_RECENT_GROUPS:]
    played = Counter(tasks[attempt.task].kind for attempt in recent)
    taught = Counter(tasks[a.task].kind for a in recent if a.disagreed)
    weights = np.array([(taught[task.kind] + 1) / (played[task.kind] + 2) for task in tasks])
    visits = np.bincount(np.array([a.task for a in history], dtype=int), minlength=len(tasks))
    weights /= (1 + visits - visits.min()) ** 2
    if not (must_repeat := count > len(tasks)):
        weights[again] = 0
    others = rng.choice(len(tasks), count - len(again), must_repeat, weights / weights.sum())
    return [*map(int, again), *map(int, others)]


SKIP_SOLVED = "skip-solved"
SAMPLERS: dict[str, TaskSampler | None] = {
    "shuffled": None,
    SKIP_SOLVED: None,
    "disagreement": disagreement,
}
"""Those without a function keep to the shuffled passes."""
