"""The seam between episodes and whatever draws their tokens."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from mtrl.errors import EnvFailure

Draw = tuple[int, float]
"""A token and its log-prob."""


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token, and reports its log-prob at temperature 1."""
    stop_ids: Collection[int] = ()
    """Such a token ends the turn, and is its last."""
    stop: Callable[[list[int]], bool] | None = None
    """It sees the turn so far after each token, and may end it there."""
    seed: int | Sequence[int] = 0


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    logprobs: list[float]
    stop_reason: Literal["stop_id", "stop", "max_tokens"]
    version: int | None
    """The training steps that the sampling weights had had."""


class Sampler(Protocol):
    """Token ids in and out, a whole turn at a time. Calls that overlap are sampled as a batch."""

    async def sample(self, ids: Sequence[int], params: SamplingParams) -> Completion: ...

    async def logprobs(self, ids: Sequence[int]) -> list[float]:
        """Of each token after the first, at temperature 1."""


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
    temperature: float | None = None
    """In place of the sampler's own."""
    _uniforms: list[float] = field(default_factory=list)

    def uniform(self, position: int) -> float:
        """The random number that picks the token at `position`, whenever it is asked for."""
        while len(self._uniforms) <= position:
            self._uniforms += self.rng.random(256).tolist()
        return self._uniforms[position]


class TokenSampler(Protocol):
    """One decoding step at a time, for a caller that keeps the batch itself."""

    repeatable: bool
    """The same calls give the same bits, and so the calls must not depend on timing."""

    def draw(self, contexts: Sequence[Context]) -> Sequence[list[Draw] | EnvFailure]:
        """The next tokens of each context. The caller may stop after any.

        A context gets none while it waits for a server, or for room in the KV cache.
        """
