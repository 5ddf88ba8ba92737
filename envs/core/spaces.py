"""Gymnasium spaces for chats and replies."""

from abc import abstractmethod
from typing import Any, TypeVar

import gymnasium as gym

from mtrl.types import ROLES, Message

_T = TypeVar("_T")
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
