"""What writes a role's turns. Here that is a sampler with its renderer, working in token ids."""

import hashlib
import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from mtrl.chat.actions import (
    as_message,
    call_ids,
    closes_an_action,
    has_overrun,
    is_thinking,
    message_key,
    message_text,
    parse_action,
)
from mtrl.chat.growing import GrowingMap
from mtrl.chat.renderers.base import TAIL_TOKENS, Renderer
from mtrl.errors import UsageError
from mtrl.files.journal import Journal
from mtrl.rollouts.limits import TokenBudget
from mtrl.runtime.launcher import ALONE
from mtrl.sampling.sampler import Completion, Sampler, SamplingParams
from mtrl.types import Episode, Message, Tools, Turn, TurnStop, context_ids


@dataclass(eq=False)
class Chat:
    """One role's side of an episode."""

    episode: Episode
    seed: np.random.SeedSequence
    messages: list[Message] = field(default_factory=list)
    """What it was shown for its latest turn."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    context_tokens: int = 0
    steps: list[int | None] = field(default_factory=list)
    """For each turn, the environment's steps up to it; None if it took none, as a summary."""
    sent_back: dict[str, Message] = field(default_factory=dict)
    """Behind a chat API: the server's own message for each of its turns."""

    request: Mapping[str, Any] | None = None
    """An outside agent's limits on the turn in hand. Such an agent may go on from any turn."""
    turn_after: dict[bytes, int] = field(default_factory=dict)
    """For an outside agent: each turn, by the digest of the chat that ends with it."""
    continued: int = 0
    """The turns that went on from an earlier one."""
    as_sent: GrowingMap[tuple[Message, Message]] = field(default_factory=GrowingMap)
    _keys: GrowingMap[bytes] = field(default_factory=GrowingMap)

    def parent_in(self, messages: list[Message]) -> tuple[int, list[Message]] | None:
        """The turn that `messages` go on from, and their part from that turn on."""
        if self.request is None:
            added = self._added_in(messages)
            return (len(self.episode.turns) - 1, added) if added else None
        for place, digest in self._digests_from_the_end(messages):
            if digest in self.turn_after:
                return self.turn_after[digest], messages[place:]
        return None

    def note_the_reply(self, said: Message) -> None:
        """`said` is its latest turn, as the agent was given it."""
        _, digest = next(self._digests_from_the_end([*self.messages, said]))
        self.turn_after[digest] = len(self.episode.turns) - 1

    def _digests_from_the_end(self, messages: list[Message]) -> Iterator[tuple[int, bytes]]:
        """Of the chat up to each of the assistant's messages."""
        tools = json.dumps(self.tools, sort_keys=True).encode()
        keys = self._keys.of(messages, lambda own: hashlib.sha1(message_key(own).encode()).digest())
        for place in reversed(range(len(messages))):
            if messages[place]["role"] == "assistant":
                yield place, hashlib.sha256(tools + b"".join(keys[: place + 1])).digest()

    def _added_in(self, messages: list[Message]) -> list[Message] | None:
        """Its latest turn and what follows; or None if `messages` do not go on from there."""
        known, added = messages[: len(self.messages)], messages[len(self.messages) :]
        extends = known == self.messages and added and added[0]["role"] == "assistant"
        return added if extends and self.episode.turns else None


@dataclass(frozen=True)
class Reply:
    action: str | Message | None
    """None if the context had no room for the turn."""
    read: int = 0
    written: int = 0


class Actor(ABC):
    @abstractmethod
    def prompt(self, chat: Chat, messages: list[Message]) -> Turn:
        """The turn that would answer `messages`, with nothing sampled yet."""

    @abstractmethod
    async def write(
        self, chat: Chat, turn: Turn, room: TokenBudget, journal: Journal | None
    ) -> Reply:
        """Fill in the turn: from the journal if it holds one, and otherwise from the model."""

    @abstractmethod
    def shown(self, messages: list[Message], tools: Tools) -> list[Message]:
        """An environment's chat in the words that the model is given."""

    def written(self, chat: Chat, turn: Turn, action: str) -> list[int]:
        """The ids that it would have sampled for that action."""
        raise UsageError("an expert's turns need token ids, which a chat API does not give")

    def take_over(self, chat: Chat, turn: Turn, action: str) -> Reply:
        """Fill in the turn with another's action. It is context, and carries no loss."""
        turn.ids, turn.text, turn.copied = self.written(chat, turn, action), action, True
        turn.logprobs = [0.0] * len(turn.ids)
        chat.context_tokens = len(context_ids(chat.episode.turns, turn)) + len(turn.ids)
        return Reply(action)

    def release(self, chat: Chat) -> None:  # noqa: B027 (most keep nothing)
        """No turn will continue this chat."""


class Inference(ABC):
    """Where the policies are sampled: in this process, on a server, or behind a chat API."""

    is_remote: ClassVar[bool] = False
    """The first rank then plays every episode, and log-probs come from another engine."""
    always_threads: ClassVar[bool] = False
    """Whether environments run in threads even if their tools are not slow."""
    ranks = ALONE
    repeatable = False
    """The same calls give the same bits, and so the calls must not depend on timing."""
    contexts: tuple[int | None, ...] = ()
    """The most tokens that each model, and their server, take."""
    can_run_ahead = False
    digests: Mapping[str, str] = {}
    """Of each role's weights, where they are at hand."""

    def sync(self, version: int | None) -> None:  # noqa: B027 (some have no weights to take)
        """Later batches take the weights as they are now. Every rank calls it."""

    @abstractmethod
    def actors(self, temperature: float) -> AbstractContextManager[Mapping[str, Actor]]:
        """One for each role, good for one batch."""


@dataclass
class TokenActor(Actor):
    renderer: Renderer
    sampler: Sampler
    temperature: float

    def prompt(self, chat: Chat, messages: list[Message]) -> Turn:
        if (found := chat.parent_in(messages)) is None:
            return Turn(self.renderer.prompt(messages, chat.tools), new_context=True)
        (number, added), turns = found, chat.episode.turns
        parent, bridge = turns[number], self.renderer.bridge(turns[number].ids, added)
        if parent is turns[-1]:
            return Turn(bridge)
        # A fork. The prefix tree finds what it shares with the earlier context.
        return Turn(context_ids(turns[:number], parent) + parent.spoken + bridge, new_context=True)

    def shown(self, messages: list[Message], tools: Tools) -> list[Message]:
        return self.renderer.shown(messages, tools)

    def written(self, chat: Chat, turn: Turn, action: str) -> list[int]:
        parsed = parse_action(action)
        said = as_message(parsed, call_ids(parsed, len(chat.episode.turns)))
        return self.renderer.written(turn.prompt_ids, [*chat.messages[-1:], said], 1)

    async def write(
        self, chat: Chat, turn: Turn, room: TokenBudget, journal: Journal | None
    ) -> Reply:
        if turn.new_context:
            self.release(chat)
            [chat.seed] = chat.seed.spawn(1)
        writer = _TurnWriter(turn, self.renderer, room)
        if room.left <= 0:
            return Reply(None)
        recalled = journal and journal.recall("turn")
        turn.prompt_ids = (recalled or {}).get("prompt_ids", turn.prompt_ids)
        context = context_ids(chat.episode.turns, turn)
        while not writer.has_ended:
            stops = self.renderer.end_ids, writer.take
            params = SamplingParams(writer.max_tokens, self.temperature, *stops, chat.seed, chat)
            if journal and recalled:
                completion = _replayed(recalled, turn, params, journal)
            else:
                completion = await self.sampler.sample(context + turn.spoken, params)
            turn.logprobs += completion.logprobs
            turn.version = completion.version
        if journal and not recalled:
            entry = {"ids": turn.ids, "logprobs": turn.logprobs, "policy": turn.version}
            if turn.new_context and "strftime_now" in self.renderer.template:  # it prints the date
                entry["prompt_ids"] = turn.prompt_ids
            journal.write("turn", entry | {"prompt": _checksum(turn.prompt_ids)})
        chat.context_tokens = len(context) + len(turn.spoken)
        action = self.renderer.parse(turn, chat.tools)
        turn.text = action if isinstance(action, str) else message_text(action)
        return Reply(action, len(turn.prompt_ids), len(turn.ids))

    def release(self, chat: Chat) -> None:
        self.sampler.release(chat)


class _TurnWriter:
    """Takes a turn's tokens as they come. It says when to stop, and closes a spent thought."""

    def __init__(self, turn: Turn, renderer: Renderer, room: TokenBudget):
        self._turn, self._renderer, self._room = turn, renderer, room
        self.has_ended, self.max_tokens = False, 0
        self._spoken: list[int] = []
        self._counted = 0  # the tokens that have been taken off its room
        self._is_thinking = room.thinking is not None and renderer.opens_thinking(turn.prompt_ids)
        self._has_acted = False
        self._enforce_the_budget()

    def take(self, token: int) -> bool:
        """Whether sampling must stop: at the turn's end, or to go on after forced tokens."""
        turn = self._turn
        turn.ids.append(token)
        self._spoken.append(token)
        is_plain = self._room.thinking is None and not (self._has_acted or self._room.stop)
        if is_plain and self.max_tokens > 1 and self._renderer.is_ordinary(token):
            self.max_tokens -= 1  # the usual case, for which a GPU waits at every step
            return False
        turn.thinking_tokens += self._is_thinking
        new, self._counted = len(turn.ids) - self._counted, len(turn.ids)
        for limit in self._room.tokens:
            self._room.tokens[limit] -= 0 if self._is_thinking and limit == "turn_tokens" else new
        stop = self._stop_reason()
        forced = not stop and self._enforce_the_budget()
        if stop or self._room.left <= 0:
            turn.stop, self.has_ended = stop or "token_limit", True
        return self.has_ended or forced

    def _stop_reason(self) -> TurnStop | None:
        renderer, spoken, turn = self._renderer, self._spoken, self._turn
        if spoken[-1] in renderer.end_ids:
            return "end_of_turn"
        if stops := self._room.stop:  # a token holds at least one byte
            tail = renderer.decode(spoken[-max(len(stop.encode()) for stop in stops) - 1 :])
            if any(stop in tail for stop in stops):
                said = renderer.thought.after_the_thought(renderer.text(turn))
                if any(stop in said for stop in stops):
                    return "action_closed"
        if not renderer.is_ordinary(spoken[-1]):
            # Reading the whole turn at every token would make a long thought quadratic.
            tail, thought = renderer.decode(spoken[-TAIL_TOKENS:]), renderer.thought
            in_tags = renderer.tool_format == "tags"  # a model's own format ends its turns itself
            if self._room.thinking is not None and (
                thought.open_tag in tail or thought.close_tag in tail
            ):
                self._is_thinking = (is_thinking if in_tags else thought.is_open_in)(
                    renderer.text(turn)
                )
            self._has_acted = self._has_acted or (in_tags and closes_an_action(tail))
        return "action_closed" if self._has_acted and has_overrun(renderer.text(turn)) else None

    def _enforce_the_budget(self) -> bool:
        """Whether tokens were forced. They are only if one more can be sampled after them."""
        room, closing = self._room, self._renderer.end_of_thinking
        thinking_left = (room.thinking or 0) - self._turn.thinking_tokens
        is_due = self._is_thinking and thinking_left <= 0
        if is_due and "context_tokens" in room.tokens:
            room.tokens["context_tokens"] -= len(closing)
        if forced := is_due and room.left > 0:
            self._turn.forced.append((len(self._turn.ids), list(closing)))
            self._spoken += closing
            self._is_thinking = False
        self.max_tokens = min(
            left + thinking_left * (limit == "turn_tokens") for limit, left in room.tokens.items()
        )
        return forced


def _replayed(entry: Any, turn: Turn, params: SamplingParams, journal: Journal) -> Completion:
    draws = list(zip(entry["ids"], entry["logprobs"], strict=True))[len(turn.ids) :]
    if not draws or entry["prompt"] != _checksum(turn.prompt_ids):
        raise journal.mismatch()
    completion = Completion(entry["policy"])
    completion.extend(draws, params)
    return completion


def _checksum(ids: list[int]) -> int:
    return zlib.crc32(repr(ids).encode())
