"""Rollouts on one split of a configured environment."""

from contextlib import closing
from functools import partial

from mtrl import registry
from mtrl.config import ModelConfig
from mtrl.errors import UsageError
from mtrl.rollouts.batch import Rollouts


def rollouts_of(env: str, config: ModelConfig, split: str) -> closing[Rollouts]:
    if "split" in config.options:
        raise UsageError("split is not an option here: train and eval split the tasks themselves")
    make = partial(registry.make, env, **config.env_options(), split=split)
    return closing(Rollouts(make, config.parallel_episodes))
