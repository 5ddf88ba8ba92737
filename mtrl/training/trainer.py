"""A run's policies with their algorithms, and one step of training them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from statistics import fmean, pstdev
from time import perf_counter
from typing import cast

import numpy as np
import torch

from mtrl.config.commands import TrainConfig
from mtrl.evaluation.scores import by_env, by_name, judge_usage, leading, measures
from mtrl.models.inference import LocalInference
from mtrl.models.loading import load_tensors
from mtrl.models.policy import Policy
from mtrl.rollouts.collector import Collector, InFlightGroup
from mtrl.rollouts.demonstrations import Demos
from mtrl.rollouts.groups import FAILED
from mtrl.rollouts.task_samplers import Attempt
from mtrl.rollouts.tasks import Stream
from mtrl.runs.checkpoints import ATTEMPTS, AVERAGE, OPEN_EPISODES, POOL, SEGMENTS, WEIGHTS
from mtrl.runs.episodes import placed_episodes
from mtrl.runs.folder import RunFolder
from mtrl.trainers.algorithms.base import Algorithm, Files, Metrics, OnPolicy
from mtrl.trainers.algorithms.sft import SFT
from mtrl.trainers.credit.branches import weigh_turns
from mtrl.trainers.credit.groups import scored_groups
from mtrl.trainers.credit.segments import credit_segments, place_late_rewards
from mtrl.trainers.learner import WeightAverage
from mtrl.training.information_gain import reward_information_gain
from mtrl.training.partner_pool import PartnerPool
from mtrl.types import Episode, unaided

Inspect = Callable[[list[Episode]], None]


@dataclass
class StepResult:
    metrics: Metrics
    tokens: int
    """What it spent of `token_budget`: tokens sampled, or tokens imitated."""
    episodes: list[Episode] = field(default_factory=list)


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
        if self.warmup.learner is not self.algorithm.learner:
            self.warmup.learner.optimizer.state.clear()

    def state(self, steps: int) -> Files:
        files = {WEIGHTS: self.policy.placement.all_whole(self.policy.trainable)}
        files |= (self.algorithm if steps else self.warmup).state()
        if average := self.average.state():
            files[AVERAGE] = average
        return {str(Path(self.folder, name)): tensors for name, tensors in files.items()}

    def load(self, checkpoint: Path, steps: int) -> None:
        folder = checkpoint / self.folder
        self.policy.placement.load_into(self.policy.trainable, folder / WEIGHTS)
        (self.algorithm if steps else self.warmup).load(folder)
        if steps and self.algorithm.config.average_weights:
            self.average.load(folder / AVERAGE)


class Trainer:
    """This one learns from demonstrations. In self-play, every role has the same trainee."""

    def __init__(
        self,
        config: TrainConfig,
        kind: type[Algorithm],
        policies: Mapping[str, Policy],
        collector: Collector,
        demos: Demos,
    ):
        self.config, self.collector, self._demos = config, collector, demos
        made: dict[Policy, TrainState] = {}
        for role, policy in policies.items():
            if policy not in made:
                algorithm = kind(config, policy, collector.envs.max_turns)
                algorithm.is_in_a_game = len(policies) > 1
                made[policy] = TrainState(role if made else "", algorithm)
        self.trainees = list(made.values())
        self._by_role = {role: made[policy] for role, policy in policies.items()}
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

    def warm_up(self, number: int) -> StepResult:
        """A model that was named for a role that does not learn stays as it is."""
        start = number * self.config.sft_batch_size
        count = min(self.config.sft_batch_size, self._warmup_chats - start)
        roles = [r for r in self._by_role if r in self._learners or r not in self.config.models]
        results = [own.warmup.imitate(self._demos, start, count) for own in self._playing(roles)]
        return StepResult(*results[0])

    def step(self, number: int, inspect: Inspect = lambda _: None) -> StepResult:
        """Take step `number`, counted from 0. `inspect` sees its episodes before the update."""
        count = self.config.sft_batch_size
        start, trainees = self._warmup_chats + number * count, self._playing(self._learning(number))
        results = [cast(SFT, own.algorithm).imitate(self._demos, start, count) for own in trainees]
        return StepResult(*results[0])

    def take_credited(self) -> list[tuple[int, Episode]]:
        """Those of `unlogged` whose advantages no later step will change."""
        taken, self.unlogged = self.unlogged, []
        return taken

    def state(self, steps: int) -> Files:
        """Every rank calls it, and the first one's result goes into the checkpoint."""
        return {name: own for one in self.trainees for name, own in one.state(steps).items()}

    def load(self, checkpoint: Path, steps: int) -> None:
        for trainee in self.trainees:
            trainee.load(checkpoint, steps)

    def _learning(self, step: int) -> list[str]:
        roles, every = self._learners, self.config.alternate
        return [roles[step // every % len(roles)]] if every else roles

    def _playing(self, roles: list[str]) -> dict[TrainState, list[str]]:
        trainees = (self._by_role[role] for role in roles)
        return {own: [role for role in roles if self._by_role[role] is own] for own in trainees}


class RLTrainer(Trainer):
    """Each role learns from its own turns."""

    pool: PartnerPool | None = None

    @property
    def steps(self) -> int | None:
        return self.config.step_limit

    def step(self, number: int, inspect: Inspect = lambda _: None) -> StepResult:
        """Collect, give credit, update."""
        started, learners = perf_counter(), self._learning(number)
        batches = self._collect(number, learners)
        played = list({id(e): e for batch in batches.values() for e in batch}.values())
        if self.config.segment_turns:
            place_late_rewards(played, (episode for _, episode in self.unlogged))
        inspect(played)
        sampled, is_remote = perf_counter(), self.collector.inference.is_remote
        by_role = {role: self._of_role(role, batches.get(role, played)) for role in self._by_role}
        figures = {role: self._drift(role, own) for role, own in by_role.items()}
        for trainee, roles in self._playing(learners).items():
            algorithm = cast(OnPolicy, trainee.algorithm)
            if self.config.information_gain:
                reward_information_gain(played, algorithm)
            episodes, own = self._give_credit(algorithm, {role: by_role[role] for role in roles})
            lag = max((number - (t.version or 0) for e in episodes for t in e.turns), default=0)
            own |= algorithm.update(episodes, off_policy=is_remote or lag > 0)
            own |= {"staleness": lag} if is_remote or self.config.segment_turns else {}
            figures |= {role: figures[role] | own for role in roles}
        self.unlogged += [(number + 1, episode) for episode in played]
        timing = {"rollout_seconds": sampled - started, "update_seconds": perf_counter() - sampled}
        tokens = sum(episode.sampled_tokens for episode in played)
        return StepResult({**_step_metrics(played, by_role, figures), **timing}, tokens, played)

    def take_credited(self) -> list[tuple[int, Episode]]:
        is_final = cast(OnPolicy, self.trainees[0].algorithm).bootstraps
        waiting = set() if is_final else self.collector.open_groups
        every = super().take_credited()
        self.unlogged = [entry for entry in every if entry[1].group in waiting]
        return [entry for entry in every if entry[1].group not in waiting]

    def state(self, steps: int) -> Files:
        files = super().state(steps)
        if steps and self.pool:
            files[POOL] = self.pool.state()
        if steps and self.collector.tasks.sampler:
            attempts = torch.tensor(self.collector.tasks.history, dtype=torch.float64)
            files[ATTEMPTS] = {"attempts": attempts}
        if steps and (slots := self.collector.slots):
            ended = [FAILED] * self.config.group_size
            table = [
                [s.group, s.segments_emitted is not None, *(s.segments_emitted or ended)]
                for s in slots
            ]
            files[SEGMENTS] = {"slots": torch.tensor(table)}
        return files

    def load(self, checkpoint: Path, steps: int) -> None:
        super().load(checkpoint, steps)
        if steps and self.pool:
            self.pool.load(checkpoint / POOL)
        if steps and self.collector.tasks.sampler:
            rows = load_tensors(checkpoint / ATTEMPTS)["attempts"].tolist()
            self.collector.tasks.history = [Attempt(int(t), int(n), *rest) for t, n, *rest in rows]
        if steps and self.collector.slots:
            self.collector.slots = _read_slots(checkpoint / SEGMENTS)
            stored = placed_episodes(RunFolder(checkpoint), "train", OPEN_EPISODES)
            self.unlogged = [(step, episode) for _, step, episode in stored]

    def _collect(self, number: int, learners: list[str]) -> dict[str, list[Episode]]:
        """For each learner, its batch. They share one, unless one of them meets a past partner."""
        if self.pool and number % self.config.pool_every == 0:
            self.pool.add()
        inference, batches, shared = cast(LocalInference, self.collector.inference), {}, None
        rng = np.random.default_rng([self.config.seed, Stream.PARTNERS, number])
        for role in learners:
            if partners := self.pool and self.pool.partners_of(role, rng):
                present, inference.policies = inference.policies, {**inference.policies, **partners}
                batches[role] = self.collector.batch(number, name=role)
                inference.policies = present
            else:
                batches[role] = shared = shared or self.collector.batch(number)
        return batches

    def _give_credit(
        self, algorithm: OnPolicy, by_role: Mapping[str, list[Episode]]
    ) -> tuple[list[Episode], Metrics]:
        """It returns what to train on, which with segments may include earlier ones."""
        config = self.config

        def credit(own: list[Episode]) -> Metrics:
            groups = scored_groups(own, config.skip_invalid_episodes)
            for group in groups if config.branching else ():
                weigh_turns(group, config.group_size)
            return algorithm.give_credit(groups) if groups else {}

        episodes = [episode for own in by_role.values() for episode in own]
        if algorithm.bootstraps or not config.segment_turns:
            return episodes, credit(episodes)
        waiting = [episode for _, episode in self.unlogged]
        earlier = (episode for role in by_role for episode in self._of_role(role, waiting))
        return credit_segments(episodes, earlier, self.collector.open_groups, credit), {}

    def _of_role(self, role: str, episodes: list[Episode]) -> list[Episode]:
        return [e for e in episodes if e.role == role or len(self._by_role) == 1]

    def _drift(self, role: str, episodes: list[Episode]) -> Metrics:
        algorithm = cast(OnPolicy, self._by_role[role].algorithm)
        return {"drift": algorithm.drift(episodes)} if algorithm.is_in_a_game else {}


def _read_slots(path: Path) -> list[InFlightGroup]:
    tables = load_tensors(path)
    if "groups" in tables:  # version 1: each group's segments, and which of its episodes go on
        rows = tables["groups"].tolist()
        slots = [(g, any(live), [n if own else FAILED for own in live]) for g, n, *live in rows]
    else:
        slots = [
            (group, is_open, segments_emitted)
            for group, is_open, *segments_emitted in tables["slots"].tolist()
        ]
    return [
        InFlightGroup(group, segments_emitted if is_open else None)
        for group, is_open, segments_emitted in slots
    ]


def _step_metrics(
    played: list[Episode], by_role: Mapping[str, list[Episode]], figures: Mapping[str, Metrics]
) -> Metrics:
    """A game's are those of the role that begins, and then each role's under its name."""
    metrics = batch_metrics(leading(played)) | judge_usage(played).figures()
    for env, episodes in by_env(played).items():
        metrics |= {f"{env}/{name}": value for name, value in batch_metrics(episodes).items()}
    if len(by_role) == 1:
        return metrics | figures[next(iter(by_role))]
    for role, episodes in by_role.items():
        own = batch_metrics(episodes) | figures[role]
        metrics |= {f"{role}/{name}": value for name, value in own.items()}
    return metrics


def batch_metrics(episodes: Sequence[Episode]) -> Metrics:
    """What a batch says about the health of a run, once it has its credit."""
    aided = [episode.success for episode in episodes if episode.expert_turns]
    prefixed = {"prefixed_episodes": len(aided), "prefixed_success": _mean(aided)} if aided else {}
    episodes = unaided(episodes)
    scored = [episode for episode in episodes if not episode.failure]
    turns = [turn for episode in scored for turn in episode.turns if not turn.copied]
    groups = scored_groups(scored)
    ended = [episode.success for episode in episodes if episode.ending != "segment"]
    distinct = {(e.group, *(tuple(turn.ids) for turn in e.turns)) for e in scored}
    return {
        **{name: fmean(values) for name, values in by_name(map(measures, scored)).items()},
        **({"success": fmean(ended)} if ended else {}),
        **judge_usage(episodes).figures(),
        **prefixed,
        "failed_episodes": len(episodes) - len(scored),
        "invalid_episodes": _mean(any(turn.invalid for turn in e.turns) for e in scored),
        "invalid_turns": _mean(turn.invalid for turn in turns),
        "malformed_turns": _mean(turn.malformed for turn in turns),
        "truncated_turns": _mean(turn.stop == "token_limit" for turn in turns),
        "distinct_episodes": len(distinct) / max(1, len(scored)),
        "reward_std": _mean(pstdev(episode.reward for episode in group) for group in groups),
        "groups_without_signal": _mean(
            not any(turn.advantage for episode in group for turn in episode.turns)
            for group in groups
            if any(turn.advantage is not None for episode in group for turn in episode.turns)
        ),
        # The mean surprise of sampled tokens estimates entropy without bias, and costs nothing.
        "entropy": _mean(-logprob for turn in turns for logprob in turn.logprobs),
    }


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
