"""Making a configured environment, and lending copies of it to episodes."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import gymnasium as gym

from mtrl import registry
from mtrl.background import Worker
from mtrl.config import OWN_KEYS, ModelConfig, merge_keys
from mtrl.envs.chat_env import ChatEnv
from mtrl.envs.context import FoldResults, KeepLastTurns, Summarise
from mtrl.envs.games.game import SCRIPTED, roles_in
from mtrl.errors import EnvFailure, UsageError, named, unknown, warn_once
from mtrl.files.records import is_url
from mtrl.rollouts.scheduler import Pending

_T = TypeVar("_T")
CONTEXT_WRAPPERS: dict[str, Any] = {
    "summarise_every": Summarise,
    "keep_turns": KeepLastTurns,
    "keep_results": FoldResults,
}
"""By their settings, from the inside out."""


class PooledEnv:
    def __init__(self, wrapped: gym.Env[Any, Any]):
        self.wrapped, self.core = wrapped, cast(ChatEnv, wrapped.unwrapped)
        self.core.rubric.defers_judges = True
        self.worker: Worker | None = None

    async def call(self, method: Callable[..., _T], *args: Any, **keywords: Any) -> _T:
        """With a worker, all of an episode's calls run in its thread, beside sampling."""
        try:
            if self.worker is None:
                return method(*args, **keywords)
            future = self.worker.submit(partial(method, *args, **keywords))
            return await Pending(future, outside="environment")
        except (EnvFailure, UsageError):
            raise
        except Exception as error:  # a fault on one task must not cost all the others
            raise EnvFailure(f"the environment raised {named(error)}") from error


class EnvPool:
    """Copies are made as they are needed, and reused. `wrapped` and `env` are the first one."""

    def __init__(self, make_env: Callable[[], gym.Env[Any, Any]], parallel_episodes: int):
        self._make_env, first = make_env, PooledEnv(make_env())
        self.parallel_episodes = min(
            parallel_episodes, first.core.max_parallel or parallel_episodes
        )
        if self.parallel_episodes < parallel_episodes:
            warn_once(f"Note: max_sandboxes allows {self.parallel_episodes} episodes at a time.")
        self._made, self._idle = [first], [first]
        self.wrapped, self.env = first.wrapped, first.core

    @contextmanager
    def lend(self, in_a_thread: bool) -> Iterator[PooledEnv]:
        if not self._idle:
            self._made.append(PooledEnv(self._make_env()))
            self._idle.append(self._made[-1])
        env = self._idle.pop()
        env.worker = Worker() if in_a_thread else None
        try:
            yield env
        finally:
            if env.worker:
                env.worker.stop()
        env.core.journal = None  # the demonstrator plays on the first copy too
        self._idle.append(env)

    def close(self) -> None:
        for env in self._made:
            env.wrapped.close()


def pool_of(env: str, config: ModelConfig, split: str) -> closing[EnvPool]:
    if "split" in config.options:
        raise UsageError("split is not an option here: train and eval split the tasks themselves")
    return closing(EnvPool(partial(_make, env, config, split), config.parallel_episodes))


def name_and_keys(env: str | gym.Env[Any, Any], keys: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A batch needs many copies of an environment, so an instance is turned back into its spec."""
    if isinstance(env, str):
        return env.removeprefix("mtrl:"), keys
    spec = env.spec
    key_of = {f"{w.__module__}:{w.__name__}": key for key, w in CONTEXT_WRAPPERS.items()}
    wrappers = spec.additional_wrappers if spec else ()
    if spec is None or spec.max_episode_steps or any(w.entry_point not in key_of for w in wrappers):
        raise UsageError(
            "give a registered name, or what gym.make returned with no wrapper but a context policy"
        )
    keys = {
        key_of[w.entry_point]: size for w in wrappers for size in (w.kwargs or {}).values()
    } | keys
    defaults = gym.spec(spec.id).kwargs
    options = {key: value for key, value in spec.kwargs.items() if value != defaults.get(key)}
    for unused in ("split", "render_mode"):
        options.pop(unused, None)
    own: dict[str, Any] = {key: options.pop(key) for key in OWN_KEYS if key in options}
    return spec.id, merge_keys({**own, "options": options}, keys)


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
