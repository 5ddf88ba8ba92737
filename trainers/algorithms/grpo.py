"""The GRPO trainers. They differ only in how they compare the episodes of a group."""

from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any, ClassVar

from mtrl.config.base import Settings as BaseSettings
from mtrl.config.trainers import GiGPOSettings, GRPOSettings, MTGRPOSettings, RLSettings
from mtrl.errors import UsageError
from mtrl.trainers.algorithms.base import Metrics
from mtrl.trainers.algorithms.policy_gradient import PolicyGradient
from mtrl.trainers.credit.anchors import gigpo
from mtrl.trainers.credit.branches import against_siblings
from mtrl.trainers.credit.groups import Advantages, Options, merged, outcome_only, two_turn_rule
from mtrl.trainers.credit.returns import look_ahead
from mtrl.types import Episode

CreditRule = Callable[[Sequence[Episode]], Sequence[Sequence[float]]]


class GRPO(PolicyGradient):
    """Outcome-only GRPO. A subclass may have its own `credit`, `token_loss` and `Settings`."""

    Settings: ClassVar[type[BaseSettings]] = GRPOSettings
    scales_by_default: ClassVar[bool] = True

    def credit(self, group: Sequence[Episode]) -> Sequence[Sequence[float]]:
        """For each episode of a group, an advantage for each of its turns."""
        return outcome_only(group, self._options)

    def give_credit(self, groups: list[list[Episode]]) -> Metrics:
        for group, advantages in zip(groups, self._credit_of_batch(groups), strict=True):
            for episode, by_turn in zip(group, advantages, strict=True):
                for turn, advantage in zip(episode.turns, by_turn, strict=True):
                    turn.advantage = None if turn.copied else advantage
        return {}

    def _credit_of_batch(self, groups: list[list[Episode]]) -> list[Advantages]:
        return [_checked(self.credit(group), group, self.config.trainer) for group in groups]

    @property
    def _options(self) -> Options:
        config = self.config
        scale = self.scales_by_default if config.scale_rewards is None else config.scale_rewards
        return Options(scale, config.leave_one_out, config.turn_coef, config.discount)


class MergedGRPO(GRPO):
    def credit(self, group: Sequence[Episode]) -> Sequence[Sequence[float]]:
        return merged(group, self._options)


class MTGRPO(GRPO):
    Settings = MTGRPOSettings
    # Where no episode is solved, scaling would make a small charge count as much as a success.
    scales_by_default = False
    default_imitation = 1.0
    skips_solved_tasks = True

    def _credit_of_batch(self, groups: list[list[Episode]]) -> list[Advantages]:
        if self.config.branching:
            return [against_siblings(group, self._options) for group in groups]
        return look_ahead(groups, self._options)


class PaperMTGRPO(GRPO):
    Settings = MTGRPOSettings

    def credit(self, group: Sequence[Episode]) -> Sequence[Sequence[float]]:
        return two_turn_rule(group, self._options)


class GiGPO(GRPO):
    Settings = GiGPOSettings

    def credit(self, group: Sequence[Episode]) -> Sequence[Sequence[float]]:
        config = self.config
        return gigpo(group, self._options.scale, config.step_coef, config.step_discount)


def with_credit(rule: CreditRule) -> type[GRPO]:
    class WithCredit(GRPO):
        Settings = RLSettings

        def credit(self, group: Sequence[Episode]) -> Sequence[Sequence[float]]:
            return rule(group)

    return WithCredit


def _checked(given: Any, group: Sequence[Episode], trainer: str) -> Advantages:
    """A user's rule may return anything."""
    turns = [len(episode.turns) for episode in group]
    try:
        advantages = [[float(value) for value in by_turn] for by_turn in given]
    except (TypeError, ValueError):
        advantages = []
    if list(map(len, advantages)) != turns:
        raise UsageError(
            f"{trainer} must give a list for each episode, with a number for each turn "
            f"(here {turns} numbers), but gave {given!r:.200}"
        )
    if not all(isfinite(value) for by_turn in advantages for value in by_turn):
        raise UsageError(f"{trainer} gave an advantage that is not finite: {given!r:.200}")
    return advantages
