"""Turns to training rows."""

from collections.abc import Iterable, Sequence

from mtrl.types import Episode, Row, Turn


def row_of(turns: Sequence[Turn]) -> Row:
    """The tokens of turns that share a context, up to the last turn that has something to teach.

    A turn with an advantage of exactly 0 stays as context, and carries no loss.
    """
    row = Row([], [])
    for turn in turns:
        row.ids += turn.prompt_ids
        if turn.advantage != 0:
            row.positions += range(len(row.ids), len(row.ids) + len(turn.ids))
            row.sampled_logprobs += turn.logprobs
            if turn.advantage is not None:
                row.advantages += [turn.advantage] * len(turn.ids)
        row.ids += turn.ids
    del row.ids[row.positions[-1] + 1 if row.positions else 0 :]
    return row


def rows_of(episodes: Iterable[Episode]) -> list[Row]:
    rows = (row_of(turns) for episode in episodes for turns in episode.contexts())
    return [row for row in rows if row.positions]
