"""MT-GRPO: play groups of episodes, give each turn its credit, and step on the clipped loss."""

from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from mtrl.trainers import credit
from mtrl.trainers.base import StepResult, Trainer
from mtrl.trainers.batch_metrics import batch_metrics
from mtrl.trainers.evaluation import token_limits
from mtrl.trainers.losses import clipped_policy_loss, importance_ratio
from mtrl.trainers.rows import row_of, rows_of
from mtrl.trainers.seeds import Stream
from mtrl.trainers.task_order import Order
from mtrl.types import Episode, Row


class MTGRPO(Trainer):
    momentum = 0.5  # the data follows the policy, so old gradients soon point the wrong way

    def step(self, number: int) -> StepResult:
        started = perf_counter()
        episodes = self.play(number)
        sampled = perf_counter()
        metrics = self.learn(episodes)
        timing = {"rollout_seconds": sampled - started, "update_seconds": perf_counter() - sampled}
        return StepResult({**batch_metrics(episodes), **metrics, **timing}, episodes)

    def play(self, number: int) -> list[Episode]:
        config = self.config
        return self.rollouts.play(
            partial(self.policy.sampler, config.temperature),
            self.policy.chat,
            token_limits(config, self.policy),
            self._order.take(number * config.tasks_per_step, config.tasks_per_step),
            config.group_size,
            seed=[config.seed, Stream.ROLLOUTS, number],
        )

    def learn(self, episodes: list[Episode]) -> dict[str, float | None]:
        config = self.config
        groups = credit.scored_groups(episodes, config.skip_invalid_episodes)
        for group in groups:
            advantages = credit.mt_grpo(group, config.turn_coef, config.scale_rewards)
            for episode, by_turn in zip(group, advantages, strict=True):
                for turn, advantage in zip(episode.turns, by_turn, strict=True):
                    turn.advantage = advantage

        rate = config.learning_rate or (1.5e-4 if config.lora_rank else 5e-6)
        updates, ratios = [], []
        # Neighbouring groups differ in kind, so each share is balanced as the batch is.
        for share in np.array_split(range(len(groups)), config.updates_per_step):
            batch = [episode for number in share for episode in groups[number]]
            if rows := rows_of(batch):
                seen: list[Tensor] = []
                loss = partial(self._token_loss, seen)
                tokens = sum(episode.sampled_tokens for episode in batch)
                updates.append(self.learner.update(rows, loss, tokens, rate, config.temperature))
                ratios.append(torch.cat(seen))
        if not updates:
            return {"ratio_gap": self._gap_without_update(groups), "trained_tokens": 0}
        every = torch.cat(ratios)
        return {
            # Only the first update still has the weights that sampled.
            "ratio_gap": _gap(ratios[0]),
            "kl_to_sampler": (every - 1 - every.log()).mean().item(),
            "clipped": ((every - 1).abs() > config.clip).float().mean().item(),
            "loss": fmean(update.loss for update in updates),
            "grad_norm": fmean(update.grad_norm for update in updates),
            "skipped_updates": sum(update.skipped for update in updates),
            "trained_tokens": sum(update.computed_tokens for update in updates),
        }

    def _gap_without_update(self, groups: list[list[Episode]]) -> float | None:
        """With nothing to learn, one episode still shows whether sampler and trainer agree."""
        if not groups:
            return None
        row = row_of([replace(turn, advantage=None) for turn in next(groups[0][0].contexts())])
        with torch.no_grad(), self.policy.autocast():
            [(_, logprobs, _)] = self.policy.engine.score([row], self.config.temperature, 1)
        return _gap(importance_ratio(logprobs, logprobs.new_tensor(row.sampled_logprobs)))

    @cached_property
    def _order(self) -> Order:
        kinds = [task.kind for task in self.rollouts.env.tasks]
        return Order(kinds, [self.config.seed, Stream.TASKS])

    def _token_loss(self, seen: list[Tensor], rows: list[Row], logprobs: Tensor) -> Tensor:
        sampled = logprobs.new_tensor([value for row in rows for value in row.sampled_logprobs])
        advantages = logprobs.new_tensor([value for row in rows for value in row.advantages])
        advantages -= self.config.entropy_bonus * sampled
        ratio = importance_ratio(logprobs, sampled)
        seen.append(ratio.detach())
        return clipped_policy_loss(ratio, advantages, self.config.clip)


def _gap(ratios: Tensor) -> float:
    return (ratios - 1).abs().max().item()
