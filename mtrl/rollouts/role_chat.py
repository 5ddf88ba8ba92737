"""One role's side of an episode: what it was shown, its turns, and those it has handed over."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

import numpy as np

from mtrl.chat.actions import message_key
from mtrl.chat.growing import GrowingMap
from mtrl.types import Episode, Message, Turn, context_ids


@dataclass(eq=False)
class Chat:
    episode: Episode
    seed: np.random.SeedSequence
    temperature: float = 1.0
    messages: list[Message] = field(default_factory=list)
    """What it was shown for its latest turn."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    context_tokens: int = 0
    steps: list[int | None] = field(default_factory=list)
    """For each turn, the environment's steps up to it; None if it took none, as a summary."""
    handed_over: int = 0
    """The turns that earlier segments held."""
    sent_back: dict[str, Message] = field(default_factory=dict)
    """Behind a chat API: the server's own message for each of its turns."""

    request: Mapping[str, Any] | None = None
    """An outside agent's limits on the turn in hand. Such an agent may go on from any turn."""
    turn_after: dict[bytes, int] = field(default_factory=dict)
    """For an outside agent: each turn, by the digest of the chat that ends with it."""
    continued: int = 0
    """The turns that went on from an earlier one."""
    as_sent: GrowingMap[tuple[Message, Message]] = field(default_factory=GrowingMap)
    cache_key: str = field(default_factory=lambda: uuid4().hex, init=False)
    """It names the sampler's KV cache. A copy of the chat gets a new one."""
    _keys: GrowingMap[bytes] = field(default_factory=GrowingMap)

    def copy(self) -> "Chat":
        """For a branch, which has handed over none of the turns."""
        episode = replace(self.episode, turns=list(self.episode.turns), metrics={}, next_turn=None)
        episode.late_rewards = deepcopy(episode.late_rewards)
        steps, turn_after = list(self.steps), dict(self.turn_after)
        return replace(self, episode=episode, steps=steps, handed_over=0, turn_after=turn_after)

    def next_segment(self, has_ended: bool) -> slice:
        """A turn belongs to a segment only once the state that follows it is known."""
        waits = not (has_ended or self.episode.next_turn)
        return slice(self.handed_over, len(self.episode.turns) - waits)

    def hand_over(self, span: slice, has_ended: bool) -> Episode:
        """A record of those turns. The first holds all the context that it was sampled in."""
        episode = self.episode
        turns = [replace(t, rewards=dict(t.rewards), verdicts={}) for t in episode.turns[span]]
        if span.start and turns:
            turns[0].prompt_ids = context_ids(episode.turns[: span.start], turns[0])
            turns[0].new_context = True
        record = replace(episode, turns=turns, first_turn=span.start, verdicts={}, tools=self.tools)
        if not has_ended:
            following = episode.next_turn or episode.turns[span.stop]
            record.ending, record.outcome = "segment", {}
            record.next_turn = Turn(following.prompt_ids, new_context=following.new_context)
        self.handed_over, episode.late_rewards = span.stop, {}
        return record

    def place_rewards(self, by_step: Mapping[int, Mapping[str, float]]) -> None:
        """An outside agent may reward a turn long after it was taken."""
        for step, parts in by_step.items():
            turn = self.episode.turns[number := self.steps.index(step + 1)]
            rewards = {**turn.rewards, **parts}  # a branch shares the old dict with its trunk
            if number < self.handed_over and rewards != turn.rewards:
                late = self.episode.late_rewards.setdefault(number, {})
                for name, value in parts.items():
                    late[name] = late.get(name, 0.0) + value - turn.rewards.get(name, 0.0)
            turn.rewards = rewards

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
        keys = self._keys.of(messages, lambda m: hashlib.sha1(message_key(m).encode()).digest())
        for place in reversed(range(len(messages))):
            if messages[place]["role"] == "assistant":
                yield place, hashlib.sha256(tools + b"".join(keys[: place + 1])).digest()

    def _added_in(self, messages: list[Message]) -> list[Message] | None:
        """Its latest turn and what follows; or None if `messages` do not go on from there."""
        known, added = messages[: len(self.messages)], messages[len(self.messages) :]
        extends = known == self.messages and added and added[0]["role"] == "assistant"
        return added if extends and self.episode.turns else None
