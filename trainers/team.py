"""Several roles in one run. Each has an ordinary trainer, which learns from its own turns."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from mtrl import launcher
from mtrl.config import TrainConfig
from mtrl.errors import UsageError, unknown
from mtrl.models.policy import Policy
from mtrl.runs.checkpoints import POOL
from mtrl.trainers.arena import Files
from mtrl.trainers.base import Metrics, StepResult, Trainer
from mtrl.trainers.batch_metrics import batch_metrics, judge_usage, leading
from mtrl.trainers.on_policy import OnPolicy
from mtrl.trainers.partner_pool import PartnerPool
from mtrl.trainers.seeds import Stream
from mtrl.trainers.team_arena import TeamArena
from mtrl.types import Episode

TEAM_KEYS = ("learners", "self_play", "alternate", "partner_pool")
_ONE_ROLE_ONLY = ("branching", "segment_turns", "vllm_url")


def check_team(config: TrainConfig, roles: list[str], kind: type[Trainer]) -> None:
    if len(roles) == 1:
        if given := [
            key for key in TEAM_KEYS if getattr(config, key) and getattr(config, key) != roles
        ]:
            raise UsageError(f"{given[0]}: it takes a game with models in two or more roles")
        return
    for role in config.learners:
        if role not in roles:
            raise UsageError(f"learners: {unknown('role', role, roles)}")
    remedy = "make all roles but one scripted or served, as in --models.teller scripted"
    if given := [key for key in _ONE_ROLE_ONLY if getattr(config, key)]:
        raise UsageError(f"{given[0]} works with one role only; {remedy}")
    if not (issubclass(kind, OnPolicy) and kind.shares_work) or launcher.rank_count() > 1:
        raise UsageError(f"several roles take GRPO or PPO, in one process; or {remedy}")
    if config.self_play and set(roles) & set(config.models):
        raise UsageError("self_play has one model in every role, so give it as model")


class Team(Trainer):
    def __init__(self, trainers: Mapping[str, Trainer], understudy: Callable[[str], Policy]):
        """In self-play, every role has the same trainer."""
        self._trainers = cast(Mapping[str, OnPolicy], trainers)
        lead = next(iter(self._trainers.values()))
        super().__init__(lead.config, lead.policy, lead.rollouts, lead.demos)
        self._lead, self._cast = lead, {role: own.policy for role, own in trainers.items()}
        self._learners = self.config.learners or list(trainers)
        self.arena: TeamArena = TeamArena(self.config, self._cast)
        for trainer in self._trainers.values():
            trainer.arena, trainer.keeps_reference = self.arena, True
        size, learners = self.config.partner_pool, {r: self._cast[r] for r in self._learners}
        self._pool = PartnerPool(learners, size, understudy) if size else None

    @property
    def members(self) -> Mapping[str, Trainer]:
        return {"": self._lead} | {r: t for r, t in self._trainers.items() if t is not self._lead}

    def warms_up(self, member: Trainer) -> bool:
        """A model that was named for a role that does not learn stays as it is."""
        roles = (role for role, trainer in self._trainers.items() if trainer is member)
        return any(role in self._learners or role not in self.config.models for role in roles)

    def step(self, number: int) -> StepResult:
        learners, every = self._learners, self.config.alternate
        learners = [learners[number // every % len(learners)]] if every else learners
        batches = self._play(number, learners)
        played = list({id(e): e for batch in batches.values() for e in batch}.values())
        metrics: Metrics = batch_metrics(leading(played)) | judge_usage(played).figures()
        for role, trainer in self._trainers.items():
            if own := [e for e in batches.get(role, played) if e.role == role and not e.failure]:
                figures = batch_metrics(own) | {"drift": trainer.drift(own)}
                metrics |= {f"{role}/{name}": value for name, value in figures.items()}
        for trainer in dict.fromkeys(self._trainers[role] for role in learners):
            roles = [role for role in learners if self._trainers[role] is trainer]
            figures = trainer.learn([e for role in roles for e in batches[role] if e.role == role])
            metrics |= {
                f"{role}/{name}": value for role in roles for name, value in figures.items()
            }
        return StepResult(metrics, sum(episode.sampled_tokens for episode in played), played)

    def state(self) -> Files:
        return {POOL: self._pool.state()} if self._pool else {}

    def load(self, checkpoint: Path) -> None:
        if self._pool:
            self._pool.load(checkpoint / POOL)

    def _play(self, number: int, learners: list[str]) -> dict[str, list[Episode]]:
        """For each learner, its batch. They share one, unless one of them meets a past partner."""
        request, batches = self._lead.request(number), {}
        if self._pool and number % self.config.pool_every == 0:
            self._pool.add()
        rng = np.random.default_rng([self.config.seed, Stream.PARTNERS, number])
        together = None
        for role in learners:
            if partners := self._pool and self._pool.partners_of(role, rng):
                arena = TeamArena(self.config, self._cast | partners)
                arena.journals = self.arena.journals
                batches[role] = arena.play(replace(request, name=f"{request.name}-{role}"))
            else:
                batches[role] = together = together or self.arena.play(request)
        return batches
