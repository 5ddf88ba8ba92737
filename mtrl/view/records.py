"""The lines of an episode log, and how a role's segments join into one conversation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from mtrl.chat.actions import message_text
from mtrl.runs.contexts import split_by_turn
from mtrl.runs.migrations import UNNUMBERED
from mtrl.types import Episode, Message, Turn
from mtrl.view.logs import parse_line


@dataclass(slots=True)
class EpisodeRecord(Episode):
    phase: str = ""
    step: int | None = None
    version: Literal[1] = 1
    member: int = UNNUMBERED
    line: int = 0


_RECORD = TypeAdapter(EpisodeRecord)


def parse_episode(line: bytes, number: int) -> EpisodeRecord:
    try:
        record = _RECORD.validate_json(line)
    except ValidationError:  # the slower parser takes more, and its errors say more
        record = _RECORD.validate_python(parse_line(line))
    requests = (turn.request for turn in record.turns if turn.request)
    if not all(isinstance(m.get("role"), str) for m in chain(record.messages, *requests)):
        raise ValueError("messages: one has no role")
    record.line = number
    return record


@dataclass
class LoggedTurn:
    number: int
    """From 0, among its role's turns in the whole episode."""
    turn: Turn
    step: int | None
    messages: list[Message] = field(default_factory=list)
    """The turn's own, and then those that answered it. None, if the environment failed on it."""


@dataclass
class Side:
    """One role's part in an episode, with its segments joined."""

    opening: list[Message]
    turns: list[LoggedTurn]
    last: EpisodeRecord
    """It holds the outcome."""

    @classmethod
    def of(cls, segments: Sequence[EpisodeRecord]) -> "Side":
        turns: dict[int, LoggedTurn] = {}
        opening, upcoming = split_by_turn(segments[0])[0], None
        for segment in segments:
            for number, turn in enumerate(segment.turns, segment.first_turn):
                if upcoming and number == segment.first_turn and number - 1 in turns:
                    # A segment's first turn is stored with its whole past, as if it began anew.
                    turn = replace(
                        turn, prompt_ids=upcoming.prompt_ids, new_context=upcoming.new_context
                    )
                turns[number] = LoggedTurn(number, turn, segment.step)
            upcoming, runs = segment.next_turn, split_by_turn(segment)[1]
            first = 0 if _repeats_its_past(segment, runs) else segment.first_turn
            for number, messages in enumerate(runs, first):
                if number in turns:
                    turns[number].messages = messages
        return cls(opening, list(turns.values()), segments[-1])

    def is_the_experts(self, logged: LoggedTurn) -> bool:
        return logged.number < self.last.expert_turns

    def as_episode(self) -> Episode:
        """As it would have been recorded in one piece."""
        turns = [logged.turn for logged in self.turns]
        messages = [*self.opening, *chain(*(logged.messages for logged in self.turns))]
        return replace(self.last, turns=turns, messages=messages, first_turn=0)


def _repeats_its_past(segment: EpisodeRecord, runs: list[list[Message]]) -> bool:
    """A later segment's messages are the whole chat, or only the opening and its own turns."""
    if segment.failure and segment.first_turn == 1 and runs and len(runs) == len(segment.turns):
        # The turn on which it failed may have no message, so the count does not tell.
        return message_text(runs[0][0]) != segment.turns[0].text
    return len(runs) > len(segment.turns)
