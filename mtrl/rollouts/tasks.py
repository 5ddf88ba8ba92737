"""The order in which a run meets its tasks. It is a function of the seed and holds no state."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import IntEnum, auto
from functools import lru_cache

import numpy as np


class Stream(IntEnum):
    """The random streams of a run, which keep any two uses of its seed apart."""

    DEMONSTRATIONS = auto()
    TASKS = auto()
    ROLLOUTS = auto()
    EVALUATION = auto()
    PARTNERS = auto()


class Order:
    """Endless shuffled passes over items, with each kind spread evenly through a pass."""

    def __init__(self, kinds: Sequence[str], seed: Sequence[int], but_for: Collection[int] = ()):
        self.items = [item for item in range(len(kinds)) if item not in but_for]
        self._size, self._seed = len(self.items), seed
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
        return [self.items[index] for index in places.argsort(kind="stable")]
