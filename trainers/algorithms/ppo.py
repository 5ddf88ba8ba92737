"""PPO: credit from a critic, which learns beside the policy."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import numpy as np
from torch import Tensor

from mtrl.config.trainers import PPOSettings
from mtrl.models.policy import Critic
from mtrl.rows import Row
from mtrl.runs.checkpoints import CRITIC, CRITIC_OPTIMIZER
from mtrl.trainers.algorithms.base import Files, Metrics
from mtrl.trainers.algorithms.policy_gradient import PolicyGradient
from mtrl.trainers.credit.gae import gae, step_rewards
from mtrl.trainers.learner import Learner, joined
from mtrl.trainers.losses import clipped_value_loss
from mtrl.types import Episode, Turn, contexts_of

_LEAST_SPREAD = 1e-8


@dataclass(slots=True)
class _ValueRow(Row):
    old_values: list[float] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)


class PPO(PolicyGradient):
    Settings = PPOSettings
    bootstraps = True
    later_copies = 6  # also the critic, with moments of its own
    with_turn_rewards: ClassVar[bool] = False

    def give_credit(self, groups: list[list[Episode]]) -> Metrics:
        episodes = [episode for group in groups for episode in group]
        rows = {id(episode): self._value_rows(episode) for episode in episodes}
        every_row = [row for of_episode in rows.values() for row in of_episode]
        for row, values in zip(every_row, self._critic_learner.measure(every_row), strict=True):
            row.old_values = values
        advantages = [self._advantages(episode, rows[id(episode)]) for episode in episodes]
        self._set_whitened(episodes, advantages)
        by_group = [
            [row for e in group for row in rows[id(e)] if row.positions] for group in groups
        ]
        return self._train_critic(by_group)

    def state(self) -> Files:
        return super().state() | {
            CRITIC: self._critic.placement.all_whole(self._critic.trainable),
            CRITIC_OPTIMIZER: self._critic_learner.state(),
        }

    def load(self, checkpoint: Path) -> None:
        super().load(checkpoint)
        self._critic.placement.load_into(self._critic.trainable, checkpoint / CRITIC)
        self._critic_learner.load(checkpoint / CRITIC_OPTIMIZER)

    def _last_observation(self, episode: Episode) -> Turn | None:
        """The task states and scores its turn limit, and so for credit that is a termination."""
        bootstraps = self.config.bootstrap and episode.ending != "turn_limit"
        return episode.next_turn if bootstraps or episode.ending == "segment" else None

    def _value_rows(self, episode: Episode) -> list[_ValueRow]:
        """A position for each step, and after a truncation one more, for the last observation."""
        turns, rows = list(episode.turns), []
        if last := self._last_observation(episode):
            # A value is read before its token, so which token stands here makes no difference.
            turns.append(Turn(last.prompt_ids, [0], new_context=last.new_context))
        for context in contexts_of(turns):
            row = _ValueRow([], [])
            for turn in context:
                row.ids += turn.prompt_ids
                steps = len(turn.ids) if self.config.gae == "token" else 1
                row.positions += turn.positions(len(row.ids))[:steps]
                row.ids += turn.spoken
            if limit := self._limits.context:
                row.positions[-1] = min(row.positions[-1], limit)  # only an observation overflows
            del row.ids[row.positions[-1] + 1 :]
            rows.append(row)
        return rows

    def _advantages(self, episode: Episode, rows: list[_ValueRow]) -> list[float]:
        """One for each sampled token. It also sets the rows' targets."""
        config, final_value = self.config, 0.0
        if truncated := self._last_observation(episode) is not None:
            final_value = rows[-1].old_values.pop()
            rows[-1].positions.pop()
        # The final value stands for all that was still to come, the outcome included.
        rewards = step_rewards(
            episode, config.gae == "token", self.with_turn_rewards, not truncated
        )
        values = [value for row in rows for value in row.old_values]
        advantages = gae(rewards, values, final_value, config.discount, config.gae_lambda)
        remaining = iter(advantages)
        for row in rows:
            row.targets = [value + next(remaining) for value in row.old_values]
            del row.ids[max(row.positions, default=0) + 1 :]
        if config.gae == "token":
            return advantages
        return [a for a, turn in zip(advantages, episode.turns, strict=True) for _ in turn.ids]

    def _set_whitened(self, episodes: list[Episode], advantages: list[list[float]]) -> None:
        """A copied turn has had its credit in the episode that sampled it."""
        remaining = chain.from_iterable(advantages)
        by_turn = [(t, list(islice(remaining, len(t.ids)))) for e in episodes for t in e.turns]
        by_turn = [(turn, values) for turn, values in by_turn if not turn.copied]
        every = np.array([value for _, values in by_turn for value in values] or [0.0])
        mean, spread = every.mean(), every.std()
        for turn, values in by_turn:
            values = (
                ((values - mean) / spread).tolist()
                if spread > _LEAST_SPREAD
                else [0.0] * len(values)
            )
            turn.advantage = fmean(values)
            turn.token_advantages = values if self.config.gae == "token" else None

    def _train_critic(self, by_group: list[list[_ValueRow]]) -> Metrics:
        def loss(rows: list[_ValueRow], values: Tensor) -> Tensor:
            old = joined((row.old_values for row in rows), values)
            targets = joined((row.targets for row in rows), values)
            return clipped_value_loss(values, old, targets, self.config.value_clip)

        given = self.config.critic_learning_rate
        rate = given * self.learning_rate_factor if given else self.learning_rate
        updates = [
            self._critic_learner.update(rows, loss, sum(len(row.positions) for row in rows), rate)
            for rows in list(self._minibatches(by_group)) * self.config.passes
        ]
        old = np.concatenate([row.old_values for rows in by_group for row in rows])
        targets = np.concatenate([row.targets for rows in by_group for row in rows])
        varies = targets.std() > _LEAST_SPREAD
        return {
            "value_loss": fmean(update.loss for update in updates),
            "value_explained": float(1 - (targets - old).var() / targets.var()) if varies else None,
        }

    @cached_property
    def _critic(self) -> Critic:
        """It starts from the warmed-up policy: first asked for before the first update."""
        return Critic(self.policy)

    @cached_property
    def _critic_learner(self) -> Learner:
        return Learner(self._critic, self.config, self.momentum)


class MTPPO(PPO):
    with_turn_rewards = True
