"""Training on episodes a segment at a time."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from mtrl.config import TrainConfig
from mtrl.models.policy import Policy
from mtrl.models.tensor_files import load_tensors
from mtrl.rollouts.batch import Rollouts, starts_of_group, unless_all_failed
from mtrl.rollouts.player import Player, Start
from mtrl.rollouts.segments import Segments
from mtrl.runs.checkpoints import SEGMENTS
from mtrl.trainers.arena import Arena, Files, Request
from mtrl.trainers.seeds import Stream
from mtrl.trainers.task_order import Order
from mtrl.types import Episode


class SegmentArena(Arena):
    """Held-out episodes are still played whole."""

    def __init__(self, config: TrainConfig, policy: Policy, rollouts: Rollouts):
        super().__init__(config, policy)
        self._config, self.samples_elsewhere = config, config.straggler_seconds is not None
        self._order = Order([task.kind for task in rollouts.env.tasks], [config.seed, Stream.TASKS])
        limits = replace(
            self.limits, segment=config.segment_turns, random_budgets=config.random_budgets
        )
        self._segments = Segments(
            rollouts,
            (config.tasks_per_step, config.group_size),
            self._starts_of,
            lambda env, start: Player(env, policy.chat, limits, start),
            config.straggler_seconds,
        )

    def batch(
        self, number: int, request_of: Callable[[int], Request], steps: int | None
    ) -> list[Episode]:
        with self.policy.sampler(self._config.temperature) as sampler:
            return unless_all_failed(self._segments.advance(sampler, number))

    def state(self) -> Files:
        return {SEGMENTS: {"groups": torch.tensor(self._segments.state())}}

    def load(self, checkpoint: Path) -> None:
        self._segments.restore(load_tensors(checkpoint / SEGMENTS)["groups"].tolist())

    def still_needs(self, journal: str, steps: int) -> bool:
        state = self._segments.state()
        live, newest = [g[0] for g in state if any(g[2:])], max(g[0] for g in state)
        kind, number, *_ = journal.split("-")
        return kind == "group" and (int(number) in live or int(number) > newest)

    def _starts_of(self, group: int) -> list[Start]:
        [task], config = self._order.take(group, 1), self._config
        stem = self.journals and self.journals / "group"
        return starts_of_group(task, group, config.group_size, [config.seed, Stream.ROLLOUTS], stem)
