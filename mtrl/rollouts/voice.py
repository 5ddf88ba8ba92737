"""One role's side of an episode: what it has seen, in messages and in tokens, and its record."""

import numpy as np

from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.sampler import Context
from mtrl.types import Episode, Message, Turn


class Voice:
    def __init__(self, episode: Episode, chat: ChatEncoder, rng: np.random.Generator):
        self.episode, self.chat = episode, chat
        self.context = Context([], rng, role=episode.role)
        self.seen: list[Message] = []
        """The observation of its latest turn."""
        self.steps: list[int | None] = []
        """For each turn, the environment's steps up to it; None if it took none, as a summary."""

    def turn_for(self, chat: list[Message]) -> Turn:
        """It goes on from the tokens so far, unless the chat was rewritten."""
        before, self.seen = self.seen, chat
        added = chat[len(before) :]
        extends = chat[: len(before)] == before and added and added[0]["role"] == "assistant"
        if extends and self.episode.turns:
            return Turn(self.chat.seam(self.episode.turns[-1].ids, added[1:]))
        return Turn(self.chat.prompt(chat), new_context=True)

    def enter(self, turn: Turn) -> None:
        if turn.new_context:
            self.context.in_use = False
            self.context = Context([], self.context.rng.spawn(1)[0], role=self.episode.role)
        self.context.ids += turn.prompt_ids

    def next_segment(self) -> Turn:
        """A new record, and its first turn, which holds all the context that it is sampled in."""
        last, self.steps = self.episode, []
        assert last.next_turn is not None
        self.episode = Episode(last.task_id, last.group, last.kind, messages=last.messages[:2])
        self.episode.first_turn = last.first_turn + len(last.turns)
        past = [] if last.next_turn.new_context else self.context.ids
        return Turn(past + last.next_turn.prompt_ids, new_context=True)
