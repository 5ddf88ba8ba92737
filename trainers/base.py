"""What the loop asks of a trainer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from mtrl.config import TrainConfig
from mtrl.models.policy import Policy
from mtrl.rollouts.batch import Rollouts
from mtrl.trainers.demonstrations import Demonstrations
from mtrl.trainers.learner import Learner
from mtrl.types import Episode


@dataclass
class StepResult:
    metrics: dict[str, float | None]
    episodes: list[Episode] = field(default_factory=list)


class Trainer(ABC):
    """A step depends only on its number, the seed, the weights and the optimiser's state.

    That is what makes a resumed run equal an unbroken one.
    """

    continues_warmup: ClassVar[bool] = False
    """Whether it keeps the warm-up's optimiser state."""
    momentum: ClassVar[float] = 0.9

    def __init__(
        self, config: TrainConfig, policy: Policy, rollouts: Rollouts, demos: Demonstrations
    ):
        self.config, self.policy, self.rollouts, self.demos = config, policy, rollouts, demos
        self.learner = Learner(policy, config, self.momentum)

    @property
    def steps(self) -> int:
        return 20 if self.config.steps is None else self.config.steps

    @abstractmethod
    def step(self, number: int) -> StepResult:
        """Take step `number`, counted from 0."""
