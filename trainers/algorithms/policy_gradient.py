"""What every RL algorithm shares: steps on the clipped loss, for turns that have their credit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from mtrl.config.base import Settings as BaseSettings
from mtrl.config.trainers import RLSettings
from mtrl.rows import Row, row_of, rows_of
from mtrl.runs.checkpoints import REFERENCE, TRUST_REGION
from mtrl.trainers.algorithms.base import Files, Metrics, OnPolicy
from mtrl.trainers.credit.groups import scored_groups
from mtrl.trainers.credit.syntax import with_syntax_spared
from mtrl.trainers.learner import joined
from mtrl.trainers.losses import clipped_policy_loss, importance_ratio, k2, k3, truncated_weights
from mtrl.trainers.trust_region import (
    TrustRegion,
    beyond_rounding,
    choices_in,
    estimated_kl,
    rows_to_measure,
)
from mtrl.types import Episode

_Ratios = dict[int, Tensor]
"""By the id of each row, so that a pass which is taken again does not count twice."""


class PolicyGradient(OnPolicy, ABC):
    Settings: ClassVar[type[BaseSettings]] = RLSettings
    momentum = 0.5  # the data follows the policy, so old gradients soon point the wrong way
    later_copies = 3  # also the weights before the step

    @property
    def learning_rate(self) -> float:
        return super().learning_rate * self.trust_region.rate_factor

    @abstractmethod
    def give_credit(self, groups: list[list[Episode]]) -> Metrics:
        """Set the advantage of every turn that is not a copy."""

    def token_loss(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """A loss for each token, from its probability now over that when it was sampled."""
        return clipped_policy_loss(ratio, advantages, self.config.clip, self.config.clip_high)

    def update(self, episodes: list[Episode], off_policy: bool = False) -> Metrics:
        config = self.config
        if not (groups := scored_groups(episodes, config.skip_invalid_episodes)):
            return {"ratio_gap": None, "trained_tokens": 0}
        groups = [with_syntax_spared(group, self.policy.renderer.decode) for group in groups]
        parts = self._minibatches(self._by_prompt(groups))
        minibatches = [(self._rows(part), self._divisor(part)) for part in parts]
        every_row = [row for rows, _ in minibatches for row in rows]
        metrics: Metrics = {}
        if config.kl_coef:
            metrics["kl_to_reference"] = self._add_reference(every_row)
        # A single update still has the step's first weights, and needs no pass to learn of them.
        if off_policy and len(minibatches) * config.passes > 1:
            measured = self.learner.measure(every_row, config.temperature)
            for row, logprobs in zip(every_row, measured, strict=True):
                row.old_logprobs = logprobs
        if not every_row:
            return {"ratio_gap": self._gap_on(groups[0][0]), "trained_tokens": 0}
        divergence, metrics["learning_rate"] = self._gauge(groups, off_policy), self.learning_rate
        updates, ratios, moves = [], [], list[tuple[Tensor, int]]()
        self.trust_region.begin(lambda: divergence(moves[0]))
        for rows, divisor in minibatches * config.passes:
            if rows:
                seen: _Ratios = {}
                loss, rate = partial(self._loss, seen, off_policy), self.learning_rate
                updates.append(self.learner.update(rows, loss, divisor, rate, config.temperature))
                of_rank = [token for tokens in seen.values() for token in tokens.tolist()]
                ratios.append(torch.tensor(list(chain(*self.policy.ranks.gather(of_rank)))))
                moves.append((ratios[-1][:, 1], choices_in(rows, self.policy.ranks)))
                self.trust_region.after_an_update()
        metrics |= self.trust_region.end(estimated_kl(moves))
        to_sampler, to_old, _ = torch.cat(ratios).T
        clipped = (to_old < 1 - config.clip) | (to_old > 1 + (config.clip_high or config.clip))
        if off_policy:
            metrics["capped"] = (to_sampler / to_old > config.importance_cap).float().mean().item()
        # Only the first update still has the weights that sampled, and only of the newest turns.
        first, _, versions = ratios[0].T
        fresh = first[versions == max(turn.version or 0 for e in episodes for turn in e.turns)]
        return metrics | {
            "ratio_gap": _gap(fresh) if len(fresh) else None,
            "kl_to_sampler": (to_sampler - 1 - to_sampler.log()).mean().item(),
            "clipped": clipped.float().mean().item(),
            **self._summary(updates),
        }

    def drift(self, episodes: list[Episode]) -> float | None:
        """From the warmed-up policy, as the KL divergence on one episode of each group."""
        one_each = {e.group: e for e in episodes if e.sampled_tokens and not e.failure}
        rows = rows_of(one_each.values(), every_turn=True)
        return self._add_reference(rows) if rows else None

    def state(self) -> Files:
        files = super().state() | {TRUST_REGION: self.trust_region.state()}
        if self.config.kl_coef or self.is_in_a_game:  # a game's roles measure their drift from it
            files[REFERENCE] = self.policy.placement.all_whole(self._reference)
        return files

    def load(self, checkpoint: Path) -> None:
        super().load(checkpoint)
        if (checkpoint / TRUST_REGION).exists():  # without one, the next step finds its size anew
            self.trust_region.load(checkpoint / TRUST_REGION)
        if self.config.kl_coef or self.is_in_a_game:
            self.policy.placement.load_into(self._reference, checkpoint / REFERENCE)

    def _rows(self, episodes: list[Episode]) -> list[Row]:
        rows = []
        for episode in episodes:
            for row in rows_of([episode], every_turn=bool(self.config.kl_coef)):
                if self.config.normalise == "sequence":
                    row.weight = 1 / episode.sampled_tokens
                rows.append(row)
        return rows

    def _gauge(
        self, groups: list[list[Episode]], off_policy: bool
    ) -> Callable[[tuple[Tensor, int]], float]:
        """What tells how far the policy has moved from where it is now, on some of the batch."""
        rows, temperature = rows_to_measure(groups), self.config.temperature

        def logprobs() -> Tensor:
            return torch.tensor(list(chain(*self.learner.measure(rows, temperature))))

        sampled = torch.tensor([logprob for row in rows for logprob in row.sampled_logprobs])
        old = logprobs() if off_policy else sampled

        def divergence(first_update: tuple[Tensor, int]) -> float:
            summed, choices = k2(logprobs(), old).sum().item(), choices_in(rows, self.policy.ranks)
            return beyond_rounding(summed, choices, first_update) / max(1, choices)

        return divergence

    def _divisor(self, episodes: list[Episode]) -> int:
        if self.config.normalise == "token":
            return sum(episode.sampled_tokens for episode in episodes)
        return len(episodes) * (self._longest_episode if self.config.normalise == "constant" else 1)

    def _add_reference(self, rows: list[Row]) -> float:
        """It returns the KL divergence of the sampler from the reference."""
        with self.policy.placement.swapped_in(self._reference):
            measured = self.learner.measure(rows, self.config.temperature)
        for row, logprobs in zip(rows, measured, strict=True):
            row.reference_logprobs = logprobs
        sampled = torch.tensor([value for row in rows for value in row.sampled_logprobs])
        return k3(sampled, joined(measured, sampled)).mean().item()

    def _loss(self, seen: _Ratios, off_policy: bool, rows: list[Row], logprobs: Tensor) -> Tensor:
        """`seen` gets each token's ratios to the sampler and to the old policy, and its version."""
        config = self.config
        old = sampled = joined((row.sampled_logprobs for row in rows), logprobs)
        advantages = joined((row.advantages for row in rows), logprobs)
        advantages -= config.entropy_bonus * sampled * (advantages != 0)
        if off_policy:
            measured = joined((row.old_logprobs for row in rows), logprobs)
            old = measured if len(measured) else logprobs.detach()
        ratio, versions = importance_ratio(logprobs, old), joined((r.versions for r in rows), old)
        table = (
            torch.stack([importance_ratio(logprobs, sampled), ratio, versions], 1).detach().cpu()
        )
        seen |= zip(map(id, rows), table.split([len(row.positions) for row in rows]), strict=True)
        losses = self.token_loss(ratio, advantages)
        losses = losses * truncated_weights(old, sampled, config.importance_cap)
        if config.kl_coef:
            reference = joined((row.reference_logprobs for row in rows), logprobs)
            losses = losses + config.kl_coef * k3(logprobs, reference)
        return losses * joined(([row.weight] * len(row.positions) for row in rows), logprobs)

    def _gap_on(self, episode: Episode) -> float:
        """Without an update of ours, one turn still shows whether sampler and trainer agree."""
        *_, turns = episode.contexts()
        row = row_of(turns, lambda turn: turn is turns[-1])
        logprobs = torch.tensor(self.learner.measure([row], self.config.temperature)[0])
        return _gap(importance_ratio(logprobs, torch.tensor(row.sampled_logprobs)))

    @property
    def _longest_episode(self) -> int:
        return self._limits.longest_episode(self._max_turns)

    @cached_property
    def trust_region(self) -> TrustRegion:
        return TrustRegion(self.learner, self.policy.trainable, self.config.max_kl)

    @cached_property
    def _reference(self) -> dict[str, nn.Parameter]:
        """The warmed-up policy: first asked for before the first update."""
        return self.policy.copy_of_trainable()


def _gap(ratios: Tensor) -> float:
    return (ratios - 1).abs().max().item()
