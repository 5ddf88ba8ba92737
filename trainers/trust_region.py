"""The size of a step, set by how far the policy really moves.

One learning rate moves two models by very different amounts, and one model by different amounts
from step to step. So each step is sized up, and one that went too far is taken back in part.
"""

from collections.abc import Callable, Sequence
from math import ceil, isfinite, sqrt
from pathlib import Path

import torch
from torch import Tensor

from mtrl.models.loading import load_tensors
from mtrl.rows import Row, row_of
from mtrl.runtime.launcher import Ranks
from mtrl.trainers.learner import Learner
from mtrl.types import Episode

_AIM = 0.5  # of the limit, so that most steps stay within it
_MOST_GROWTH = 2.0
_LEAST_SHARE = 0.1
_LEAST_UNCHECKED = 0.5  # such a share is within the limit even if KL falls only in proportion
_TRIES = 8
_AFTER_UNDOING = 1e-3  # of the rate
_FEWEST_TURNS, _ENOUGH_TURNS = 8, 32
_OF_EACH_GROUP = _OF_EACH_EPISODE = 4
_FEWEST_TOKENS = 100
_LEAST_MOVEMENT = 0.1  # of a KL, since its rounding is known only roughly
_ONCE_TRAINED_ON = 4  # the KL of turns that a step trained on, over that of other turns


def rows_to_measure(groups: Sequence[Sequence[Episode]]) -> list[Row]:
    """A quarter of a small batch's turns, and 32 of a large one's, from few prompts.

    Turns without credit count too, since a step can spoil what it was not trained on. An episode
    of many contexts gives only some, so that it cannot stand for the whole batch.
    """
    total = sum(not turn.copied for group in groups for e in group for turn in e.turns)
    left, rows = min(max(total // 4, _FEWEST_TURNS), _ENOUGH_TURNS), list[Row]()
    for number, episode in enumerate(e for group in groups for e in group[:_OF_EACH_GROUP]):
        contexts = [turns for turns in episode.contexts() if not all(t.copied for t in turns)]
        stride = ceil(len(contexts) / _OF_EACH_EPISODE) or 1
        for turns in contexts[number % stride :: stride] if left > 0 else ():
            rows.append(row_of(turns))
            left -= sum(not turn.copied for turn in turns)
    return [row for row in rows if row.positions]


def choices_in(rows: Sequence[Row], ranks: Ranks) -> int:
    """A token that a grammar forced cannot move, and would hide how far the others have.

    A row has its masks only on the rank that computed it, and all ranks must agree on the step.
    """
    forced = sum(isinstance(mask, int) for row in rows for mask in row.masks)
    return sum(len(row.positions) for row in rows) - sum(ranks.gather(forced))


def estimated_kl(updates: Sequence[tuple[Tensor, int]]) -> float | None:
    """A step's KL, from each update's importance ratios and its `choices_in`. It takes no pass.

    An update's forward pass shows how far those before it have moved the policy. Adam's updates are
    of one size, so KL grows at most as the square of their number. None if too little was seen.
    """
    if sum(choices for _, choices in updates[1:]) < _FEWEST_TOKENS:
        return None
    moved = sum(beyond_rounding(_summed_kl(ratios), n, updates[0]) for ratios, n in updates[1:])
    share = sum(choices * (n / len(updates)) ** 2 for n, (_, choices) in enumerate(updates))
    return _ONCE_TRAINED_ON * moved / share


def beyond_rounding(summed_kl: float, choices: int, first: tuple[Tensor, int]) -> float:
    """The part of a KL that is movement. The `first` update's ratios show only rounding.

    In bf16, two passes with the same weights can differ by as much as a step may move. Counted as
    movement, that would lower the rate at every step.
    """
    rounding = _summed_kl(first[0]) * choices / max(1, first[1])
    return max(summed_kl - rounding, _LEAST_MOVEMENT * summed_kl)


def _summed_kl(ratios: Tensor) -> float:
    return ratios.log().square().sum().item() / 2


class TrustRegion:
    def __init__(self, learner: Learner, weights: dict[str, torch.nn.Parameter], max_kl: float):
        self._learner, self._weights, self._max_kl = learner, weights, max_kl
        self._before: dict[str, Tensor] = {}
        self.is_calibrated = False
        self._known_kl: float | None = None
        self.rate_factor = 1.0
        """The share of the learning rate that the next update takes."""

    def begin(self, divergence: Callable[[], float]) -> None:
        """`divergence` measures how far the policy has moved from where it is now."""
        self._before = {name: weights.detach().clone() for name, weights in self._weights.items()}
        self._divergence, self._kept = divergence, 1.0

    def after_an_update(self) -> None:
        """A run's first is measured by itself, so that a wild rate does not spoil a whole batch."""
        self._known_kl = None
        if not self.is_calibrated:
            self.is_calibrated = True
            self._known_kl = self._hold_to_the_limit()
            self.rate_factor *= self._kept or _AFTER_UNDOING

    def end(self, estimate: float | None) -> dict[str, float | None]:
        earlier, self._kept = self._kept, 1.0
        kl = self._hold_to_the_limit(estimate) if self._known_kl is None else self._known_kl
        self._before, self._known_kl = {}, None
        # One measure is noisy, so the rate goes only half of the way that it points.
        change = sqrt((self._kept or _AFTER_UNDOING) * self._room(kl or self._max_kl))
        self.rate_factor = min(1.0, self.rate_factor * min(_MOST_GROWTH, change))
        return {"step_kl": kl, "step_kept": earlier * self._kept}

    def state(self) -> dict[str, Tensor]:
        return {"state": torch.tensor([self.rate_factor, self.is_calibrated], dtype=torch.float64)}

    def load(self, path: Path) -> None:
        self.rate_factor, is_calibrated = load_tensors(path)["state"].tolist()
        self.is_calibrated = bool(is_calibrated)

    @torch.no_grad()
    def _hold_to_the_limit(self, estimate: float | None = None) -> float:
        """Shorten the step until it is within the limit, or else undo it. It returns its KL."""
        for _ in range(_TRIES):
            if (kl := self._kl(estimate)) <= self._max_kl:
                return kl
            share = max(_LEAST_SHARE, self._room(kl)) if isfinite(kl) else _LEAST_SHARE
            for name, weights in self._weights.items():
                weights.lerp_(self._before[name], 1 - share)
            self._kept *= share
            if self._kept >= _LEAST_UNCHECKED:
                return kl * share**2
        for name, weights in self._weights.items():
            weights.copy_(self._before[name])
        self._learner.optimizer.state.clear()
        self._kept = 0.0
        return 0.0

    def _kl(self, estimate: float | None) -> float:
        """Of what is kept of the step. The estimate of a wild one is checked by a forward pass."""
        if estimate is None or not isfinite(estimate):
            return self._divergence()
        scaled = estimate * self._kept**2
        is_enough = self._kept == 1 or scaled > self._max_kl
        return scaled if is_enough else max(self._divergence(), scaled)

    def _room(self, kl: float) -> float:
        """What a step of that size could be multiplied by. KL grows as the square of a step."""
        return sqrt(_AIM * self._max_kl / kl)
