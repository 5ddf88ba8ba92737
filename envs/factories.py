"""Environments that a user's class or function makes, with whatever wrappers it adds."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from mtrl.config.base import import_callable
from mtrl.config.objects import name_of
from mtrl.envs.adapters.foreign import Foreign
from mtrl.envs.context import FoldResults, KeepLastTurns
from mtrl.envs.core.chat_env import IMPOSED, ChatEnv, play_again
from mtrl.envs.core.replay import EnvSnapshot, require_restorable
from mtrl.errors import EnvFailure, UsageError, named

_KEEP_NO_STATE = (OrderEnforcing, PassiveEnvChecker, KeepLastTurns, FoldResults)


@dataclass(frozen=True)
class Factory:
    """An entry point for Gymnasium, which would otherwise deep-copy the objects in the options."""

    make: str | Callable[..., Any]
    options: Mapping[str, Any]

    def __call__(self, **given: Any) -> gym.Env[Any, Any]:
        """Options that `make` has no parameter for still reach the `ChatEnv` that it makes."""
        make, options = import_callable(self.make), {**self.options, **given}
        parameters = inspect.signature(make).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        passed = {k: v for k, v in options.items() if takes_any or k in parameters}
        if "rubric" in parameters and parameters["rubric"].default is inspect.Parameter.empty:
            passed.setdefault("rubric", None)
        imposed = {k: v for k, v in options.items() if k not in passed}
        imposed |= {"split": options.get("split", "all")}
        token = IMPOSED.set(imposed)
        try:
            env = make(**passed)
        finally:
            IMPOSED.reset(token)
        if not isinstance(env, gym.Env):
            raise UsageError(f"{name_of(make)} returned {env!r:.60}, which is no Gymnasium Env")
        core = env.unwrapped
        if not isinstance(core, ChatEnv):
            return Foreign(env, **imposed)
        if core.imposed_options is not imposed:
            raise UsageError(
                f"{name_of(make)} must make a new environment each time, since a batch needs many"
            )
        return _Replaying(env) if any(map(_may_keep_state, _wrappers_of(env))) else env

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def copier_of(env: gym.Env[Any, Any]) -> Callable[[], gym.Env[Any, Any]]:
    """A batch needs many environments like the one that was given."""

    def copy() -> gym.Env[Any, Any]:
        try:
            return deepcopy(env)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"cannot copy {env} ({named(error)}); give a function that makes one instead"
            ) from error

    copy.__name__ = type(env.unwrapped).__name__
    return copy


class _Replaying(gym.Wrapper[Any, Any, Any, Any]):
    """Snapshots through wrappers that have none, such as a time limit, which counts the steps."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._reset, self._actions = {"seed": seed, "options": options}, list[Any]()
        self._chat, info = self.env.reset(seed=seed, options=options)
        return self._chat, info

    def step(self, action: Any) -> Any:
        self._actions.append(action)
        self._chat, *_ = result = self.env.step(action)
        return result

    def snapshot(self) -> EnvSnapshot:
        inner: EnvSnapshot = ChatEnv.snapshot(cast(ChatEnv, self.unwrapped))
        return replace(inner, reset=self._reset, actions=tuple(self._actions), messages=self._chat)

    def restore(self, snapshot: EnvSnapshot) -> None:
        require_restorable(cast(ChatEnv, self.unwrapped), snapshot)
        play_again(self, snapshot)
        if self._chat != snapshot.messages:
            raise EnvFailure(
                f"{self.env} replied differently when its actions were replayed; "
                "give its wrappers a snapshot() and restore()"
            )


def _wrappers_of(env: gym.Env[Any, Any]) -> Iterator[gym.Env[Any, Any]]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def _may_keep_state(wrapper: gym.Env[Any, Any]) -> bool:
    return not (type(wrapper) in _KEEP_NO_STATE or hasattr(wrapper, "snapshot"))
