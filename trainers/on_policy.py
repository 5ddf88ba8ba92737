"""What every RL trainer shares: play groups of episodes, give credit, step on the clipped loss."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mtrl.runs.checkpoints import REFERENCE
from mtrl.trainers.arena import Files, Request
from mtrl.trainers.base import Metrics, StepResult, Trainer
from mtrl.trainers.batch_metrics import batch_metrics
from mtrl.trainers.credit.groups import scored_groups
from mtrl.trainers.losses import clipped_policy_loss, importance_ratio, k3, truncated_weights
from mtrl.trainers.rows import joined, row_of, rows_of
from mtrl.trainers.seeds import Stream
from mtrl.trainers.task_order import Order
from mtrl.types import Episode, Row

_T = TypeVar("_T")
_Ratios = dict[int, Tensor]
"""By the id of each row, so that a pass which is taken again does not count twice."""


class OnPolicy(Trainer):
    momentum = 0.5  # the data follows the policy, so old gradients soon point the wrong way
    unsupported: ClassVar[tuple[str, ...]] = ("branching",)
    keeps_reference = False
    """Also without `kl_coef`, to measure its `drift`."""

    def step(self, number: int) -> StepResult:
        started = perf_counter()
        episodes = self.arena.batch(number, self.request, self.steps)
        sampled = perf_counter()
        metrics = self.learn(episodes)
        if self.arena.samples_elsewhere:
            versions = (t.version for e in episodes for t in e.turns if t.version is not None)
            metrics["staleness"] = number - min(versions, default=number)
        timing = {"rollout_seconds": sampled - started, "update_seconds": perf_counter() - sampled}
        tokens = sum(episode.sampled_tokens for episode in episodes)
        return StepResult({**batch_metrics(episodes), **metrics, **timing}, tokens, episodes)

    def play(self, number: int) -> list[Episode]:
        return self.arena.play(self.request(number))

    def learn(self, episodes: list[Episode]) -> Metrics:
        groups = scored_groups(episodes, self.config.skip_invalid_episodes)
        if not groups:
            return {"ratio_gap": None, "trained_tokens": 0}
        return self.give_credit(groups) | self._update(episodes, groups)

    def drift(self, episodes: list[Episode]) -> float:
        """From the warmed-up policy, as the KL divergence on one episode of each group."""
        one_each = {episode.group: episode for episode in episodes}.values()
        return self._add_reference(rows_of(one_each, every_turn=True))

    @abstractmethod
    def give_credit(self, groups: list[list[Episode]]) -> Metrics:
        """Set the advantage of every turn."""

    def token_loss(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """A loss for each token, from its probability now over that when it was sampled."""
        return clipped_policy_loss(ratio, advantages, self.config.clip, self.config.clip_high)

    def state(self) -> Files:
        files = super().state()
        if self.config.kl_coef or self.keeps_reference:
            files[REFERENCE] = self.policy.placement.all_whole(self._reference)
        return files

    def load(self, checkpoint: Path) -> None:
        super().load(checkpoint)
        if self.config.kl_coef or self.keeps_reference:
            self.policy.placement.load_into(self._reference, checkpoint / REFERENCE)

    def request(self, number: int) -> Request:
        config = self.config
        tasks = self._order.take(number * config.tasks_per_step, config.tasks_per_step)
        seed = [config.seed, Stream.ROLLOUTS, number]
        return Request(
            self.rollouts,
            tasks,
            config.group_size,
            seed,
            config.temperature,
            config.branching,
            random_budgets=config.random_budgets,
            step=number,
            name=f"step-{number}",
        )

    def _update(self, episodes: list[Episode], groups: list[list[Episode]]) -> Metrics:
        """`groups` holds those of the batch's `episodes` that count."""
        config = self.config
        shares = [(self._rows(batch), self._divisor(batch)) for batch in self._shares(groups)]
        every_row = [row for rows, _ in shares for row in rows]
        metrics: Metrics = (
            {"kl_to_reference": self._add_reference(every_row)} if config.kl_coef else {}
        )
        # A single update still has the step's first weights, and needs no pass to learn of them.
        if self.arena.samples_elsewhere and len(shares) * config.passes > 1:
            measured = self.learner.measure(every_row, config.temperature)
            for row, logprobs in zip(every_row, measured, strict=True):
                row.old_logprobs = logprobs
        updates, ratios = [], []
        for rows, divisor in shares * config.passes:
            if rows:
                seen: _Ratios = {}
                loss, rate = partial(self._loss, seen), config.rate("learning_rate")
                updates.append(self.learner.update(rows, loss, divisor, rate, config.temperature))
                own = [pair for pairs in seen.values() for pair in pairs.tolist()]
                ratios.append(torch.tensor(list(chain(*self.policy.ranks.gather(own)))))
        if not updates:
            return {"ratio_gap": self._gap_on(groups[0][0]), "trained_tokens": 0}
        every, to_old = torch.cat(ratios).T
        clipped = (to_old < 1 - config.clip) | (to_old > 1 + (config.clip_high or config.clip))
        if self.arena.samples_elsewhere:
            metrics["capped"] = (every / to_old > config.importance_cap).float().mean().item()
        return metrics | {
            # Only the first update still has the weights that sampled.
            "ratio_gap": _gap(ratios[0][:, 0]),
            "kl_to_sampler": (every - 1 - every.log()).mean().item(),
            "clipped": clipped.float().mean().item(),
            "loss": fmean(update.loss for update in updates),
            "grad_norm": fmean(update.grad_norm for update in updates),
            "skipped_updates": sum(update.skipped for update in updates),
            "trained_tokens": sum(update.computed_tokens for update in updates),
        }

    def _shares(self, groups: Sequence[Sequence[_T]]) -> Iterator[list[_T]]:
        """Neighbouring groups differ in kind, so each share is balanced as the batch is."""
        for share in np.array_split(range(len(groups)), self.config.updates_per_step):
            if len(share):
                yield [member for number in share for member in groups[number]]

    def _rows(self, batch: list[Episode]) -> list[Row]:
        rows = []
        for episode in batch:
            for row in rows_of([episode], every_turn=bool(self.config.kl_coef)):
                if self.config.normalise == "sequence":
                    row.weight = 1 / episode.sampled_tokens
                rows.append(row)
        return rows

    def _divisor(self, batch: list[Episode]) -> int:
        if self.config.normalise == "token":
            return sum(episode.sampled_tokens for episode in batch)
        return len(batch) * (self._longest_episode if self.config.normalise == "constant" else 1)

    def _add_reference(self, rows: list[Row]) -> float:
        """It returns the KL divergence of the sampler from the reference."""
        with self.policy.placement.wearing(self._reference):
            measured = self.learner.measure(rows, self.config.temperature)
        for row, logprobs in zip(rows, measured, strict=True):
            row.reference_logprobs = logprobs
        sampled = torch.tensor([value for row in rows for value in row.sampled_logprobs])
        return k3(sampled, joined(measured, sampled)).mean().item()

    def _loss(self, seen: _Ratios, rows: list[Row], logprobs: Tensor) -> Tensor:
        """`seen` gets each token's ratio to the sampler's probability, and to the old one."""
        config = self.config
        sampled = joined((row.sampled_logprobs for row in rows), logprobs)
        advantages = joined((row.advantages for row in rows), logprobs)
        advantages -= config.entropy_bonus * sampled * (advantages != 0)
        old = sampled
        if self.arena.samples_elsewhere:
            measured = joined((row.old_logprobs for row in rows), logprobs)
            old = measured if len(measured) else logprobs.detach()
        ratio = importance_ratio(logprobs, old)
        pairs = torch.stack([importance_ratio(logprobs, sampled), ratio], dim=1).detach().cpu()
        seen |= zip(map(id, rows), pairs.split([len(row.positions) for row in rows]), strict=True)
        losses = self.token_loss(ratio, advantages)
        losses = losses * truncated_weights(old, sampled, config.importance_cap)
        if config.kl_coef:
            reference = joined((row.reference_logprobs for row in rows), logprobs)
            losses = losses + config.kl_coef * k3(logprobs, reference)
        return losses * joined(([row.weight] * len(row.positions) for row in rows), logprobs)

    def _gap_on(self, episode: Episode) -> float:
        """Without an update of ours, one episode still shows whether sampler and trainer agree."""
        row = row_of(next(episode.contexts()))
        logprobs = torch.tensor(self.learner.measure([row], self.config.temperature)[0])
        return _gap(importance_ratio(logprobs, torch.tensor(row.sampled_logprobs)))

    @property
    def _longest_episode(self) -> int:
        return self.arena.limits.longest_episode(self.rollouts.env.options.max_turns)

    @cached_property
    def _reference(self) -> dict[str, nn.Parameter]:
        """The warmed-up policy: first asked for before the first update."""
        return self.policy.copy_of_trainable()

    @cached_property
    def _order(self) -> Order:
        kinds = [task.kind for task in self.rollouts.env.tasks]
        return Order(kinds, [self.config.seed, Stream.TASKS])


def _gap(ratios: Tensor) -> float:
    return (ratios - 1).abs().max().item()
