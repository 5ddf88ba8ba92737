"""What draws tokens: the built-in sampler, or an inference server."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

Draw = tuple[int, float]
"""A token and its log-prob."""


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token, and reports its log-prob at temperature 1."""
    stop_ids: Collection[int] = ()
    """Such a token ends the completion, and is its last."""
    stop: Callable[[int], bool] | None = None
    """It is called once with each new token, and may end the completion there."""
    seed: int | np.random.SeedSequence = 0
    cache_key: Hashable = None
    """Prompts with one key each extend the last. Their KV cache is kept until `release`."""


@dataclass
class Completion:
    version: int | None = None
    """The training steps that the sampling weights had had."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_reason: Literal["stop", "max_tokens"] | None = None

    def extend(self, draws: Iterable[Draw], params: SamplingParams) -> None:
        """Take the draws up to the one that ends it, and drop the rest."""
        for token, logprob in draws:
            self.ids.append(token)
            self.logprobs.append(logprob)
            if (params.stop and params.stop(token)) or token in params.stop_ids:
                self.stop_reason = "stop"
            elif len(self.ids) >= params.max_tokens:
                self.stop_reason = "max_tokens"
            if self.stop_reason:
                return


class Sampler(Protocol):
    """Token ids in and out, a whole turn at a time. Calls that overlap are sampled as a batch."""

    async def sample(self, ids: Sequence[int], params: SamplingParams) -> Completion: ...

    def release(self, cache_key: Hashable) -> None: ...
