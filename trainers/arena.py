"""Where a policy's episodes are played. Here each rank samples its share of the tasks itself."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from torch import Tensor

from mtrl.config import ModelConfig
from mtrl.models.policy import Policy
from mtrl.rollouts.batch import Rollouts, unless_all_failed
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.player import Encoders
from mtrl.rollouts.sampler import TokenSampler
from mtrl.types import Episode

Files = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Request:
    rollouts: Rollouts
    tasks: Sequence[int]
    group_size: int
    seed: Sequence[int]
    temperature: float
    branching: bool = False
    on_finished: Callable[[int], None] = lambda episodes: None
    random_budgets: bool = False
    step: int | None = None
    """Of training, which a rubric's weights may follow."""
    name: str = "score"
    """Of the batch, for its journals."""


class Arena:
    """Every rank gets all the episodes, so that credit and the loss's divisor need no more talk."""

    samples_elsewhere = False
    """Whether sampled log-probs may be of other weights, or of another engine."""
    journals: Path | None = None

    def __init__(self, config: ModelConfig, policy: Policy):
        self.policy, self.limits = policy, token_limits(config, policy)

    def play(self, request: Request) -> list[Episode]:
        """With the weights as they are now."""
        ranks = self.policy.ranks
        sampler = partial(self._sampler, request.temperature)
        own = self._play(request, sampler, ranks.share, request.step)
        return unless_all_failed(sorted(chain(*ranks.gather(own)), key=lambda e: e.group))

    def batch(
        self, number: int, request_of: Callable[[int], Request], steps: int | None
    ) -> list[Episode]:
        """The episodes of step `number` of `steps`."""
        return self.play(request_of(number))

    def state(self) -> Files:
        return {}

    def load(self, checkpoint: Path) -> None:
        pass

    def still_needs(self, journal: str, steps: int) -> bool:
        """Whether a run that resumes after so many steps would read that journal."""
        kind, number, *_ = journal.split("-")
        return kind == "step" and int(number) >= steps

    @property
    def _encoders(self) -> Encoders:
        return self.policy.chat

    def _sampler(self, temperature: float) -> AbstractContextManager[TokenSampler]:
        return self.policy.sampler(temperature)

    def _play(
        self,
        request: Request,
        open_sampler: Callable[[], AbstractContextManager[TokenSampler]],
        share: slice | None,
        version: int | None,
    ) -> list[Episode]:
        return request.rollouts.play(
            open_sampler,
            self._encoders,
            replace(self.limits, random_budgets=request.random_budgets),
            request.tasks,
            request.group_size,
            request.seed,
            partial(request.on_finished, share.step if share else 1),  # the others keep pace
            request.branching,
            share,
            request.step,
            version,
            self.journals and self.journals / request.name,
        )


def token_limits(config: ModelConfig, policy: Policy) -> Limits:
    return Limits.of(config, policy.max_positions)
