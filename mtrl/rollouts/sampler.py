"""The seam between episodes and whatever draws their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

Draw = tuple[int, float]
"""A token and its log-prob."""


@dataclass(eq=False)
class Context:
    """The tokens that an episode has seen. `ids` only grows; a rewritten past is a new context."""

    ids: list[int]
    rng: np.random.Generator
    _uniforms: list[float] = field(default_factory=list)

    def uniform(self, position: int) -> float:
        """The random number that picks the token at `position`, whenever it is asked for."""
        while len(self._uniforms) <= position:
            self._uniforms += self.rng.random(256).tolist()
        return self._uniforms[position]


class Sampler(Protocol):
    def draw(self, contexts: Sequence[Context]) -> list[list[Draw]]:
        """The next tokens of each context, at least one. The caller may stop after any."""
