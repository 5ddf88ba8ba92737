"""A horizon for blame, so that the noise in a turn's return does not grow with the episode.

A turn's *surprise* is each of its rewards, less the mean of its group's turns of that number. A
regression over the batch tells what a surprise is worth, with the outcome that it brings. Distant
surprises are then taken out of a turn's return. What they leave unexplained of the outcome stays.
Train with it as `--trainer benchmarks.credit_study.horizon:Horizon`.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mtrl.errors import UsageError
from mtrl.trainers.algorithms.grpo import MTGRPO
from mtrl.trainers.credit.groups import Advantages, Options
from mtrl.trainers.credit.returns import against_peers, returns_of
from mtrl.types import Episode

HORIZON = 4
"""The turns whose rewards count in full for a turn, its own included."""
_DIGITS = 9  # beyond which lies rounding noise
_LEAST_SHARE = 0.2  # so that an unpaid key to a distant reward is still learnt
_FEW_SURPRISES = 2  # as in a choice between a reward now and one later
_RIDGE = 2.0  # as many episodes in which a reward brings nothing else

Array = NDArray[np.float64]
_Groups = Sequence[Sequence[Episode]]
_Name = tuple[str, str, str]
"""A reward's, with its environment and role."""


class Horizon(MTGRPO):
    def _credit_of_batch(self, groups: list[list[Episode]]) -> list[Advantages]:
        if self.config.branching or self.config.discount < 1:
            raise UsageError("Horizon takes neither branching nor a discount")
        return with_horizon(groups, self._options)


def with_horizon(groups: _Groups, options: Options) -> list[Advantages]:
    """The rule of `mt-grpo`, on returns less their `distant_luck`."""
    returns = [
        [(returns_of(e, options) - luck).tolist() for e, luck in zip(*pair, strict=True)]
        for pair in zip(groups, distant_luck(groups, options.turn_coef), strict=True)
    ]
    # Late in an episode, tasks differ too much for another group's return to be a good baseline.
    return against_peers(groups, returns, options.scale, shared_turns=HORIZON)


def distant_luck(groups: _Groups, turn_coef: float) -> list[list[Array]]:
    """For each turn k of each episode, what to take out of its return. It is the sum of

        the outcome that the surprises before it predict, if k is at least HORIZON,
        most of the worth of the surprises from turn k + HORIZON on,

    less the part of the latter that its own surprise predicts. So a reward that spoils distant
    ones is still charged for them. Episodes of up to HORIZON turns get zeros.
    """
    episodes = [episode for group in groups for episode in group]
    names = sorted({(e.env, e.role, name) for e in episodes for t in e.turns for name in t.rewards})
    surprises = [_surprises(group, names, turn_coef) for group in groups]
    gains = _outcome_gains(groups, surprises)
    later = [
        _later_luck([turns @ (1 + gain) for turns in of_group])
        for of_group, gain in zip(surprises, gains, strict=True)
    ]
    every_turn = np.concatenate([turns for of_group in surprises for turns in of_group])
    every_luck = np.concatenate([luck for of_group in later for luck in of_group])
    effect = _ridge(every_turn, every_luck, units=every_turn)
    return [
        [
            _earlier_luck(turns @ gain) + luck - turns @ effect * (len(turns) > HORIZON)
            for turns, luck in zip(of_group, of_later, strict=True)
        ]
        for of_group, of_later, gain in zip(surprises, later, gains, strict=True)
    ]


def _surprises(group: Sequence[Episode], names: list[_Name], turn_coef: float) -> list[Array]:
    """For each episode, by turn and by reward. A cost that every turn pays is no surprise."""
    lengths = [len(episode.turns) for episode in group]
    rewards = np.zeros((len(group), max(lengths), len(names)))
    columns = {name: column for column, name in enumerate(names)}
    for i, episode in enumerate(group):
        for k, turn in enumerate(episode.turns):
            for name, amount in turn.rewards.items():
                weight = turn_coef if turn.got_reply else 1
                rewards[i, k, columns[episode.env, episode.role, name]] = weight * amount
    playing = np.greater.outer(lengths, range(max(lengths))).sum(axis=0)
    centred = np.round(rewards - rewards.sum(axis=0) / playing[:, None], _DIGITS)
    return [turns[:length] for turns, length in zip(centred, lengths, strict=True)]


def _outcome_gains(groups: _Groups, surprises: list[list[Array]]) -> list[Array]:
    """For each group, the outcome that comes with a unit of each reward, in the other groups.

    A fit to the group itself would hand some of an unpaid turn's credit to chance rewards.
    """
    sums = [np.array([turns.sum(axis=0) for turns in of_group]) for of_group in surprises]
    x = np.concatenate([of_group - of_group.mean(axis=0) for of_group in sums]).round(_DIGITS)
    outcomes = [np.array([episode.outcome_reward for episode in group]) for group in groups]
    y = np.concatenate([of_group - of_group.mean() for of_group in outcomes])
    group_of = np.repeat(range(len(groups)), list(map(len, groups)))
    return [_ridge(x[group_of != n], y[group_of != n], units=x) for n in range(len(groups))]


def _earlier_luck(gains: Array) -> Array:
    return (np.cumsum(gains) - gains) * (np.arange(len(gains)) >= HORIZON)


def _later_luck(worths: list[Array]) -> list[Array]:
    """Of a group's distant surprises, a share of (2 / n)² is left in, from a fifth up to all.

    n is how many an episode has, if they were all of one size. A few make no noise worth a bias.
    """
    fourths = sum(np.sum(turns**4) for turns in worths)
    count = sum(np.sum(turns**2) ** 2 for turns in worths) / fourths if fourths else 1
    share = np.clip((_FEW_SURPRISES / count) ** 2, _LEAST_SHARE, 1)
    to_go = (np.cumsum(turns[::-1])[::-1] for turns in worths)
    return [(1 - share) * np.append(sums, np.zeros(HORIZON))[HORIZON:] for sums in to_go]


def _ridge(x: Array, y: Array, units: Array) -> Array:
    """Least squares, drawn towards 0 on the scale that the columns of `units` have."""
    squares = np.mean(units**2, axis=0)
    penalty = np.diag(_RIDGE * np.where(squares > 0, squares, 1))
    return np.linalg.solve(x.T @ x + penalty, x.T @ y).astype(np.float64)
