"""Credit that looks ahead: a turn is credited with the rewards that follow it."""

from collections import defaultdict
from collections.abc import Sequence
from math import fsum, sqrt
from statistics import fmean

from mtrl.trainers.credit.groups import STD_EPSILON, Advantages, Options
from mtrl.types import Episode

_DIGITS = 9  # beyond which lies rounding noise


def look_ahead(group: Sequence[Episode], options: Options) -> Advantages:
    """Turn k gets G minus the mean G of its peers, where

        G is its own reward and all later ones, the outcome included,
        its peers are the other episodes that take a turn k, and have earned as much before it.

    Peers have reached the same milestones, so a turn is not credited with an earlier one's work.
    Among them, those count whose previous turn failed or worked as this one's did, if there are
    any. Without peers, all the other episodes stand in, with a G of 0 for those that have ended.
    No baseline depends on the turn's action, so the expected gradient is the true one.
    """
    returns = [_returns(episode, options) for episode in group]
    advantages: Advantages = [[] for _ in group]
    earned = [0.0] * len(group)
    for k in range(max(map(len, returns))):
        to_go = [own[k] if k < len(own) else 0.0 for own in returns]
        states, pools = {}, defaultdict[tuple[float, ...], list[float]](list)
        for i, turns in ((i, e.turns) for i, e in enumerate(group) if k < len(e.turns)):
            states[i] = round(earned[i], _DIGITS), k > 0 and turns[k - 1].invalid
            pools[states[i]].append(to_go[i])
            pools[states[i][:1]].append(to_go[i])
            earned[i] += turns[k].reward
        for i, state in states.items():
            pool = next((p for p in (pools[state], pools[state[:1]]) if len(p) > 1), to_go)
            baseline = (fsum(pool) - to_go[i]) / (len(pool) - 1) if len(pool) > 1 else to_go[i]
            advantages[i].append(round(to_go[i] - baseline, _DIGITS) + 0.0)
    if not options.scale:
        return advantages
    spread = sqrt(fmean(value**2 for own in advantages for value in own)) + STD_EPSILON
    return [[value / spread for value in own] for own in advantages]


def _returns(episode: Episode, options: Options) -> list[float]:
    """`turn_coef` weighs the reward of a turn that got a reply."""
    returns, later = [], episode.outcome_reward
    for turn in reversed(episode.turns):
        returns.append(turn.reward * (options.turn_coef if turn.got_reply else 1) + later)
        later = options.discount * returns[-1]
    return returns[::-1]
