"""A run's policies with their algorithms, and the parts of a step: collect, credit, update."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from mtrl.config.commands import TrainConfig
from mtrl.models.inference import LocalInference
from mtrl.models.loading import load_tensors
from mtrl.models.policy import Policy
from mtrl.rollouts.collector import Collector, InFlightGroup
from mtrl.rollouts.demonstrations import Demos
from mtrl.rollouts.groups import FAILED
from mtrl.rollouts.tasks import Stream
from mtrl.runs.checkpoints import (
    ATTEMPTS,
    AVERAGE,
    IMITATION_OPTIMIZER,
    OPEN_EPISODES,
    POOL,
    SEGMENTS,
    WEIGHTS,
)
from mtrl.runs.episodes import placed_episodes
from mtrl.runs.folder import RunFolder
from mtrl.runs.migrations import migrated_slots
from mtrl.trainers.algorithms.base import Algorithm, Files, Metrics, OnPolicy
from mtrl.trainers.algorithms.sft import SFT
from mtrl.trainers.credit.branches import weigh_turns
from mtrl.trainers.credit.groups import scored_groups
from mtrl.trainers.credit.segments import credit_segments, place_late_rewards
from mtrl.trainers.learner import WeightAverage
from mtrl.training.information_gain import reward_information_gain
from mtrl.training.partner_pool import PartnerPool
from mtrl.types import Episode, Turn


@dataclass(frozen=True)
class Batch:
    step: int
    episodes: list[Episode]
    by_role: dict[str, list[Episode]]
    demonstrations: list[list[Turn]] = field(default_factory=list)
    """Beside those that its failed groups hold."""


@dataclass(frozen=True)
class Credited:
    """What one policy trains on. With segments, that may include those of earlier steps."""

    algorithm: OnPolicy
    roles: list[str]
    episodes: list[Episode]
    metrics: Metrics = field(default_factory=dict)


class TrainState:
    """A policy, with all that a run keeps for it."""

    def __init__(self, folder: str, algorithm: Algorithm):
        """`folder` is its place within a checkpoint and within `model/`; the first has none."""
        self.folder, self.algorithm, self.policy = folder, algorithm, algorithm.policy
        self.warmup = SFT(algorithm.config, self.policy)
        self.average = WeightAverage(self.policy.placement)
        if isinstance(algorithm, SFT):  # it goes on with the warm-up's optimiser
            self.warmup.learner = algorithm.learner

    def end_the_warmup(self) -> None:
        if self._has_two_optimizers:
            self.warmup.learner.optimizer.state.clear()

    def imitate(self, batch: Batch) -> Metrics:
        """Updates on the batch's demonstrations, which `max_kl` does not hold back.

        An expert's wording is far from the model's, and would use up the limit of every step.
        """
        algorithm = self.algorithm
        share = algorithm.imitation_share(algorithm.config) * algorithm.learning_rate_factor
        shown = [episode.demonstration for episode in batch.episodes if episode.demonstration]
        return self.warmup.imitate_turns(shown + batch.demonstrations, share, batch.step)

    def weights(self) -> dict[str, torch.Tensor]:
        return self.policy.placement.all_whole(self.policy.trainable)

    def load_weights(self, checkpoint: Path) -> None:
        self.policy.placement.load_into(self.policy.trainable, checkpoint / self.folder / WEIGHTS)

    def state(self, steps: int) -> Files:
        files = {WEIGHTS: self.weights(), **(self.algorithm if steps else self.warmup).state()}
        if average := self.average.state():
            files[AVERAGE] = average
        if steps and self._has_two_optimizers and (moments := self.warmup.learner.state()):
            files[IMITATION_OPTIMIZER] = moments
        return {str(Path(self.folder, name)): tensors for name, tensors in files.items()}

    def load(self, checkpoint: Path, steps: int) -> None:
        folder = checkpoint / self.folder
        self.load_weights(checkpoint)
        (self.algorithm if steps else self.warmup).load(folder)
        if (folder / IMITATION_OPTIMIZER).exists():
            self.warmup.learner.load(folder / IMITATION_OPTIMIZER)
        if steps and self.algorithm.config.average_weights:
            self.average.load(folder / AVERAGE)

    @property
    def _has_two_optimizers(self) -> bool:
        return self.warmup.learner is not self.algorithm.learner


class Trainer:
    """It learns from demonstrations. In self-play, every role has the same policy."""

    def __init__(
        self,
        config: TrainConfig,
        kind: type[Algorithm],
        policies: Mapping[str, Policy],
        collector: Collector,
        demos: Demos,
    ):
        self.config, self.collector, self._demos = config, collector, demos
        states: dict[Policy, TrainState] = {}
        for role, policy in policies.items():
            if policy not in states:
                algorithm = kind(config, policy, collector.envs.max_turns)
                algorithm.is_in_a_game = len(policies) > 1
                states[policy] = TrainState(role if states else "", algorithm)
        self.states, self.policy = list(states.values()), next(iter(states))
        self._by_role = {role: states[policy] for role, policy in policies.items()}
        self._learners = config.learners or list(policies)
        self._warmup_chats = (
            config.warmup if config.max_demos else min(config.warmup, demos.distinct)
        )
        self.warmup_steps = ceil(self._warmup_chats / config.sft_batch_size)
        self.unlogged: list[tuple[int, Episode]] = []
        """Episodes with the steps that played them. A segment stays until its credit is final."""

    @property
    def steps(self) -> int | None:
        """None if only `token_budget` ends the run."""
        config = self.config
        if config.steps is None and config.token_budget is None and config.demos is not None:
            left = max(0, self._demos.distinct - self._warmup_chats)
            return ceil(left / config.sft_batch_size)
        return config.step_limit

    def warm_up(self, step: int) -> Metrics:
        """A model that was named for a role that does not learn stays as it is."""
        start = step * self.config.sft_batch_size
        count = min(self.config.sft_batch_size, self._warmup_chats - start)
        roles = [r for r in self._by_role if r in self._learners or r not in self.config.models]
        results = [state.warmup.imitate(self._demos, start, count) for state in self._of(roles)]
        return results[0][0]

    def imitate(self, step: int) -> tuple[Metrics, int]:
        """A step of `sft`, counted from 0. With its metrics come the tokens that it imitated."""
        count = self.config.sft_batch_size
        start, states = self._warmup_chats + step * count, self._of(self._learning(step))
        results = [cast(SFT, s.algorithm).imitate(self._demos, start, count) for s in states]
        return results[0]

    def state(self, steps: int) -> Files:
        """Every rank calls it, and the first one's result goes into the checkpoint."""
        return {name: file for state in self.states for name, file in state.state(steps).items()}

    def load(self, checkpoint: Path, steps: int) -> None:
        for state in self.states:
            state.load(checkpoint, steps)

    def _learning(self, step: int) -> list[str]:
        roles, every = self._learners, self.config.alternate
        return [roles[step // every % len(roles)]] if every else roles

    def _of(self, roles: list[str]) -> dict[TrainState, list[str]]:
        """The policies that play those roles, each with its own among them."""
        states = (self._by_role[role] for role in roles)
        return {state: [r for r in roles if self._by_role[r] is state] for state in states}


class RLTrainer(Trainer):
    """Each role learns from its own turns."""

    pool: PartnerPool | None = None

    @property
    def steps(self) -> int | None:
        return self.config.step_limit

    def collect(self, step: int) -> Batch:
        """The learners share one batch, unless one of them meets a past partner."""
        if self.pool and step % self.config.pool_every == 0:
            self.pool.add()
        inference, batches, shared = cast(LocalInference, self.collector.inference), {}, None
        rng = np.random.default_rng([self.config.seed, Stream.PARTNERS, step])
        for role in self._learning(step):
            if partners := self.pool and self.pool.partners_of(role, rng):
                present, inference.policies = inference.policies, {**inference.policies, **partners}
                batches[role] = self.collector.batch(step, name=role).episodes
                inference.policies = present
            else:
                shared = shared or self.collector.batch(step)
                batches[role] = shared.episodes
        played = list({id(e): e for batch in batches.values() for e in batch}.values())
        if self.config.segment_turns:
            place_late_rewards(played, (episode for _, episode in self.unlogged))
        by_role = {role: self._played_by(role, batches.get(role, played)) for role in self._by_role}
        return Batch(step, played, by_role, shared.demonstrations if shared else [])

    def give_credit(self, batch: Batch) -> list[Credited]:
        learners = self._of(self._learning(batch.step)).items()
        credited = [
            self._credit(batch, cast(OnPolicy, s.algorithm), roles) for s, roles in learners
        ]
        self.unlogged += [(batch.step + 1, episode) for episode in batch.episodes]
        return credited

    def update(self, batch: Batch, credited: list[Credited]) -> dict[str, Metrics]:
        """It returns each role's metrics."""
        by_role = {role: self._drift(role, episodes) for role, episodes in batch.by_role.items()}
        is_remote = self.collector.inference.is_remote
        for part in credited:
            versions = (turn.version or 0 for episode in part.episodes for turn in episode.turns)
            lag = batch.step - min(versions, default=batch.step)
            metrics = part.metrics | part.algorithm.update(part.episodes, is_remote or lag > 0)
            metrics |= self._by_role[part.roles[0]].imitate(batch)
            metrics |= {"staleness": lag} if is_remote or self.config.segment_turns else {}
            by_role |= {role: by_role[role] | metrics for role in part.roles}
        return by_role

    def take_credited(self) -> list[tuple[int, Episode]]:
        """Those of `unlogged` whose advantages no later step will change."""
        is_final = cast(OnPolicy, self.states[0].algorithm).bootstraps
        every, waiting = self.unlogged, set() if is_final else self.collector.open_groups
        self.unlogged = [entry for entry in every if entry[1].group in waiting]
        return [entry for entry in every if entry[1].group not in waiting]

    def state(self, steps: int) -> Files:
        files, tasks, places = super().state(steps), self.collector.tasks, self.collector.in_flight
        if steps and self.pool:
            files[POOL] = self.pool.state()
        if steps and tasks.keeps_history:
            tables = tasks.state().items()
            files[ATTEMPTS] = {k: torch.tensor(v, dtype=torch.float64) for k, v in tables}
        if steps and places:
            ended = [FAILED] * self.config.group_size
            rows = [
                [p.group, bool(p.segments_emitted), *(p.segments_emitted or ended)] for p in places
            ]
            files[SEGMENTS] = {
                "slots": torch.tensor(rows),
                "tasks": torch.tensor([p.task for p in places]),
            }
        return files

    def load(self, checkpoint: Path, steps: int) -> None:
        super().load(checkpoint, steps)
        tasks = self.collector.tasks
        if steps and self.pool:
            self.pool.load(checkpoint / POOL)
        if steps and tasks.keeps_history:
            tasks.load(_read_tables(checkpoint / ATTEMPTS))
        if steps and self.collector.in_flight:
            tables = _read_tables(checkpoint / SEGMENTS)
            rows = migrated_slots(tables)
            chosen = tables.get("tasks") or [tasks.take(group, 1)[0] for group, *_ in rows]
            self.collector.in_flight = [
                InFlightGroup(group, task, emitted if is_open else None)
                for task, (group, is_open, *emitted) in zip(chosen, rows, strict=True)
            ]
            stored = placed_episodes(RunFolder(checkpoint), "train", OPEN_EPISODES)
            self.unlogged = [(step, episode) for _, step, episode in stored]

    def _credit(self, batch: Batch, algorithm: OnPolicy, roles: list[str]) -> Credited:
        config = self.config

        def credit(episodes: list[Episode]) -> Metrics:
            groups = scored_groups(episodes, config.skip_invalid_episodes)
            for group in groups if config.branching else ():
                weigh_turns(group, config.group_size)
            metrics = algorithm.give_credit(groups) if groups else {}
            for group in groups:
                if any(episode.demonstration for episode in group):
                    _withhold_credit(group)
            return metrics

        episodes = [episode for role in roles for episode in batch.by_role[role]]
        if config.information_gain:
            reward_information_gain(episodes, algorithm)
        if algorithm.bootstraps or not config.segment_turns:
            return Credited(algorithm, roles, episodes, credit(episodes))
        waiting = [episode for _, episode in self.unlogged]
        earlier = (episode for role in roles for episode in self._played_by(role, waiting))
        segments = credit_segments(episodes, earlier, self.collector.open_groups, credit)
        return Credited(algorithm, roles, segments)

    def _played_by(self, role: str, episodes: Iterable[Episode]) -> list[Episode]:
        return [e for e in episodes if e.role == role or len(self._by_role) == 1]

    def _drift(self, role: str, episodes: list[Episode]) -> Metrics:
        algorithm = cast(OnPolicy, self._by_role[role].algorithm)
        return {"drift": algorithm.drift(episodes)} if algorithm.is_in_a_game else {}


def _withhold_credit(group: list[Episode]) -> None:
    """Ranking its failures would cost more than its demonstration does, and teach less."""
    for turn in (turn for episode in group for turn in episode.turns if turn.advantage is not None):
        turn.advantage, turn.token_advantages = 0.0, None


def _read_tables(path: Path) -> dict[str, list[Any]]:
    return {name: table.tolist() for name, table in load_tensors(path).items()}
