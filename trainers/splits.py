"""Rollouts on one split of a configured environment."""

from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym

from mtrl import registry
from mtrl.config import ModelConfig
from mtrl.envs.context import FoldResults, KeepLastTurns, Summarise
from mtrl.errors import UsageError
from mtrl.rollouts.batch import Rollouts

CONTEXT_WRAPPERS: dict[str, Any] = {
    "summarise_every": Summarise,
    "keep_turns": KeepLastTurns,
    "keep_results": FoldResults,
}
"""By their keys, from the inside out."""


def rollouts_of(env: str, config: ModelConfig, split: str) -> closing[Rollouts]:
    if "split" in config.options:
        raise UsageError("split is not an option here: train and eval split the tasks themselves")
    return closing(Rollouts(partial(_make, env, config, split), config.parallel_episodes))


def _make(name: str, config: ModelConfig, split: str) -> gym.Env[Any, Any]:
    env = registry.make(name, **config.env_options(), split=split)
    for key, wrapper in CONTEXT_WRAPPERS.items():
        if size := getattr(config, key):
            env = wrapper(env, size)
    return env
