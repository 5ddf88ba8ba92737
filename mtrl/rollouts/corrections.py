"""Teaching a model to recover, which an expert's own episodes never show.

A failed episode is replayed to a few turns past its first mistake, and the expert finishes it. As
in DAgger (arXiv 1011.0686), the expert also says what it would have done in each of those turns.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from mtrl.types import Episode, Turn, as_the_expert

_MOST_EPISODES = _MOST_WRONG_TURNS = 4


class Mistake(NamedTuple):
    turn: int
    """The first that differs from the expert's."""
    actions: tuple[str, ...]
    """The episode's, from its beginning until the expert takes over."""


def mistakes_in(failed: Sequence[Episode], shown: Sequence[Turn], max_turns: int) -> list[Mistake]:
    """For a model that has learned to word its turns as in the demonstration `shown`."""
    # Each wrong turn may have to be undone, and the expert must still finish in time.
    wrong_turns = min(max((max_turns - len(shown)) // 2, 1), _MOST_WRONG_TURNS)
    found = []
    for episode in failed:
        actions = tuple(turn.text for turn in takewhile(_can_be_replayed, episode.turns))
        pairs = enumerate(zip(actions, shown, strict=False))
        if (first := next((k for k, (own, right) in pairs if own != right.text), None)) is not None:
            found.append(Mistake(first, actions[: first + wrong_turns]))
    return list(dict.fromkeys(found))[:_MOST_EPISODES]


def refused_call_in(failed: Sequence[Episode]) -> list[Mistake]:
    """For a model with wording of its own: a first call that a tool turned down."""
    firsts = (turn for episode in failed for turn in episode.turns[:1])
    return [Mistake(0, (t.text,)) for t in firsts if t.invalid and _can_be_replayed(t)][:1]


def corrected(shown: list[Turn], recoveries: dict[Mistake, list[Turn]]) -> list[Turn]:
    """The demonstration up to the mistakes, and the expert's turns in the states after them.

    A recovery that is no longer than the demonstration had nothing to mend, or its expert follows
    a script and has skipped the step that went wrong.
    """
    mended = {mistake: turns for mistake, turns in recoveries.items() if len(turns) > len(shown)}
    lesson = shown[: max((mistake.turn + 1 for mistake in mended), default=0)]
    for mistake, turns in mended.items():
        lesson += (as_the_expert(turns, k) for k in range(mistake.turn + 1, len(mistake.actions)))
        lesson += turns
    return lesson


def _can_be_replayed(turn: Turn) -> bool:
    return turn.got_reply and not turn.malformed
