"""Rollouts on one split of a configured environment."""

from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym

from mtrl import registry
from mtrl.config import ModelConfig
from mtrl.envs.context import FoldResults, KeepLastTurns, Summarise
from mtrl.envs.games.game import SCRIPTED, roles_in
from mtrl.errors import UsageError, unknown
from mtrl.files.records import is_url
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


def roles_of(env: str) -> tuple[str, ...]:
    return roles_in(registry.require(env).env)


def roles_with_a_policy(env: str, config: ModelConfig) -> list[str]:
    """An ordinary environment has one role, with no name."""
    roles = roles_of(env)
    for role in config.models:
        if role not in roles:
            raise UsageError(f"models: {unknown('role', role, roles)}")
    return [role for role in roles if role not in _partners(config)] if roles else [""]


def is_fixed(player: str) -> bool:
    """The environment plays such a role itself."""
    return player == SCRIPTED or is_url(player)


def _partners(config: ModelConfig) -> dict[str, str]:
    fixed = {role: player for role, player in config.models.items() if is_fixed(player)}
    return {**config.options.get("partners", {}), **fixed}


def _make(name: str, config: ModelConfig, split: str) -> gym.Env[Any, Any]:
    partners = {"partners": _partners(config)} if roles_of(name) else {}
    env = registry.make(name, **config.env_options() | partners, split=split)
    for key, wrapper in CONTEXT_WRAPPERS.items():
        if size := getattr(config, key):
            env = wrapper(env, size)
    return env
