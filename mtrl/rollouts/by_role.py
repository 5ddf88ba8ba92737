"""Sampling a game, in which each role may have a model of its own."""

from collections.abc import Mapping, Sequence

from mtrl.errors import EnvFailure
from mtrl.rollouts.sampler import Context, Draw, TokenSampler


class ByRole:
    def __init__(self, samplers: Mapping[str, TokenSampler]):
        self._samplers = samplers
        self.repeatable = all(sampler.repeatable for sampler in samplers.values())

    def draw(self, contexts: Sequence[Context]) -> list[list[Draw] | EnvFailure]:
        drawn: dict[Context, list[Draw] | EnvFailure] = {}
        for sampler in dict.fromkeys(self._samplers.values()):
            if own := [c for c in contexts if self._samplers[c.role] is sampler]:
                drawn.update(zip(own, sampler.draw(own), strict=True))
        return [drawn[context] for context in contexts]
