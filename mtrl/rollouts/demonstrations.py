"""Chats to imitate: from the environment's expert, a file, or a run's best episodes."""

import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import gymnasium as gym

from mtrl.chat.actions import content_text, message_key, message_text, parse_action
from mtrl.chat.chat_files import read_chats
from mtrl.chat.reading import arranged
from mtrl.chat.renderers.tags import in_tags, without_lessons
from mtrl.config.commands import ModelConfig, RunKeys
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.errors import EnvFailure, UsageError, named, warn_once
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.session import LEAST_SECONDS_FOR_A_CALL
from mtrl.rollouts.tasks import Interleaving, Order, Stream
from mtrl.runs.contexts import chats_of
from mtrl.runs.episodes import best_episodes
from mtrl.runtime.background import Abandoned, Worker
from mtrl.text import keys_of_beginnings, question_key
from mtrl.types import Conversation, Message, Task, Tools

_STAND_INS = 15
_LEAST_OPENINGS = 1 / 16  # of the contexts that are drawn


class Demonstrations:
    """An endless, seeded sequence of chats, none of them about a held-out task."""

    def __init__(
        self,
        env: gym.Env[Any, Any],
        held_out: Sequence[Task],
        source: str | None,
        seed: int,
        set_aside: Collection[int] = (),
        seconds: float | None = None,
        most: int | None = None,
        tools: Tools = (),
    ):
        """`set_aside` are those of the environment's own tasks that are kept for validation."""
        self.parts = [self]
        self._env, self._seed, self._chats, self._seconds = env, seed, None, seconds
        tasks = cast(ChatEnv, env.unwrapped).tasks
        kinds = [task.kind for task in tasks]
        contexts = [] if source or most else [task.shared_context for task in tasks]
        self.questions: set[bytes] = set()
        """The keys of the tasks that a file's or a run's chats answer."""
        self.tools = tools or cast(ChatEnv, env.unwrapped).tool_schemas()
        if source is not None:
            chats, self._chats = list(_read(Path(source).expanduser(), self.tools)), []
            unseen = {key for task in held_out for key in _keys_of_a_task(task)}
            for chat in chats:
                if not (keys := _keys_of_a_chat(chat)) & unseen:
                    self._chats.append(chat)
                    self.questions |= keys
            if not self._chats:
                raise UsageError(f"{source}: every chat asks a held-out question")
            if left_out := len(chats) - len(self._chats):
                warn_once(f"Warning: left out {left_out:,} chats that ask a held-out question.")
            kinds = [""] * len(self._chats)
        seeds = [seed, Stream.DEMONSTRATIONS]
        self._order = Order(kinds, seeds, () if source else set_aside, contexts)
        self.distinct = min(len(self._order.items), most or len(kinds))
        self._few = self._order.take(0, self.distinct) if most else []

    def may_ask_the_expert(self, task: int) -> bool:
        return self._chats is None and (not self._few or task in self._few)

    def stored_for(self, task: Task) -> Conversation | None:
        """A chat of the file or the run that asks the task's question."""
        found = [self._by_question[key] for key in _keys_of_a_task(task) & self._by_question.keys()]
        if not (found and self._chats):
            return None
        chat = self._as_a_plain_chat(self._chats[min(found)])
        return Conversation(in_tags(chat, chat.tools), chat.tools)

    @cached_property
    def _by_question(self) -> dict[bytes, int]:
        if self._chats is None:
            return {}
        usable = self._few or range(len(self._chats))
        return {key: index for index in usable for key in _keys_of_a_chat(self._chats[index])}

    def tasks_at(self, start: int, count: int) -> list[tuple[int, int]]:
        """What the expert would demonstrate at those places, as numbers of a part and its task."""
        return [(0, task) for task, _ in self._picks(start, count)]

    def take(self, start: int, count: int) -> list[Conversation]:
        picks = self._picks(start, count)
        if self._chats is not None:
            chats = [self._as_a_plain_chat(self._chats[index]) for index, _ in picks]
        else:
            chats = [self._demonstrate_in_time(*pick) for pick in picks]
        return [Conversation(in_tags(chat, chat.tools), chat.tools) for chat in chats]

    @cached_property
    def repeats_differ(self) -> bool:
        """Whether the episodes of `max_demos` have several contexts, which repeats draw from."""
        count = len(self._few)
        return self.take(0, count) != self.take(count, count)

    def _picks(self, start: int, count: int) -> list[tuple[int, int]]:
        """Each with how often it has come before, if it is one of a few."""
        if not self._few:
            return [(index, 0) for index in self._order.take(start, count)]
        places = (divmod(place, len(self._few)) for place in range(start, start + count))
        return [(self._few[place], repeat) for repeat, place in places]

    def _demonstrate_in_time(self, task: int, repeat: int) -> Conversation:
        if self._seconds is None:
            return self._demonstrate(task, repeat)
        try:
            seconds = max(self._seconds, LEAST_SECONDS_FOR_A_CALL)
            return Worker().call(partial(self._demonstrate, task, repeat), seconds)
        except Abandoned:
            raise EnvFailure("a demonstration took longer than max_episode_seconds") from None

    def _as_a_plain_chat(self, chat: Conversation) -> Conversation:
        """A stored chat may hold lessons in tags, which are for the renderer to add.

        If it makes calls and names no tools, it has those of the environment that its lessons
        show, or without lessons all of them.
        """
        tools = chat.tools
        if not tools and any(parse_action(m).calls for m in chat if m["role"] == "assistant"):
            opening = without_lessons(chat[:1], ())
            shown = [tool for tool in self.tools if without_lessons(opening, [tool]) != opening]
            tools = shown or self.tools
        return Conversation(without_lessons(chat, tools), tools)

    def _demonstrate(self, task: int, repeat: int) -> Conversation:
        """Where the environment fails on a task, the next one stands in."""
        every, index = self._order.items, bisect_left(self._order.items, task)
        causes: list[str] = []
        for task in (every[(index + n) % len(every)] for n in range(_STAND_INS + 1)):
            try:
                chat = demonstration(self._env, task, self._seed, repeat)
            except UsageError:
                raise
            except Exception as error:
                causes.append(str(error) if isinstance(error, EnvFailure) else named(error))
                continue
            for cause in causes[:1]:
                warn_once(f"Warning: a task has no demonstration: {cause}")
            return chat
        raise EnvFailure(f"the expert's episodes all fail: {causes[0]}")


class MixedDemonstrations:
    """Those of a mixture's experts, by share."""

    def __init__(self, parts: Sequence[Demonstrations], shares: Sequence[float]):
        self.parts, self._interleaving = parts, Interleaving(shares)
        self.distinct, self.questions = sum(part.distinct for part in parts), set[bytes]()

    def tasks_at(self, start: int, count: int) -> list[tuple[int, int]]:
        places = self._interleaving.take(start, count)
        return [(part, self.parts[part].tasks_at(index, 1)[0][1]) for part, index in places]

    def take(self, start: int, count: int) -> list[Conversation]:
        places = self._interleaving.take(start, count)
        return [self.parts[part].take(index, 1)[0] for part, index in places]


Demos = Demonstrations | MixedDemonstrations


def demonstrations_of(
    envs: EnvPool,
    held_out: Sequence[Task],
    config: ModelConfig,
    seed: int,
    set_aside: Collection[int] = (),
) -> Demos:
    if most := getattr(config, "max_demos", None):  # they are the same few in every run and stage
        seed = cast(RunKeys, config).start_seed
    if source := getattr(config, "demos", None):
        unseen = [*held_out, *(envs.tasks[number] for number in set_aside)]
        tools = [tool for member in envs.members for tool in member.env.tool_schemas()]
        return Demonstrations(envs.wrapped, unseen, source, seed, most=most, tools=tools)
    shares = [member.share for member in envs.members]
    parts = [
        Demonstrations(
            member.wrapped,
            held_out,
            None,
            seed,
            member.own_numbers(set_aside),
            member.limits.get("max_episode_seconds", config.max_episode_seconds),
            most and max(1, int(most * member.share / sum(shares))),
        )
        for member in envs.members
    ]
    return MixedDemonstrations(parts, shares) if len(parts) > 1 else parts[0]


def demonstration(
    env: gym.Env[Any, Any], task: int, seed: int = 0, repeat: int = 0
) -> Conversation:
    """Where the chat is rewritten or has several roles, it is one of its contexts, at random.

    The turns that this context did not see being made have a `weight` of 0. Each `repeat` is
    the same episode, with a draw of its own.
    """
    try:
        return _demonstration(env, task, seed, repeat)
    finally:  # an episode that the expert gave up may hold a server's only session
        cast(ChatEnv, env.unwrapped).abandon_episode()


def _demonstration(env: gym.Env[Any, Any], task: int, seed: int, repeat: int) -> Conversation:
    chat, info = env.reset(seed=seed + task, options={"task": task})
    contexts: list[Conversation] = []
    latest: dict[str, Conversation] = {}
    tools: dict[str, Tools] = {}
    opening, has_ended = len(chat), False
    while not has_ended:
        role, action = info.get("role", ""), env.get_wrapper_attr("demonstrate")()
        known, tools[role] = latest.get(role), info.get("tools", tools.get(role, ()))
        if not known or not _continues(chat, known):
            seen = (m | {"weight": 0} if m["role"] == "assistant" else m for m in chat)
            contexts.append(known := Conversation(seen, tools[role]))
            latest[role] = known
        known += chat[len(known) :]
        chat, _, terminated, truncated, info = env.step(action)
        has_ended = terminated or truncated
        known += info.get("new_messages", chat[len(known) :])[:1]
    if len(contexts) == 1 and "new_messages" not in info:
        return Conversation([*contexts[0][:opening], *chat[opening:]], contexts[0].tools)
    # Each kind of action is as likely, or a long episode's answer would hardly ever be shown.
    by_ending: dict[tuple[str, ...], list[Conversation]] = defaultdict(list)
    for context in contexts:
        by_ending[tuple(call.name for call in parse_action(context[-1]).calls)].append(context)
    rng = random.Random(f"{seed} {task} {repeat}" if repeat else f"{seed} {task}")
    drawn = rng.choice(rng.choice(list(by_ending.values())))
    # Only the opening has no earlier turn to copy the form from, and every episode must pass it.
    is_long = len(contexts) > 1 / _LEAST_OPENINGS
    return contexts[0] if is_long and rng.random() < _LEAST_OPENINGS else drawn


def _continues(chat: list[Message], known: list[Message]) -> bool:
    """Only a message that differs is parsed, since an agent may have spelled it another way."""
    return len(chat) >= len(known) and all(
        new == old or message_key(new) == message_key(old)
        for new, old in zip(chat, known, strict=False)
    )


def _read(path: Path, tools: Tools) -> Iterable[Conversation]:
    if path.is_dir():
        return (chat for episode in best_episodes(path) for chat in chats_of(episode))
    return read_chats(path, tools)


def _keys_of_a_task(task: Task) -> set[bytes]:
    whole_chat = Task("", messages=arranged(task.messages)).question
    return {question_key(task.question), question_key(whole_chat or task.question)}


def _keys_of_a_chat(chat: list[Message]) -> set[bytes]:
    """A task may be its first question, or the chat up to any of its turns."""
    asked = (message_text(message) for message in chat if message["role"] == "user")
    said = [message for message in chat if message["role"] != "system"]
    beginnings = keys_of_beginnings(content_text(message.get("content")) for message in said)
    answered = zip(beginnings, said[1:], strict=False)
    keys = {key for key, following in answered if following["role"] == "assistant"}
    return keys | {question_key(next(asked, ""))}
