"""Credit that looks ahead: a turn is credited with the rewards that follow it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from math import fsum, sqrt
from statistics import fmean

from mtrl.trainers.credit.groups import STD_EPSILON, Advantages, Options
from mtrl.types import AGENT, ENVIRONMENT, Episode

ReturnsByState = Mapping[Hashable, Sequence[float]]
_DIGITS = 9  # beyond which lies rounding noise


def look_ahead(
    group: Sequence[Episode], options: Options, of_batch: ReturnsByState | None = None
) -> Advantages:
    """Turn k gets G minus the mean G of its peers, where

        G is its own reward and all later ones, the outcome included,
        its peers are the turns k of the group's other episodes that began in the same state.

    So a turn is not credited with an earlier one's work. If the group holds no peer, those
    `of_batch` count. Failing that, all of the group's other episodes stand in, with a G of 0 for
    those that have ended. No baseline depends on the turn's action, so the gradient is unbiased.
    """
    returns, of_group = [_returns(e, options) for e in group], returns_by_state(group, options)
    advantages: Advantages = [[] for _ in group]
    for episode, to_go, by_turn in zip(group, returns, advantages, strict=True):
        for k, (state, own) in enumerate(zip(_states(episode), to_go, strict=True)):
            pool = of_group[state]
            if len(pool) < 2 and of_batch:
                pool = of_batch[state]
            if len(pool) < 2:
                pool = [other[k] if k < len(other) else 0.0 for other in returns]
            baseline = (fsum(pool) - own) / (len(pool) - 1) if len(pool) > 1 else own
            by_turn.append(round(own - baseline, _DIGITS) + 0.0)
    # Later turns are compared only among survivors, which would spare the turn that crashed.
    lowest = min((by_turn[-1] for by_turn in advantages if by_turn), default=0.0)
    for episode, by_turn in zip(group, advantages, strict=True):
        if by_turn and episode.errors.keys() & {AGENT, ENVIRONMENT}:
            by_turn[-1] = lowest
    if not options.scale:
        return advantages
    spread = sqrt(fmean(value**2 for own in advantages for value in own)) + STD_EPSILON
    return [[value / spread for value in own] for own in advantages]


def returns_by_state(episodes: Iterable[Episode], options: Options) -> ReturnsByState:
    pools = defaultdict[Hashable, list[float]](list)
    for episode in episodes:
        for state, to_go in zip(_states(episode), _returns(episode, options), strict=True):
            pools[state].append(to_go)
    return pools


def _states(episode: Episode) -> Iterator[Hashable]:
    """Before each turn: how often each reward has paid or charged, and whether the last failed.

    Amounts are left out, or a graded reward would leave no two episodes in one state.
    """
    milestones, has_failed = Counter[tuple[str, bool]](), False
    for k, turn in enumerate(episode.turns):
        yield episode.env, episode.role, k, frozenset(milestones.items()), has_failed
        milestones.update((name, amount > 0) for name, amount in turn.rewards.items() if amount)
        has_failed = turn.invalid


def _returns(episode: Episode, options: Options) -> list[float]:
    """`turn_coef` weighs the reward of a turn that got a reply."""
    returns, later = [], episode.outcome_reward
    for turn in reversed(episode.turns):
        returns.append(turn.reward * (options.turn_coef if turn.got_reply else 1) + later)
        later = options.discount * returns[-1]
    return returns[::-1]
