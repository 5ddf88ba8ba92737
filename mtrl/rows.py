"""Turns as token sequences to train on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from mtrl.types import Episode, Mask, Turn


@dataclass(slots=True)
class Row:
    """A token sequence to train on. The lists after `ids` have an entry per trained token."""

    ids: list[int]
    positions: list[int]
    advantages: list[float] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    old_logprobs: list[float] = field(default_factory=list)
    """The trainer's own at the start of the step, where another engine sampled."""
    reference_logprobs: list[float] = field(default_factory=list)
    weight: float = 1.0
    """Of each of its tokens' losses."""
    bound_turns: list[Turn] = field(default_factory=list, kw_only=True)
    """Its trained turns, if any of them was sampled under a grammar."""
    masks: list[Mask] = field(default_factory=list, kw_only=True)
    """The policy fills them in from `bound_turns`."""


def row_of(turns: Sequence[Turn], trained: Callable[[Turn], bool] = lambda t: not t.copied) -> Row:
    """The tokens of turns that share a context, up to the last trained one. Others are context."""
    row = Row([], [])
    if any(turn.grammar for turn in turns):
        row.bound_turns = list(filter(trained, turns))
    for turn in turns:
        row.ids += turn.prompt_ids
        if trained(turn):
            row.positions += turn.positions(len(row.ids))
            row.sampled_logprobs += turn.logprobs
            row.versions += [turn.version or 0] * len(turn.ids)
            if turn.advantage is not None:
                advantages = turn.token_advantages or [turn.advantage] * len(turn.ids)
                row.advantages += (turn.weight * advantage for advantage in advantages)
        row.ids += turn.spoken
    del row.ids[row.positions[-1] + 1 if row.positions else 0 :]
    return row


def rows_of(episodes: Iterable[Episode], every_turn: bool = False) -> list[Row]:
    """A turn whose advantage is 0 has no policy gradient, and is left out unless `every_turn`."""

    def trained(turn: Turn) -> bool:
        teaches = turn.advantage != 0 or any(turn.token_advantages or ())
        return not turn.copied and (teaches or every_turn)

    rows = (row_of(turns, trained) for episode in episodes for turns in episode.contexts())
    return [row for row in rows if row.positions]
