"""What the training loop asks of an algorithm. Each policy of a run has one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import ClassVar, TypeVar

import numpy as np
from torch import Tensor

from mtrl.config.base import Settings as BaseSettings
from mtrl.config.commands import TrainConfig
from mtrl.models.policy import Policy
from mtrl.rollouts.limits import Limits
from mtrl.runs.checkpoints import OPTIMIZER
from mtrl.trainers.learner import Learner, Update
from mtrl.types import Episode

Metrics = dict[str, float | None]
_T = TypeVar("_T")
Files = dict[str, dict[str, Tensor]]


class Algorithm:
    """What it does depends only on its input, the weights and its `state`.

    That is what makes a resumed run equal an unbroken one.
    """

    Settings: ClassVar[type[BaseSettings]] = BaseSettings
    """Those that it owns. They arrive in `config`, among the settings of the run."""
    momentum: ClassVar[float] = 0.9
    learning_rate_key: ClassVar[str] = "learning_rate"
    later_copies: ClassVar[int] = 2
    """Of the trainable weights, which it allocates in its first update: AdamW's two moments."""
    skips_solved_tasks: ClassVar[bool] = False
    """Whether it does so by default."""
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

    @classmethod
    def imitation_share(cls, config: TrainConfig) -> float:
        """Of the supervised rate, at which the policy imitates beside RL."""
        return 0.0

    @contextmanager
    def opened(self, env: str) -> Iterator[None]:
        """A run is inside this, so it may hold a second model or a connection."""
        yield

    def state(self) -> Files:
        """Every rank calls it, and the first one's result goes into the checkpoint."""
        return {OPTIMIZER: self.learner.state()}

    def load(self, checkpoint: Path) -> None:
        self.learner.load(checkpoint / OPTIMIZER)


class OnPolicy(Algorithm, ABC):
    """One that learns from the episodes which the policy has just rolled out."""

    bootstraps: ClassVar[bool] = False
    """Whether it can learn from a segment without waiting for the episode's outcome."""
    asks_the_expert: ClassVar[bool] = False
    """Whether each turn must come with the one that the expert would have taken."""
    default_imitation: ClassVar[float] = 0.0

    @classmethod
    def imitation_share(cls, config: TrainConfig) -> float:
        return cls.default_imitation if config.imitation is None else config.imitation

    def give_credit(self, groups: list[list[Episode]]) -> Metrics:
        """Set the advantage of every turn that is not a copy, if it uses advantages."""
        return {}

    @abstractmethod
    def update(self, episodes: list[Episode], off_policy: bool = False) -> Metrics:
        """`off_policy` says that other weights, or another engine, sampled some of the turns."""

    def drift(self, episodes: list[Episode]) -> float | None:
        """From the warmed-up policy, if it keeps that."""
        return None

    @staticmethod
    def _by_prompt(groups: list[list[Episode]]) -> list[list[Episode]]:
        """Unless kinds must stay mixed, like prompts go together, and are computed once."""
        if len({(group[0].env, group[0].kind, group[0].role) for group in groups}) > 1:
            return groups
        return sorted(groups, key=lambda group: group[0].turns[0].prompt_ids)

    def _minibatches(self, groups: Sequence[Sequence[_T]]) -> Iterator[list[_T]]:
        """Neighbouring groups differ in kind, so each minibatch is balanced as the batch is."""
        for numbers in np.array_split(range(len(groups)), self.config.updates_per_step):
            if len(numbers):
                yield [member for number in numbers for member in groups[number]]

    @staticmethod
    def _summary(updates: Sequence[Update]) -> Metrics:
        return {
            "loss": fmean(update.loss for update in updates),
            "grad_norm": fmean(update.grad_norm for update in updates),
            "skipped_updates": sum(update.skipped for update in updates),
            "trained_tokens": sum(update.computed_tokens for update in updates),
        }
