"""Chats to imitate: from the environment's expert, a file, or a run's best episodes."""

import logging
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import gymnasium as gym

from mtrl.actions import message_text, parse_action
from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import EnvFailure, UsageError, unknown
from mtrl.files.records import Record, json_records
from mtrl.rollouts.tasks import Order, Stream
from mtrl.runs.episodes import best_episodes
from mtrl.text import answer_words
from mtrl.types import Message, Task

_log = logging.getLogger("mtrl")
_STAND_INS = 3
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "observation": "tool"},
}


class Demonstrations:
    """An endless, seeded sequence of chats, none of them about a held-out task."""

    def __init__(
        self, env: gym.Env[Any, Any], held_out: Sequence[Task], source: str | None, seed: int
    ):
        self._env, self._seed = env, seed
        self._chats = None
        kinds = [task.kind for task in cast(ChatEnv, env.unwrapped).tasks]
        if source is not None:
            chats = list(_read(Path(source).expanduser()))
            questions = {tuple(answer_words(task.question)) for task in held_out}
            self._chats = [chat for chat in chats if _question(chat) not in questions]
            if not self._chats:
                raise UsageError(f"{source}: every chat asks a held-out question")
            if left_out := len(chats) - len(self._chats):
                _log.warning("Left out %d chats that ask a held-out question.", left_out)
            kinds = [""] * len(self._chats)
        self._order = Order(kinds, [seed, Stream.DEMONSTRATIONS])
        self.distinct = len(kinds)

    def take(self, start: int, count: int) -> list[list[Message]]:
        indices = self._order.take(start, count)
        if self._chats is not None:
            return [self._chats[index] for index in indices]
        return [self._demonstrate(index) for index in indices]

    def _demonstrate(self, task: int) -> list[Message]:
        """Where the environment fails on a task, the next one stands in."""
        for offset in range(_STAND_INS):
            with suppress(EnvFailure):
                return demonstration(self._env, (task + offset) % self.distinct, self._seed)
        return demonstration(self._env, (task + _STAND_INS) % self.distinct, self._seed)


def demonstration(env: gym.Env[Any, Any], task: int, seed: int = 0) -> list[Message]:
    """Where the chat is rewritten or has several roles, it is one of its contexts, at random.

    The turns that this context did not see being made have a `weight` of 0.
    """
    chat, info = env.reset(seed=seed + task, options={"task": task})
    contexts: list[list[Message]] = []
    latest: dict[str, list[Message]] = {}
    while "success" not in info:
        role, action = info.get("role", ""), env.get_wrapper_attr("demonstrate")()
        known = latest.get(role, [])
        if not known or _unweighted(known) != chat[: len(known)]:
            known = [m | {"weight": 0} if m["role"] == "assistant" else m for m in chat]
            contexts.append(known)
            latest[role] = known
        known += chat[len(known) :]
        chat, _, _, _, info = env.step(action)
        known += info.get("new_messages", chat[len(known) :])[:1]
    if len(contexts) == 1 and "new_messages" not in info:
        return list(chat)
    # Each kind of action is as likely, or a long episode's answer would hardly ever be shown.
    by_ending: dict[tuple[str, ...], list[list[Message]]] = defaultdict(list)
    for context in contexts:
        by_ending[tuple(call.name for call in parse_action(context[-1]).calls)].append(context)
    rng = random.Random(f"{seed} {task}")
    return rng.choice(rng.choice(list(by_ending.values())))


def _unweighted(chat: list[Message]) -> list[Message]:
    return [{key: value for key, value in message.items() if key != "weight"} for message in chat]


def _read(path: Path) -> Iterable[list[Message]]:
    if path.is_dir():
        return (episode.messages for episode in best_episodes(path))
    return read_chats(path)


def _question(chat: list[Message]) -> tuple[str, ...]:
    asked = (message_text(message) for message in chat if message["role"] == "user")
    return tuple(answer_words(next(asked, "")))


def read_chats(path: Path) -> Iterator[list[Message]]:
    empty = True
    for record in json_records(path):
        chat = [_message(entry) for entry in _entries(record)]
        roles = [message["role"] for message in chat]
        if "assistant" not in roles or roles[0] == "assistant":
            raise record.error("a chat needs a prompt, and then an assistant message to learn from")
        empty = False
        yield chat
    if empty:
        raise UsageError(f"{path}: holds no chats")


def _entries(record: Record) -> list[Record]:
    if isinstance(record.value, list):
        record = Record(record.where, {"messages": record.value})
    for name in ("messages", "conversations"):
        if record.get(name) is not None:
            return record.children(name)
    entries = []
    for name, role in (("prompt", "user"), ("completion", "assistant")):
        value = record.get(name)
        if value is None:
            raise record.error('expected "messages", or "prompt" and "completion"')
        single = Record(record.where, {"role": role, "content": value})
        entries += record.children(name) if isinstance(value, list) else [single]
    return entries


def _message(entry: Record) -> Message:
    role = entry.text("role", "from").lower()
    if role not in _ROLES:
        raise entry.error(unknown("role", role, _ROLES))
    content = entry.get("content", "value")
    if not isinstance(content, str | list):
        content = entry.as_text(content, "content")
    extras = {name: entry.get(name) for name in ("tool_calls", "reasoning_content")}
    message = {"role": _ROLES[role], "content": content} | {k: v for k, v in extras.items() if v}
    if "tool_calls" in message and (problem := parse_action(message).error):
        raise entry.error(problem)
    return message
