"""What the training loop asks of an algorithm. Each policy of a run has one."""

from pathlib import Path
from typing import ClassVar

from torch import Tensor

from mtrl import settings
from mtrl.config import TrainConfig
from mtrl.models.policy import Policy
from mtrl.rollouts.limits import Limits
from mtrl.runs.checkpoints import OPTIMIZER
from mtrl.trainers.learner import Learner

Metrics = dict[str, float | None]
Files = dict[str, dict[str, Tensor]]


class Algorithm:
    """What it does depends only on its input, the weights and its `state`.

    That is what makes a resumed run equal an unbroken one.
    """

    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    """Those that it owns. They arrive in `config`, among the settings of the run."""
    momentum: ClassVar[float] = 0.9
    learning_rate_key: ClassVar[str] = "learning_rate"
    later_copies: ClassVar[int] = 2
    """Of the trainable weights, which it allocates in its first update: AdamW's two moments."""
    is_in_a_game = False
    learning_rate_factor = 1.0
    """The schedule's, for the step in hand."""

    def __init__(self, config: TrainConfig, policy: Policy, max_turns: int = 1):
        self.config, self.policy = config, policy
        self.learner = Learner(policy, config, self.momentum)
        self._limits, self._max_turns = Limits.of(config, policy.max_positions), max_turns

    @property
    def learning_rate(self) -> float:
        return self.config.learning_rate_of(self.learning_rate_key) * self.learning_rate_factor

    def state(self) -> Files:
        """Every rank calls it, and the first one's result goes into the checkpoint."""
        return {OPTIMIZER: self.learner.state()}

    def load(self, checkpoint: Path) -> None:
        self.learner.load(checkpoint / OPTIMIZER)
