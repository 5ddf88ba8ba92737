"""Value iteration on the table of transitions that Gymnasium's toy environments have as `P`."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

Table = Mapping[int, Mapping[int, Sequence[tuple[float, int, float, bool]]]]
"""For each state and action, its outcomes: probability, next state, reward, and whether it ends."""
_DISCOUNT, _SWEEPS = 0.95, 200
_DIGITS = 9


class Optimum:
    """Exact and undiscounted, for an episode that has so many turns left."""

    def __init__(self, table: Table, max_turns: int):
        self._shape = len(table), len(table[0])
        outcomes = [
            (state * self._shape[1] + action, *outcome)
            for state, moves in table.items()
            for action, possible in moves.items()
            for outcome in possible
        ]
        pairs, self._chances, nexts, self._rewards, ends = np.array(outcomes, dtype=float).T
        self._pairs, self._nexts, self._goes_on = pairs.astype(int), nexts.astype(int), 1 - ends
        self.is_deterministic = bool(np.isin(self._chances, (0, 1)).all())
        self._values = [np.zeros(self._shape[0])]
        for _ in range(max_turns):
            self._values.append(self._backup(self._values[-1]).max(axis=1))
        self._discounted_q: NDArray[np.float64] = np.zeros(self._shape)
        for _ in range(_SWEEPS):
            self._discounted_q = self._backup(_DISCOUNT * self._discounted_q.max(axis=1))

    def value(self, state: int, turns_left: int) -> float:
        """The best return that can be expected."""
        return float(self._values[turns_left][state])

    def advantages(self, state: int, turns_left: int) -> NDArray[np.float64]:
        """What each action loses against the best one, if all later ones are the best."""
        q = self._backup(self._values[turns_left - 1])[state]
        lost: NDArray[np.float64] = (q - q.max()).round(_DIGITS)
        return lost

    def best_action(self, state: int, turns_left: int) -> int:
        """A discount breaks ties for the quickest action, or the expert might walk in circles."""
        is_optimal = self.advantages(state, turns_left) == 0
        return int(np.where(is_optimal, self._discounted_q[state].round(_DIGITS), -np.inf).argmax())

    def _backup(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        returns = self._chances * (self._rewards + self._goes_on * values[self._nexts])
        summed = np.bincount(self._pairs, returns, minlength=self._shape[0] * self._shape[1])
        return summed.reshape(self._shape).astype(float)
