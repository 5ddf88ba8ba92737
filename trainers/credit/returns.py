"""Credit that looks ahead: a turn is credited with the rewards that follow it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from math import fsum, sqrt
from statistics import fmean

from mtrl.trainers.credit.groups import STD_EPSILON, Advantages, Options
from mtrl.types import AGENT, ENVIRONMENT, Episode

_Visits = list[tuple[Hashable, float]]
"""For each turn of an episode, the state that it began in and its return."""
_ReturnsByState = dict[Hashable, list[float]]
_DIGITS = 9  # beyond which lies rounding noise


def look_ahead(groups: Sequence[Sequence[Episode]], options: Options) -> list[Advantages]:
    """Turn k gets G minus the mean G of its peers, where

        G is its own reward and all later ones, the outcome included,
        its peers are the turns k of the group's other episodes that began in the same state.

    So a turn is not credited with an earlier one's work. If the group holds no peer, those of the
    other groups count. Failing that, all of the group's other episodes stand in, with a G of 0 for
    those that have ended. No baseline depends on the turn's action, so the gradient is unbiased.
    """
    visits = [
        [list(zip(_states(e), _returns(e, options), strict=True)) for e in group]
        for group in groups
    ]
    of_batch = _by_state([turns for of_group in visits for turns in of_group])
    pairs = zip(groups, visits, strict=True)
    return [_of_group(group, of_group, of_batch, options.scale) for group, of_group in pairs]


def _of_group(
    group: Sequence[Episode], visits: list[_Visits], of_batch: _ReturnsByState, scale: bool
) -> Advantages:
    of_group = _by_state(visits)

    def advantage(k: int, state: Hashable, to_go: float) -> float:
        pool = of_group[state] if len(of_group[state]) > 1 else of_batch[state]
        if len(pool) < 2:
            pool = [other[k][1] if k < len(other) else 0.0 for other in visits]
        baseline = (fsum(pool) - to_go) / (len(pool) - 1) if len(pool) > 1 else to_go
        return round(to_go - baseline, _DIGITS) + 0.0

    advantages = [[advantage(k, *visit) for k, visit in enumerate(turns)] for turns in visits]
    # Later turns are compared only among survivors, which would spare the turn that crashed.
    lowest = min((by_turn[-1] for by_turn in advantages if by_turn), default=0.0)
    for episode, by_turn in zip(group, advantages, strict=True):
        if by_turn and episode.errors.keys() & {AGENT, ENVIRONMENT}:
            by_turn[-1] = lowest
    if not scale:
        return advantages
    spread = sqrt(fmean(value**2 for by_turn in advantages for value in by_turn)) + STD_EPSILON
    return [[value / spread for value in by_turn] for by_turn in advantages]


def _by_state(visits: list[_Visits]) -> _ReturnsByState:
    pools = defaultdict(list)
    for state, to_go in (visit for of_episode in visits for visit in of_episode):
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
