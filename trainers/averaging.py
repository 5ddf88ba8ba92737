"""A running average of the weights that learn."""

from pathlib import Path

import torch
from torch import Tensor

from mtrl.models.placement import Placement

_POWER = 4


class WeightAverage:
    """Step t counts about as t to the fourth, so the average leans on the last third of any run.

    It needs no horizon, and so a run that is given more steps equals one that had them at once.
    """

    def __init__(self, placement: Placement):
        self._placement, self._weights = placement, placement.trainable
        self._mean: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, step: int) -> None:
        """Take in the weights after `step`, counted from 1."""
        self._mean = self._mean or {name: w.clone() for name, w in self._weights.items()}
        for name, mean in self._mean.items():
            mean.lerp_(self._weights[name], (_POWER + 1) / (step + _POWER))

    @torch.no_grad()
    def apply(self) -> None:
        """Replace the weights by their average, if any step was added."""
        for name, mean in self._mean.items():
            self._weights[name].copy_(mean)

    def state(self) -> dict[str, Tensor]:
        return self._placement.all_whole(self._mean)

    def load(self, path: Path) -> None:
        self._mean = {name: torch.empty_like(w) for name, w in self._weights.items()}
        self._placement.load_into(self._mean, path)
