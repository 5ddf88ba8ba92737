"""Gymnasium's side of a chat: the spaces of chats and replies, and a chat as an observation."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gymnasium as gym

from mtrl.types import ROLES, Message, copied

_T = TypeVar("_T")
_SHORT_CHAT = 64
_SAMPLE_CHARACTERS = list("abcdefghijklmnopqrstuvwxyz0123456789 .,?\né中")


class _TextSpace(gym.Space[_T]):
    """Unlike the Text space of Gymnasium, it holds any script."""

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> _T:
        if mask is not None or probability is not None:
            raise ValueError(f"{self!r} cannot be sampled under a mask")
        length = self.np_random.integers(1, 32)
        return self._holding("".join(self.np_random.choice(_SAMPLE_CHARACTERS, length)))

    @abstractmethod
    def _holding(self, text: str) -> _T: ...

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ChatSpace(_TextSpace[list[Message]]):
    """Lists of OpenAI-style messages."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, list) and all(map(_is_message, x))

    def _holding(self, text: str) -> list[Message]:
        return [{"role": "user", "content": text}]


class ReplySpace(_TextSpace[str | Message]):
    """The assistant's text, or its message."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) or (_is_message(x) and x["role"] == "assistant")

    def _holding(self, text: str) -> str:
        return text


def _is_message(x: Any) -> bool:
    return (
        isinstance(x, dict) and x.get("role") in ROLES and isinstance(x.get("content"), str | None)
    )


def observation_of(chat: Sequence[Message]) -> list[Message]:
    """The caller's own copy. The messages of `chat` must never change afterwards."""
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
                self[place] = copy = copied(message)
                self._copies.add(id(copy))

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
