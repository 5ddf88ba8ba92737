"""A credit rule of your own: GiGPO (arXiv 2505.10978), in its mean-only form.

mtrl train mtrl/search-qa --model tiny --trainer examples/gigpo.py:gigpo
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from mtrl.trainers import Episode, standardise


def gigpo(group: Sequence[Episode], discount: float = 0.9) -> list[list[float]]:
    """An episode's advantage, plus a turn's over the turns that saw the same observation."""
    by_episode = standardise([episode.reward for episode in group], scale=False)
    advantages = [[a] * len(e.turns) for a, e in zip(by_episode, group, strict=True)]
    returns: dict[tuple[int, ...], dict[tuple[int, int], float]] = defaultdict(dict)
    for i, episode in enumerate(group):
        to_go = episode.outcome_reward
        for k, turn in reversed(list(enumerate(episode.turns))):
            returns[tuple(turn.prompt_ids)][i, k] = to_go = to_go + turn.reward
            to_go *= discount
    for alike in returns.values():
        for (i, k), to_go in alike.items():
            advantages[i][k] += to_go - fmean(alike.values())
    return advantages
