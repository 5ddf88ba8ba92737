"""What writes a role's turns. Here that is a sampler with its renderer, working in token ids."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

from mtrl.chat.actions import as_message, call_ids, message_text, parse_action
from mtrl.chat.grammars.demands import demands_of
from mtrl.chat.grammars.lark import grammar_for
from mtrl.chat.renderers.base import TAIL_TOKENS, Renderer
from mtrl.errors import UsageError
from mtrl.files.journal import Journal
from mtrl.rollouts.limits import TokenBudget
from mtrl.rollouts.role_chat import Chat
from mtrl.runtime.launcher import ALONE
from mtrl.sampling.sampler import Completion, Sampler, SamplingParams, StopRules, TurnWriter
from mtrl.types import Message, Tools, Turn, context_ids


@dataclass(frozen=True)
class Reply:
    action: str | Message | None
    """None if the context had no room for the turn."""
    read: int = 0
    written: int = 0


class Actor(ABC):
    is_a_chat_api: ClassVar[bool] = False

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
    def actors(self) -> AbstractContextManager[Mapping[str, Actor]]:
        """One for each role, good for one batch."""


@dataclass
class TokenActor(Actor):
    renderer: Renderer
    sampler: Sampler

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
        rules = StopRules(room.tokens, room.thinking, [*room.stop], turn.prompt_ids[-TAIL_TOKENS:])
        writer = TurnWriter(rules, self.renderer, turn)
        room.tokens = writer.budgets  # so that the caller can tell which one ran out
        if not writer.has_room:
            return Reply(None)
        recalled = journal and journal.recall("turn")
        turn.prompt_ids = (recalled or {}).get("prompt_ids", turn.prompt_ids)
        context = context_ids(chat.episode.turns, turn)
        turn.grammar = self._grammar(chat, context)
        while not writer.has_ended:
            if journal and recalled:
                completion = _replayed(recalled, turn, journal)
            else:
                params = self._params(chat, writer.max_tokens, replace(rules, sampled=[*turn.ids]))
                params = replace(params, grammar=turn.grammar, begun=len(turn.spoken))
                completion = await self.sampler.sample(context + turn.spoken, params)
            for token, logprob in zip(completion.ids, completion.logprobs, strict=True):
                turn.logprobs.append(logprob)
                if writer.take(token):
                    break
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
        self.sampler.release(chat.cache_key)

    def _grammar(self, chat: Chat, context: list[int]) -> str | None:
        if not (demands := demands_of(chat.request or {}, chat.tools)):
            return None
        after_results = bool(chat.messages) and chat.messages[-1]["role"] == "tool"
        is_open = self.renderer.opens_thinking(context)
        return grammar_for(demands, self.renderer, is_open, after_results)

    def _params(self, chat: Chat, max_tokens: int, rules: StopRules) -> SamplingParams:
        seed, stream = cast(list[int], chat.seed.entropy), tuple(chat.seed.spawn_key)
        ends = frozenset(self.renderer.end_ids)
        return SamplingParams(
            max_tokens, chat.temperature, ends, rules, seed, stream, chat.cache_key
        )


def _replayed(entry: Any, turn: Turn, journal: Journal) -> Completion:
    known = len(turn.ids)
    if len(entry["ids"]) <= known or entry["prompt"] != _checksum(turn.prompt_ids):
        raise journal.mismatch()
    return Completion(entry["policy"], entry["ids"][known:], entry["logprobs"][known:])


def _checksum(ids: list[int]) -> int:
    return zlib.crc32(repr(ids).encode())
