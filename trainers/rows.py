"""Turns to training rows."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from mtrl.types import Episode, Row, Turn


def row_of(turns: Sequence[Turn], trained: Callable[[Turn], bool] = lambda _: True) -> Row:
    """The tokens of turns that share a context, up to the last trained one. Others are context."""
    row = Row([], [])
    for turn in turns:
        row.ids += turn.prompt_ids
        if trained(turn):
            row.positions += turn.positions(len(row.ids))
            row.sampled_logprobs += turn.logprobs
            if turn.advantage is not None:
                row.advantages += turn.token_advantages or [turn.advantage] * len(turn.ids)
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


def joined(lists: Iterable[Sequence[float]], like: Tensor) -> Tensor:
    return like.new_tensor([value for values in lists for value in values])
