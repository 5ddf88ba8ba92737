"""Credit: how much better than its group each turn did. Pure functions of episodes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from mtrl.types import Episode

_STD_EPSILON = 1e-4
_ROUNDING_NOISE = 1e-9


def standardise(values: Sequence[float], scale: bool = True) -> list[float]:
    """z(x) = (x - mean) / (sample std + 1e-4). A constant group gives exact zeros."""
    if max(values) - min(values) <= _ROUNDING_NOISE:
        return [0.0] * len(values)
    mean, divisor = fmean(values), stdev(values) + _STD_EPSILON if scale else 1.0
    centred = (value - mean for value in values)
    return [value / divisor if abs(value) > _ROUNDING_NOISE else 0.0 for value in centred]


def mt_grpo(
    group: Sequence[Episode], turn_coef: float = 1.0, scale: bool = True
) -> list[list[float]]:
    """Each episode's advantage at each turn: arXiv 2505.11821 (v1), for any number of turns.

    With O the outcome rewards and T the rewards of turn k across the whole group (0 for an
    episode that is already over), turn k gets

        z(O) + turn_coef * z(T)    if the environment replied to it,
        z(T + O)                   if it gave the final answer.

    On two turns this is the paper's rule, where a final answer has no turn reward.
    """
    outcomes = [episode.outcome_reward for episode in group]
    by_outcome = standardise(outcomes, scale)
    advantages: list[list[float]] = [[] for _ in group]
    for k in range(max(len(episode.turns) for episode in group)):
        rewards = [e.turns[k].reward if k < len(e.turns) else 0.0 for e in group]
        by_turn = standardise(rewards, scale)
        merged = standardise([t + o for t, o in zip(rewards, outcomes, strict=True)], scale)
        for i, episode in enumerate(group):
            if k < len(episode.turns):
                replied = episode.turns[k].got_reply
                advantages[i].append(
                    by_outcome[i] + turn_coef * by_turn[i] if replied else merged[i]
                )
    return advantages


def scored_groups(episodes: Iterable[Episode], skip_invalid: bool = False) -> list[list[Episode]]:
    """The episodes that count, by group. The others enter neither baseline nor loss."""
    groups = defaultdict(list)
    for episode in episodes:
        excluded = skip_invalid and any(turn.invalid for turn in episode.turns)
        if episode.turns and not episode.failure and not excluded:
            groups[episode.group].append(episode)
    return [groups[number] for number in sorted(groups)]
