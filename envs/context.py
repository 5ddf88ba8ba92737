"""Wrappers that keep a long chat within a model's context. They take any chat environment."""

from dataclasses import dataclass, replace
from typing import Any, SupportsFloat

import gymnasium as gym

from mtrl.chat.actions import message_text, parse_action, without_thinking
from mtrl.envs.core.chat_env import Info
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

    def __init__(self, env: gym.Env[Any, Any], **size: Any):
        gym.utils.RecordConstructorArgs.__init__(self, **size)
        gym.Wrapper.__init__(self, env)
        [(name, self._size)] = size.items()
        if not isinstance(self._size, int) or self._size < 1:
            raise UsageError(f"{name} must be a whole number of at least 1")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Chat, Info]:
        chat, info = self.env.reset(seed=seed, options=options)
        self._given = len(chat)
        return self._shown(chat), info

    def step(self, action: Any) -> _Result:
        chat, reward, terminated, truncated, info = self.env.step(action)
        info = {"new_messages": copied(_last_turns(chat, 1))} | info
        return self._shown(chat), reward, terminated, truncated, info

    def _shown(self, chat: Chat) -> Chat:
        return chat


class KeepLastTurns(_Context):
    """Shows the opening messages and the last `turns` turns."""

    def __init__(self, env: gym.Env[Any, Any], turns: int):
        super().__init__(env, turns=turns)

    def _shown(self, chat: Chat) -> Chat:
        return _opening(chat, self._given) + _last_turns(chat, self._size, self._given)


class FoldResults(_Context):
    """Shows every turn, but the tool results of only the last `keep`."""

    def __init__(self, env: gym.Env[Any, Any], keep: int):
        super().__init__(env, keep=keep)

    def _shown(self, chat: Chat) -> Chat:
        recent = _last_turns(chat, self._size, self._given)
        older = chat[self._given : len(chat) - len(recent)]
        folded = (m | {"content": FOLDED} if m["role"] == "tool" else m for m in older)
        return [*chat[: self._given], *folded, *recent]


@dataclass(frozen=True)
class _Side:
    """One role's chat under `Summarise`."""

    task: Chat
    shown: Chat
    whole: Chat
    """Every message so far, with the turns that wrote summaries."""
    turns: int = 0
    """Since its last summary."""

    def plus(self, messages: Chat, turns: int = 0) -> "_Side":
        return _Side(self.task, self.shown + messages, self.whole + messages, self.turns + turns)

    def after_hearing(self, chat: Chat) -> "_Side":
        """With what other roles have added to its chat since its last turn."""
        return self.plus(_last_turns(chat, 1)[len(_last_turns(self.shown, 1)) :])


class Summarise(_Context):
    """After `every` turns the policy takes one more to write a summary, which replaces them.

    The latest turn stays, since its result is still to be acted on. In a game, each role counts
    and summarises its own turns.
    """

    def __init__(self, env: gym.Env[Any, Any], every: int):
        super().__init__(env, every=every)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Chat, Info]:
        chat, info = super().reset(seed=seed, options=options)
        self._role, self._parts = info.get("role", ""), tuple[str, ...]()
        self._sides = {self._role: _Side(chat, chat, chat)}
        return copied(chat), info

    def step(self, action: Any) -> _Result:
        if self._side.turns == self._size:
            return self._take_the_summary(action)
        chat, reward, terminated, truncated, info = self.env.step(action)
        new, actor = copied(info.get("new_messages") or _last_turns(chat, 1)), self._role
        self._sides[actor] = self._side.plus(new, turns=not (terminated or truncated))
        self._role, self._parts = info.get("role", ""), tuple(info.get("rewards", ()))
        if self._role != actor:
            self._sides[self._role] = self._side_of(self._role, chat)
        if self._side.turns == self._size and not (terminated or truncated):
            ask = [{"role": "user", "content": _ASK}]
            self._sides[self._role] = self._side.plus(ask)
            new += ask * (self._role == actor)
        info = self._with_whole_chats(info) | {"new_messages": copied(new)}
        return copied(self._side.shown), reward, terminated, truncated, info

    def conclude(self) -> Info:
        return self._with_whole_chats(self.env.get_wrapper_attr("conclude")())

    def demonstrate(self) -> str:
        """The expert's summary is the end of what the tools have said."""
        if self._side.turns < self._size:
            return str(self.env.get_wrapper_attr("demonstrate")())
        results = " ".join(message_text(m) for m in self._side.shown if m["role"] == "tool")
        return results[-_DEMONSTRATED_CHARS:] or "Nothing so far."

    def snapshot(self) -> Any:
        return self.env.get_wrapper_attr("snapshot")(), dict(self._sides), self._role, self._parts

    def restore(self, snapshot: Any) -> None:
        inner, sides, self._role, self._parts = snapshot
        self._sides = dict(sides)
        self.env.get_wrapper_attr("restore")(inner)

    @property
    def _side(self) -> _Side:
        return self._sides[self._role]

    def _side_of(self, role: str, chat: Chat) -> _Side:
        side = self._sides.get(role)
        return side.after_hearing(chat) if side else _Side(chat, chat, chat)

    def _with_whole_chats(self, info: Info) -> Info:
        """A game ends with each role's chat, which knows nothing of the summaries."""
        chats = {r: self._side_of(r, chat).whole for r, chat in info.get("chats", {}).items()}
        return info | {"chats": copied(chats)} if chats else info

    def _take_the_summary(self, action: Any) -> _Result:
        text, side = parse_action(action).text, self._side
        summary = shorten(without_thinking(text).strip(), _MAX_SUMMARY_CHARS)
        note = {"role": "user", "content": f"Your summary of earlier turns: {summary}"}
        shown = [*side.task, note, *_last_turns(side.shown, 1)[:-1]]
        new = [{"role": "assistant", "content": text}]
        self._sides[self._role] = replace(side.plus(new), shown=shown, turns=0)
        info = {"rewards": dict.fromkeys(self._parts, 0.0), "invalid": False}
        info |= {"role": self._role} if self._role else {}
        return copied(shown), 0.0, False, False, info | {"new_messages": copied(new)}


def _opening(chat: Chat, given: int) -> Chat:
    """With a summary, if one follows the task. It reads only as far as the first turn."""
    turns = (n for n in range(given, len(chat)) if chat[n]["role"] == "assistant")
    return chat[: next(turns, len(chat))]


def _last_turns(chat: Chat, count: int, given: int = 0) -> Chat:
    """It reads only as far back as it must."""
    start = len(chat)
    for index in reversed(range(given, len(chat))):
        if chat[index]["role"] == "assistant":
            start, count = index, count - 1
            if not count:
                break
    return chat[start:]
