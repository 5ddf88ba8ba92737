"""Working on a chat that grows with every turn, without going over its beginning again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from mtrl.chat.actions import shared_length

_T = TypeVar("_T")


@dataclass
class GrowingMap(Generic[_T]):
    """Maps a function over a chat. Comparing messages is far cheaper than parsing them again."""

    _items: list[Any] = field(default_factory=list)
    _results: list[_T] = field(default_factory=list)

    def of(self, items: Sequence[Any], function: Callable[[Any], _T]) -> list[_T]:
        """`function` is called only from where `items` differ from the last ones."""
        known = shared_length(items := list(items), self._items)
        self._items, self._results = items, [*self._results[:known], *map(function, items[known:])]
        return self._results
