"""Chats to imitate: from the environment's expert, a file, or a run's best episodes."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from mtrl.actions import message_text
from mtrl.envs.chat_env import ChatEnv
from mtrl.errors import EnvFailure, UsageError
from mtrl.runs.episodes import best_episodes
from mtrl.text import answer_words
from mtrl.trainers.chat_files import read_chats
from mtrl.trainers.seeds import Stream
from mtrl.trainers.task_order import Order
from mtrl.types import Message, Task

_log = logging.getLogger("mtrl")
_STAND_INS = 3


class Demonstrations:
    """An endless, seeded sequence of chats, none of them about a held-out task."""

    def __init__(self, env: ChatEnv, held_out: Sequence[Task], source: str | None, seed: int):
        self._env, self._seed = env, seed
        self._chats = None
        kinds = [task.kind for task in env.tasks]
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


def demonstration(env: ChatEnv, task: int, seed: int = 0) -> list[Message]:
    messages, _ = env.reset(seed=seed + task, options={"task": task})
    terminated = truncated = False
    while not (terminated or truncated):
        messages, _, terminated, truncated, _ = env.step(env.demonstrate())
    return messages


def _read(path: Path) -> Iterable[list[Message]]:
    if path.is_dir():
        return (episode.messages for episode in best_episodes(path))
    return read_chats(path)


def _question(chat: list[Message]) -> tuple[str, ...]:
    asked = (message_text(message) for message in chat if message["role"] == "user")
    return tuple(answer_words(next(asked, "")))
