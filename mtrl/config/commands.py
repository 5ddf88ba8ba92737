"""The settings of each command, which it puts together from the groups."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, model_validator

from mtrl.config.base import Commas, PathText
from mtrl.config.groups import (
    ClusterSettings,
    EnvConfig,
    GameSettings,
    LimitSettings,
    LoopSettings,
    LoraSettings,
    ModelSettings,
    OptimizerSettings,
    SamplerKeys,
    WarmupSettings,
    WorkerSettings,
)
from mtrl.config.trainers import TrainerSettings
from mtrl.runtime.servers import chat_address

CONTEXT_KEYS = ("summarise_every", "keep_turns", "keep_results")
OWN_LIMITS = (
    *("max_turn_tokens", "max_episode_tokens", "max_context_tokens"),
    *("max_episode_seconds", "max_episode_cost", "length_cost", *CONTEXT_KEYS),
)
"""The settings that may differ between the environments of a mixture."""
LORA_SHAPE = ("lora_rank", "lora_alpha", "lora_target_modules")
TINY = "tiny"
_TINY_KEYS = {
    "lora_rank": 0,
    "warmup": 0,
    "learning_rate": 3e-4,
    "sft_learning_rate": 1e-3,
    "sft_batch_size": 16,
    "micro_batch_tokens": 4096,
}
_DEFAULT_RATES = {"learning_rate": (1.5e-4, 5e-6), "sft_learning_rate": (1e-3, 5e-5)}


def merge_keys(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` wins; `options` and `weights` merge key by key."""
    merged = dict(base)
    for key, value in overrides.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = {**merged[key], **value} if both else value
    return merged


def with_defaults(bundle_keys: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """The user's keys win over those that suit `tiny`, and these over the bundle's."""
    is_tiny = keys.get("model", bundle_keys.get("model")) == TINY
    return merge_keys({**bundle_keys, **(_TINY_KEYS if is_tiny else {})}, keys)


class ModelConfig(WorkerSettings, LimitSettings, ModelSettings, EnvConfig):
    """What every command takes that runs a model in an environment."""


class RenderConfig(ModelConfig):
    task: int = Field(0, ge=0)
    """The number of a training task, or of a chat in --demos."""
    demos: PathText | None = None
    """A JSON Lines file of chats, or a run's folder, in place of the environment's expert."""


class EvalConfig(SamplerKeys, ModelConfig):
    episodes: int = Field(120, ge=1)
    """How many tasks to score, if the split has that many."""
    split: Literal["test", "train", "all"] = "test"
    """Which tasks to score. Use all for a file that holds only evaluation tasks."""
    temperature: float = Field(0.0, ge=0)
    """The sampling temperature. 0 takes the likeliest token."""
    sweep: Annotated[list[NonNegativeInt], Commas] = Field(default_factory=list, max_length=64)
    """Score once for each of these thinking budgets, as in 0,64,256."""
    plot: Annotated[PathText, Field(pattern=r"(?i)\.(png|svg|pdf)$")] | None = None
    """A .png, .svg or .pdf file for the sweep's success against tokens."""
    samples: int = Field(1, ge=1, le=4096)
    """How many episodes of each task to sample, for pass@k."""
    within: float | None = Field(None, gt=0, lt=1)
    """Stop once success, or with --against its difference, is known to within this much."""
    base_url: str | None = None
    """The URL of an OpenAI-compatible server. Then model is its name there."""
    key_variable: str | None = None
    """The environment variable that holds base_url's key. OpenAI's API gets OPENAI_API_KEY."""
    max_cost: float | None = Field(None, ge=0)
    """What a served model may cost in all, at input_price and output_price."""
    against: PathText | None = None
    """Another model, to score on the same tasks."""
    against_url: str | None = None
    """The server of that other model. By default it runs where the first one does."""
    against_key_variable: str | None = None
    """The environment variable that holds that server's key."""

    def rival(self) -> Self:
        """One with a server of its own takes none of the first model's."""
        server = SamplerKeys().model_dump() | {"base_url": self.against_url}
        first, second = (urlsplit(url or "")[:2] for url in (self.base_url, self.against_url))
        if self.against_key_variable or (self.base_url and first != second):
            server["key_variable"] = self.against_key_variable
        return self.model_copy(
            update={"model": self.against, **(server if self.against_url else {})}
        )

    @model_validator(mode="after")
    def _can_be_played(self) -> Self:
        urls = {"base_url": self.base_url, "against_url": self.against_url}
        served = [chat_address(url, key) for key, url in urls.items() if url]
        if self.base_url and "model" not in self.model_fields_set:
            raise ValueError("base_url needs model: its name on that server")
        if self.against_url and not self.against:
            raise ValueError("against_url needs against: the other model's name on that server")
        if self.max_cost is not None and not (served and (self.input_price or self.output_price)):
            raise ValueError("max_cost needs a served model, with input_price and output_price")
        if self.samples > 1 and not self.temperature:
            raise ValueError("several samples need a temperature above 0")
        return self

    @model_validator(mode="after")
    def _a_sweep_sets_the_budget(self) -> Self:
        if self.sweep and self.thinking_budget is not None:
            raise ValueError("give thinking_budget or sweep, not both")
        if self.plot and not self.sweep:
            raise ValueError("plot needs a sweep, as in --sweep 0,64,256")
        return self


class RunKeys(
    TrainerSettings, OptimizerSettings, LoraSettings, WarmupSettings, LoopSettings, ModelConfig
):
    """What `train` and `compare` share."""

    @model_validator(mode="after")
    def _a_budget_to_draw_from(self) -> Self:
        if self.random_budgets and not (self.thinking_budget or self.episode_thinking_budget):
            raise ValueError("random_budgets needs thinking_budget or episode_thinking_budget")
        return self

    def learning_rate_factor(self, step: int, steps: int | None, tokens: int) -> float:
        """For a step counted from 0, after so many tokens of the budget."""
        if step < self.lr_warmup_steps:
            return (step + 1) / (self.lr_warmup_steps + 1)
        by_steps = (step - self.lr_warmup_steps) / (steps - self.lr_warmup_steps) if steps else 0
        done = max(by_steps, tokens / (self.token_budget or math.inf))
        falling = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return falling.get(self.lr_scheduler_type, 1.0)

    def learning_rate_of(self, key: str) -> float:
        """A learning rate, or its default."""
        with_lora, without = _DEFAULT_RATES[key]
        return getattr(self, key) or (with_lora if self.lora_rank else without)


class TrainConfig(ClusterSettings, GameSettings, RunKeys):
    """The trainer, and scores along the way."""

    trainer: str = "mt-grpo"
    """A name from `mtrl list`, or your own: package.module:name or file.py:name."""
    eval_every_tokens: int | None = Field(None, ge=1)
    """Also score whenever this many more tokens have been sampled."""
    validate_every: int | None = Field(None, ge=1)
    """Score a validation set every so many steps, and keep the best weights as model/."""
    eval_split: Literal["test", "train"] = "test"
    """Which tasks to score. Use train to tune settings without seeing the held-out ones."""
    journal: bool | None = None
    """Record each turn as it ends, to resume there. It is on if episodes may exceed 32 turns."""
