"""An observation is the caller's own copy of the chat, and a long chat is slow to copy."""

from collections.abc import Callable, Sequence
from typing import Any

from mtrl.types import Message, copied

_SHORT_CHAT = 64


def observation_of(chat: Sequence[Message]) -> list[Message]:
    """The messages of `chat` must never change afterwards."""
    return _CopiedOnAccess(chat) if len(chat) > _SHORT_CHAT else copied(list(chat))


def _with_all_copied(name: str) -> Callable[..., Any]:
    def method(self: "_CopiedOnAccess", *arguments: Any, **keywords: Any) -> Any:
        self.copy_at(range(len(self)))
        return getattr(list, name)(self, *arguments, **keywords)

    return method


class _CopiedOnAccess(list[Message]):
    """Each message is copied when it is first taken out, so a step costs the same at any turn."""

    def __init__(self, chat: Sequence[Message]):
        super().__init__(chat)
        self._copies: set[int] = set()

    def copy_at(self, places: range) -> None:
        for place in places:
            if id(message := super().__getitem__(place)) not in self._copies:
                self[place] = own = copied(message)
                self._copies.add(id(own))

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        self.copy_at(places if isinstance(places, range) else range(places, places + 1))
        return super().__getitem__(index)

    def __radd__(self, other: list[Message]) -> list[Message]:
        return [*other, *self]

    def __reduce__(self) -> Any:
        return list, ([*self],)

    __iter__, __reversed__, __add__, __mul__, __rmul__, copy, pop, sort = map(
        _with_all_copied,
        ["__iter__", "__reversed__", "__add__", "__mul__", "__rmul__", "copy", "pop", "sort"],
    )
