"""Working on a chat that grows with every turn, without going over its beginning again."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class GrowingMap(Generic[_T]):
    """Comparing messages takes a fraction of the time of parsing them."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._results: list[_T] = []

    def of(self, items: Sequence[Any], function: Callable[[Any], _T]) -> list[_T]:
        """`function` is called only from where `items` differ from the last ones."""
        items, known = list(items), min(len(items), len(self._items))
        if items[:known] != self._items[:known]:
            known = next(n for n in range(known) if items[n] != self._items[n])
        self._items, self._results = items, [*self._results[:known], *map(function, items[known:])]
        return self._results
