"""How to make a copy of an environment, as data that another process can follow too."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from mtrl import registry
from mtrl.config.commands import CONTEXT_KEYS
from mtrl.envs.context import FoldResults, KeepLastTurns, Summarise
from mtrl.envs.games.game import Game, roles_in
from mtrl.errors import UsageError

CONTEXT_WRAPPERS = dict(zip(CONTEXT_KEYS, (Summarise, KeepLastTurns, FoldResults), strict=True))
"""By their settings, from the inside out."""


@dataclass(frozen=True)
class EnvRecipe:
    name: str
    options: dict[str, Any]
    context: dict[str, int]
    """The sizes of the wrappers that keep its context short, by their settings."""

    def __call__(self) -> gym.Env[Any, Any]:
        name, env = self.name, registry.make(self.name, **self.options)
        has_players = isinstance(core := env.unwrapped, Game) and len(core.players) > 1
        if has_players and not roles_in(registry.require(name).env):
            raise UsageError(
                f"{name} makes a game with several players; give its class or its name"
            )
        for key, size in self.context.items():
            env = CONTEXT_WRAPPERS[key](env, size)
        return env
