"""Credit for episodes that are played a segment at a time, by a rule that compares outcomes.

While a group is open, the rule sees its episodes so far with every outcome hidden, and only the new
turns take their advantage. When the group ends, the rule sees the whole episodes, and each earlier
turn is trained on what it is still owed. So in all, a turn gets what it would without segments.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from mtrl.types import Episode, Turn

_ROUNDING_NOISE = 1e-9


def credit_segments(
    new: Sequence[Episode],
    earlier: Iterable[Episode],
    open_groups: Container[int],
    give_credit: Callable[[list[Episode]], object],
) -> list[Episode]:
    """The segments to train on now. Every turn's `advantage` is left as all that it has had."""
    by_episode: dict[tuple[int, int, str], list[Episode]] = defaultdict(list)
    groups, is_new = {segment.group for segment in new}, {id(segment) for segment in new}
    for segment in (*earlier, *new):
        if segment.group in groups or segment.group not in open_groups:
            by_episode[segment.group, segment.member, segment.role].append(segment)
    episodes = [segments for _, segments in sorted(by_episode.items())]
    wholes = [
        _joined(segments, hide_outcome=segments[0].group in open_groups) for segments in episodes
    ]
    give_credit(wholes)

    owed, current = [], []
    for segments, whole in zip(episodes, wholes, strict=True):
        if all(turn.advantage is None for turn in whole.turns):  # the rule left it out
            continue
        credited = iter(whole.turns)
        for segment in segments:
            given, finals = _weighted(segment.turns), [next(credited) for _ in segment.turns]
            if id(segment) not in is_new and segment.group in open_groups:
                continue
            for turn, final in zip(segment.turns, finals, strict=True):
                turn.advantage, turn.weight = final.advantage, final.weight
            if id(segment) in is_new:
                current.append(segment)
                continue
            rests = [total - had for total, had in zip(_weighted(finals), given, strict=True)]
            if max(map(abs, rests)) > _ROUNDING_NOISE:
                pairs = zip(segment.turns, rests, strict=True)
                turns = [replace(turn, advantage=rest, weight=1.0) for turn, rest in pairs]
                owed.append(replace(segment, turns=turns))
    return current + owed


def place_late_rewards(new: Sequence[Episode], earlier: Iterable[Episode]) -> None:
    """Each goes to its own turn. If that has been logged already, it goes to the latest."""
    turns = {
        (segment.group, segment.member, number): turn
        for segment in earlier
        for number, turn in enumerate(segment.turns, segment.first_turn)
    }
    for segment in new:
        for number, rewards in segment.late_rewards.items() if segment.turns else ():
            turn = turns.get((segment.group, segment.member, number), segment.turns[-1])
            for name, value in rewards.items():
                turn.rewards[name] = turn.rewards.get(name, 0.0) + value
        segment.late_rewards = {}


def _weighted(turns: Sequence[Turn]) -> list[float]:
    """A turn's weight falls when a branch joins it later, so that too is owed."""
    return [(turn.advantage or 0.0) * turn.weight for turn in turns]


def _joined(segments: Sequence[Episode], hide_outcome: bool) -> Episode:
    """The episode so far, as it would have been recorded in one piece."""
    turns, messages, before = [], segments[0].messages, None
    for segment in segments:
        added = [replace(turn, advantage=None, weight=1.0) for turn in segment.turns]
        if before and added:
            added[0].prompt_ids, added[0].new_context = before.prompt_ids, before.new_context
        turns += added
        is_whole = sum(m["role"] == "assistant" for m in segment.messages) >= len(turns)
        messages = segment.messages if is_whole or not before else messages + segment.messages[2:]
        before = segment.next_turn
    failure = next((segment.failure for segment in segments if segment.failure), None)
    whole = replace(segments[-1], turns=turns, messages=messages, first_turn=0, failure=failure)
    return replace(whole, outcome={}, success=False, metrics={}) if hide_outcome else whole
