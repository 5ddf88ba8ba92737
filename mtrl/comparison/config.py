"""The keys of `compare`, and where a comparison goes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field

from mtrl import registry
from mtrl.config.base import Commas, PathText
from mtrl.config.commands import TINY, EvalConfig, RunKeys, TrainConfig, with_defaults
from mtrl.config.conflicts import COMPARE, RANKS, refuse_conflicts
from mtrl.config.trainers import BatchSettings, TrainerSettings
from mtrl.errors import UsageError, unknown
from mtrl.runs.folder import COMPARE_CONFIG, require_empty
from mtrl.runs.launch import (
    MACHINE_KEYS,
    absolute_trainer,
    default_folder,
    note_a_new_start,
    parse_keys,
    resumed,
)
from mtrl.runtime import launcher
from mtrl.trainers.catalog import config_class

_MAY_CHANGE_ON_RESUME = MACHINE_KEYS | {"trainers", "seeds", "threshold", "workers"}
_CREDIT_KEYS = {*TrainerSettings.model_fields, "average_weights"} - {*BatchSettings.model_fields}
_CREDIT_KEYS -= {"scale_rewards"}  # whether scaling is safe depends on the rubric, not the trainer
_SHARED_KEYS = {*TrainConfig.model_fields} - {*TrainerSettings.model_fields}
_SHARED_KEYS -= {"average_weights", "max_grad_norm", "sft_batch_size"}
"""Those that no trainer of a comparison may set for itself."""


class CompareConfig(RunKeys):
    model: PathText = TINY
    """A hub name, a model's folder, a run's folder, or tiny."""
    steps: int | None = Field(None, ge=1)
    """Without --token-budget, the budget is what the warm start would sample in so many steps."""
    trainers: Annotated[list[str], Commas] = Field(["mt-grpo", "grpo", "grpo-merged"], min_length=1)
    """The trainers, with commas between. The others are measured against the first. Each may have
    its own settings, as in mt-grpo+branching or ppo+gae=turn."""
    seeds: int = Field(3, ge=1, le=1000)
    """How many runs each trainer gets, with seeds from --seed up."""
    warm_starts: bool = False
    """Give each seed a warm start of its own, so that the intervals cover the start as well."""
    rates: int = Field(3, ge=1, le=9)
    """How many learning rates to try, a factor of 3 apart around --learning-rate."""
    scorings: int = Field(5, ge=1)
    """How often each run is scored on held-out tasks, evenly through its budget."""
    threshold: float | None = Field(None, gt=0, le=1)
    """Report the tokens and seconds to this success. By default it is halfway to 100%."""
    workers: int | None = Field(None, ge=1)
    """How many runs go at a time. By default there is one for each GPU, or each core."""


class CrossplayConfig(EvalConfig):
    runs: Annotated[list[str], Commas] = Field(
        default_factory=list, validate_default=True, min_length=1
    )
    """Runs of the game, or other models, with commas between."""
    checkpoints: bool = False
    """Also score each run's checkpoints."""


@dataclass(frozen=True)
class Variant:
    """A trainer with keys of its own: `ppo+gae=turn`, or `mt-grpo+branching` for true."""

    trainer: str
    settings: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Variant":
        source, colon, rest = text.rpartition(":")
        name, *settings = rest.split("+")
        return cls(absolute_trainer(source + colon + name), tuple(settings))

    def __str__(self) -> str:
        return "+".join([self.trainer, *self.settings])

    @property
    def title(self) -> str:
        return "+".join([self.trainer.rpartition(":")[2], *self.settings])

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w.+=-]", "_", self.title)

    def config(self, comparison: CompareConfig) -> TrainConfig:
        shared = {name: value for name, value in comparison if name in RunKeys.model_fields}
        return config_class(self.trainer).parse(shared | self.keys(), self.title)

    def keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"trainer": self.trainer}
        allowed = config_class(self.trainer).model_fields.keys() - _SHARED_KEYS
        for setting in self.settings:
            name, equals, value = setting.partition("=")
            name = name.replace("-", "_")
            if name not in allowed:
                raise UsageError(f"{self.title}: {unknown('trainer setting', name, allowed)}")
            try:
                keys[name] = yaml.safe_load(value) if equals else True
            except yaml.YAMLError:
                raise UsageError(f"{self.title}: cannot read the value {value!r}") from None
        return keys


def resolve_comparison(
    env: str, keys: Mapping[str, Any], out: Path | None, resume: bool
) -> tuple[Path, CompareConfig]:
    """A bundle's credit keys were chosen with one trainer in mind, so they do not apply."""
    refuse_conflicts({COMPARE: "compare", RANKS: RANKS} if launcher.rank_count() > 1 else {})
    neutral_keys = RunKeys.model_fields.keys() - _CREDIT_KEYS
    neutral = {k: v for k, v in registry.require(env).train.items() if k in neutral_keys}
    folder = out.expanduser() if out else default_folder(env, "compare", resume)
    if resume and (folder / COMPARE_CONFIG).is_file():
        config = resumed(CompareConfig, folder / COMPARE_CONFIG, env, keys, _MAY_CHANGE_ON_RESUME)
    else:
        config = parse_keys(
            CompareConfig, with_defaults({"model": TINY, **neutral}, keys), "compare"
        )
        _require_unused(folder)
        note_a_new_start(folder, resume)
    variants = list(map(Variant.parse, config.trainers))
    names = [variant.folder_name for variant in variants]
    for variant in variants:
        variant.keys()
        if names.count(variant.folder_name) > 1:
            raise UsageError(f"trainers: {variant.title} is there twice")
    return folder, config.model_copy(update={"trainers": list(map(str, variants))})


def _require_unused(folder: Path) -> None:
    if (folder / COMPARE_CONFIG).is_file():
        raise UsageError(
            f"{folder} already holds a comparison; continue it with --resume, or change --out"
        )
    require_empty(folder)
