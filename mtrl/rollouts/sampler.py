"""The seam between episodes and whatever draws their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mtrl.errors import EnvFailure

Draw = tuple[int, float]
"""A token and its log-prob."""


@dataclass(eq=False)
class Context:
    """The tokens that an episode has seen. `ids` only grows; a rewritten past is a new context."""

    ids: list[int]
    rng: np.random.Generator
    room: int = 0
    """The tokens that its turn may still take."""
    in_use: bool = True
    """Once it is not, a sampler may forget it."""
    role: str = ""
    _uniforms: list[float] = field(default_factory=list)

    def uniform(self, position: int) -> float:
        """The random number that picks the token at `position`, whenever it is asked for."""
        while len(self._uniforms) <= position:
            self._uniforms += self.rng.random(256).tolist()
        return self._uniforms[position]


class Sampler(Protocol):
    repeatable: bool
    """The same calls give the same bits, and so the calls must not depend on timing."""

    def draw(self, contexts: Sequence[Context]) -> Sequence[list[Draw] | EnvFailure]:
        """The next tokens of each context. The caller may stop after any.

        A sampler that waits on a server gives none for a context whose turn is not back yet.
        """
