"""What the loop asks of a trainer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from mtrl import launcher
from mtrl.config import TrainConfig
from mtrl.errors import UsageError
from mtrl.models.policy import Policy
from mtrl.rollouts.batch import Rollouts
from mtrl.runs.checkpoints import OPTIMIZER
from mtrl.trainers.arena import Arena, Files
from mtrl.trainers.demonstrations import Demonstrations
from mtrl.trainers.learner import Learner
from mtrl.types import Episode

Metrics = dict[str, float | None]


@dataclass
class StepResult:
    metrics: Metrics
    tokens: int
    """What it spent of `token_budget`: tokens sampled, or tokens imitated."""
    episodes: list[Episode] = field(default_factory=list)


class Trainer(ABC):
    """A step depends only on its number, the seed, the weights and its `state`.

    That is what makes a resumed run equal an unbroken one.
    """

    continues_warmup: ClassVar[bool] = False
    """Whether it keeps the warm-up's optimiser state."""
    momentum: ClassVar[float] = 0.9
    rate_key: ClassVar[str] = "learning_rate"
    unsupported: ClassVar[tuple[str, ...]] = ("branching", "segment_turns")
    """Keys that it would have to ignore, though a user would expect them to act."""
    shares_work: ClassVar[bool] = True
    """Whether it can run on several ranks."""

    def __init__(
        self, config: TrainConfig, policy: Policy, rollouts: Rollouts, demos: Demonstrations
    ):
        self.config, self.policy, self.rollouts, self.demos = config, policy, rollouts, demos
        self.learner = Learner(policy, config, self.momentum)
        self.arena = Arena(config, policy)

    @classmethod
    def check(cls, config: TrainConfig) -> None:
        for key in cls.unsupported:
            if getattr(config, key) != TrainConfig.model_fields[key].default:
                raise UsageError(f"{key}: the trainer {config.trainer} does not support it")
        if launcher.rank_count() > 1 and config.segment_turns:
            raise UsageError("segment_turns runs in one process only")
        if launcher.rank_count() > 1 and not cls.shares_work:
            raise UsageError(f"the trainer {config.trainer} runs in one process only")

    @property
    def steps(self) -> int | None:
        """None if only `token_budget` ends the run."""
        return self.config.step_limit

    @property
    def members(self) -> Mapping[str, "Trainer"]:
        """The trainers that have a policy of their own, by the folder that each is kept in."""
        return {"": self}

    def warms_up(self, member: "Trainer") -> bool:
        return True

    @abstractmethod
    def step(self, number: int) -> StepResult:
        """Take step `number`, counted from 0."""

    def state(self) -> Files:
        """Every rank calls it, and the first one's result goes into the checkpoint."""
        return {OPTIMIZER: self.learner.state()} | self.arena.state()

    def load(self, checkpoint: Path) -> None:
        self.learner.load(checkpoint / OPTIMIZER)
        self.arena.load(checkpoint)
