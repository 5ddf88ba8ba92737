"""The settings that each built-in trainer owns. They are here so that help needs no torch."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mtrl.config.base import NameOrFunction, PathText, Settings


class BatchSettings(Settings):
    """Batches."""

    learning_rate: float | None = Field(None, gt=0)
    """The highest learning rate of RL: by default 1.5e-4 with LoRA, else 5e-6."""
    tasks_per_step: int = Field(12, ge=1)
    """The tasks in a batch. Each is rolled out group_size times."""
    task_sampler: NameOrFunction | None = None
    """How tasks are chosen: shuffled, skip-solved, disagreement, or module:function. By default
    mt-grpo has skip-solved, and the other trainers shuffled."""
    group_size: int = Field(4, ge=2)
    """How many episodes of each task are rolled out and compared."""
    updates_per_step: int = Field(4, ge=1)
    """Optimiser steps in each pass over a batch. There is at most one for each group."""
    passes: int = Field(1, ge=1)
    """How many times each batch is trained on."""
    temperature: float = Field(1.0, gt=0)
    """The temperature of training rollouts. Held-out scores are greedy."""
    random_budgets: bool = False
    """Draw each training group's thinking budgets evenly from 0 to those that are set."""


class RolloutSettings(BatchSettings):
    """Where episodes begin and end."""

    branching: bool = False
    """Start most of a group's episodes in the middle of another, to compare single turns."""
    imitation: float | None = Field(None, ge=0)
    """Beside RL, imitate demonstrations at this share of sft's rate: in mt-grpo 1, else 0."""
    solved_prefixes: bool = False
    """If a whole group fails, roll it out again after the first turns of the expert's solution."""
    segment_turns: int | None = Field(None, ge=1)
    """Train on this many turns of each episode at a step, and continue it in the next."""
    straggler_seconds: float | None = Field(None, ge=0)
    """With segments, how long to wait for slow tools before their groups join a later step."""

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if self.branching and self.group_size < 3:
            raise ValueError("branching needs a group_size of at least 3: two trunks and a branch")
        if self.straggler_seconds is not None and not self.segment_turns:
            raise ValueError("straggler_seconds needs segment_turns")
        return self


class RLSettings(RolloutSettings):
    """The loss, and the size of a step."""

    information_gain: float = Field(0.0, ge=0)
    """The weight of a turn reward for making the right answer more likely. It needs no evidence."""
    max_kl: float = Field(0.04, gt=0)
    """How far a step may move the policy, as a KL divergence per token. A longer one shrinks."""
    importance_cap: float = Field(2.0, ge=1)
    """The largest importance weight of a token that other weights, or a server, sampled."""
    entropy_bonus: float = Field(0.0, ge=0)
    """Add this times -log p to each token's advantage, which keeps rare choices alive."""
    clip: float = Field(0.2, gt=0, lt=1)
    """Importance ratios are clipped to 1 ± this."""
    clip_high: float | None = Field(None, gt=0)
    """A wider upper limit for the importance ratio, such as DAPO's 0.28."""
    normalise: Literal["token", "sequence", "constant"] = "token"
    """Average the loss over tokens, within and then over episodes, or by a constant length."""
    kl_coef: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the warmed-up model."""
    skip_invalid_episodes: bool = False
    """Leave out episodes with a turn that neither runs a tool nor answers."""


class _Discounted(RLSettings):
    """Credit."""

    discount: float = Field(1.0, gt=0, le=1)
    """The discount factor for each turn, or with GAE by token for each token."""


class ScaledSettings(RLSettings):
    """Credit."""

    scale_rewards: bool | None = None
    """Divide advantages by their group's spread. By default every trainer but mt-grpo does."""


class GRPOSettings(ScaledSettings, _Discounted):
    """Credit."""

    leave_one_out: bool = False
    """Centre a reward on the mean of the others in its group (RLOO)."""


class MTGRPOSettings(GRPOSettings):
    """Credit."""

    turn_coef: float = Field(1.0, ge=0)
    """The weight of turn rewards beside the outcome."""


class GiGPOSettings(ScaledSettings):
    """Credit."""

    step_coef: float = Field(1.0, ge=0)
    """In gigpo, the weight of a turn's advantage over other visits to the same state."""
    step_discount: float = Field(0.95, gt=0, le=1)
    """In gigpo, what a reward counts for one turn earlier, when such visits are compared."""


class DistillSettings(RLSettings):
    """Distillation."""

    teacher: PathText | None = None
    """For distill: a model or a run with the same tokenizer, or URL#model of vLLM or SGLang."""


class PPOSettings(_Discounted):
    """PPO's critic."""

    gae: Literal["token", "turn"] = "token"
    """Whether a step of GAE is one token or one turn."""
    gae_lambda: float = Field(1.0, ge=0, le=1)
    """GAE's lambda: 1 trusts the rewards that followed, and 0 the critic."""
    bootstrap: bool = True
    """If a token, time or cost limit cuts an episode off, use the critic's value there."""
    value_clip: float = Field(0.5, gt=0)
    """How far the critic's value may move in one step."""
    critic_learning_rate: float | None = Field(None, gt=0)
    """The critic's learning rate; by default the policy's."""


class TrainerSettings(MTGRPOSettings, GiGPOSettings, DistillSettings, PPOSettings):
    """All of them, side by side, since flags and YAML are flat."""
