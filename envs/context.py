"""Wrappers that keep a long chat within a model's context. They take any chat environment."""

from itertools import islice, takewhile
from typing import Any, SupportsFloat

import gymnasium as gym

from mtrl.chat.actions import message_text, parse_action, without_thinking
from mtrl.envs.core.chat_env import ChatEnv, Info
from mtrl.errors import UsageError
from mtrl.text import shorten
from mtrl.types import Message, copied

Chat = list[Message]
_Result = tuple[Chat, SupportsFloat, bool, bool, Info]
FOLDED = "[folded]"
_ASK = "Your earlier turns will now be dropped. Write down what you need to go on."
_MAX_SUMMARY_CHARS, _DEMONSTRATED_CHARS = 20_000, 400


class _Context(gym.Wrapper[Chat, Any, Chat, Any], gym.utils.RecordConstructorArgs):
    """`info["new_messages"]` holds what a step added, whether or not it is shown."""

    _given = 0  # the task's own messages, which may hold turns of the assistant

    def __init__(self, env: gym.Env[Any, Any], least: int, **size: Any):
        gym.utils.RecordConstructorArgs.__init__(self, **size)
        gym.Wrapper.__init__(self, env)
        [(name, self._size)] = size.items()
        if not isinstance(self._size, int) or self._size < least:
            raise UsageError(f"{name} must be a whole number of at least {least}")
        if isinstance(env.unwrapped, ChatEnv):
            env.unwrapped.lends_its_chat = True

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Chat, Info]:
        chat, info = self.env.reset(seed=seed, options=options)
        self._given = len(chat)
        return copied(self._shown(chat)), info

    def step(self, action: Any) -> _Result:
        chat, reward, terminated, truncated, info = self.env.step(action)
        info = {"new_messages": copied(_last_turns(chat, 1))} | info
        return copied(self._shown(chat)), reward, terminated, truncated, info

    def _shown(self, chat: Chat) -> Chat:
        return chat


class KeepLastTurns(_Context):
    """Shows the opening messages and the last `turns` turns."""

    def __init__(self, env: gym.Env[Any, Any], turns: int):
        super().__init__(env, 1, turns=turns)

    def _shown(self, chat: Chat) -> Chat:
        return _opening(chat, self._given) + _last_turns(chat, self._size, self._given)


class FoldResults(_Context):
    """Shows every turn, but the tool results of only the last `keep`."""

    def __init__(self, env: gym.Env[Any, Any], keep: int):
        super().__init__(env, 1, keep=keep)

    def _shown(self, chat: Chat) -> Chat:
        recent = _last_turns(chat, self._size, self._given)
        older = chat[self._given : len(chat) - len(recent)]
        folded = (m | {"content": FOLDED} if m["role"] == "tool" else m for m in older)
        return [*chat[: self._given], *folded, *recent]


class Summarise(_Context):
    """After `every` turns the policy takes one more to write a summary, which replaces them.

    The latest turn stays, since its result is still to be acted on.
    """

    def __init__(self, env: gym.Env[Any, Any], every: int):
        super().__init__(env, 1, every=every)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Chat, Info]:
        chat, info = super().reset(seed=seed, options=options)
        self._task, self._chat, self._turns, self._parts = chat, chat, 0, tuple[str, ...]()
        return copied(chat), info

    def step(self, action: Any) -> _Result:
        if self._turns == self._size:
            return self._take_the_summary(action)
        chat, reward, terminated, truncated, info = self.env.step(action)
        new = copied(info.get("new_messages") or _last_turns(chat, 1))
        self._turns += not (terminated or truncated)
        self._parts = tuple(info.get("rewards", ()))
        if self._turns == self._size:
            new.append({"role": "user", "content": _ASK})
        self._chat = self._chat + new
        return (
            copied(self._chat),
            reward,
            terminated,
            truncated,
            info | {"new_messages": copied(new)},
        )

    def demonstrate(self) -> str:
        """The expert's summary is the end of what the tools have said."""
        if self._turns < self._size:
            return str(self.env.get_wrapper_attr("demonstrate")())
        results = " ".join(message_text(m) for m in self._chat if m["role"] == "tool")
        return results[-_DEMONSTRATED_CHARS:] or "Nothing so far."

    def snapshot(self) -> Any:
        inner = self.env.get_wrapper_attr("snapshot")()
        return inner, self._task, self._chat, self._turns, self._parts

    def restore(self, snapshot: Any) -> None:
        inner, self._task, self._chat, self._turns, self._parts = snapshot
        self.env.get_wrapper_attr("restore")(inner)

    def _take_the_summary(self, action: Any) -> _Result:
        text = parse_action(action).text
        summary = shorten(without_thinking(text).strip(), _MAX_SUMMARY_CHARS)
        note = {"role": "user", "content": f"Your summary of earlier turns: {summary}"}
        self._chat, self._turns = [*self._task, note, *_last_turns(self._chat, 1)[:-1]], 0
        info = {"rewards": dict.fromkeys(self._parts, 0.0), "invalid": False}
        new = [{"role": "assistant", "content": text}]
        return copied(self._chat), 0.0, False, False, info | {"new_messages": new}


def _opening(chat: Chat, given: int) -> Chat:
    """With a summary, if one follows the task."""
    rest = takewhile(lambda message: message["role"] != "assistant", islice(chat, given, None))
    return [*chat[:given], *rest]


def _last_turns(chat: Chat, count: int, given: int = 0) -> Chat:
    """It reads only as far back as it must."""
    start = len(chat)
    for index in reversed(range(given, len(chat))):
        if chat[index]["role"] == "assistant":
            start, count = index, count - 1
            if not count:
                break
    return chat[start:]
