"""From the Python objects that `train`, `evaluate` and `compare` take, to a name and settings."""

import re
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from mtrl import registry
from mtrl.config.commands import merge_keys
from mtrl.config.groups import OWN_KEYS
from mtrl.config.objects import name_of
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.envs.factories import Factory, copier_of
from mtrl.errors import UsageError
from mtrl.rewards.rubric import named_parts
from mtrl.rollouts.recipes import CONTEXT_WRAPPERS

OneEnv = str | gym.Env[Any, Any] | Callable[..., gym.Env[Any, Any]]
Env = OneEnv | Mapping[Any, float] | Sequence[OneEnv]
"""A name, a class, a function that makes an environment, or one; or several, with their shares."""
_Keys = dict[str, Any]


def name_and_keys(
    env: Env, given: Mapping[str, Any], models: Path | None = None
) -> tuple[str, _Keys]:
    """A model that is given as an object is saved in the folder `models`, or else in the cache."""
    keys = dict(given)
    if (rubric := keys.pop("rubric", None)) is not None:
        keys = merge_keys(keys, {"options": {"rubric": named_parts(rubric)}})
    tokenizer, model = keys.pop("tokenizer", None), keys.get("model")
    if tokenizer is not None or not isinstance(model, str | PathLike | None):
        from mtrl.models.loaded import saved_copy  # a served model needs no torch

        keys["model"] = saved_copy(model, tokenizer, models)
    if not isinstance(env, Mapping | list | tuple):
        name, env_keys = _named(env, ())
        return name, merge_keys(env_keys, keys)

    shares, options = dict[str, Any](), dict(keys.get("options", {}))
    for member, share in env.items() if isinstance(env, Mapping) else ((one, 1) for one in env):
        name, env_keys = _named(member, list(shares))
        if name in shares:
            raise UsageError(f"the mixture holds {name} twice; register one under another name")
        shares[name] = share
        if member_options := env_keys.pop("options", {}) | env_keys:
            options[name] = member_options | options.get(name, {})
    return registry.mixture_name(shares), keys | ({"options": options} if options else {})


def _named(env: Any, taken: Sequence[str]) -> tuple[str, _Keys]:
    """What has no name gets one in the registry, for as long as this process lives."""
    if isinstance(env, str):
        return env.removeprefix("mtrl:"), {}
    if isinstance(env, gym.Env) and (found := _from_its_spec(env)):
        return found
    if not (isinstance(env, gym.Env) or callable(env)):
        raise UsageError(
            f"env must be a name, a class, a function or a Gymnasium environment, not {env!r:.60}"
        )
    make = copier_of(env) if isinstance(env, gym.Env) else env
    name = "python/" + re.sub(r"\W", "", name_of(make))
    name += f".{len(taken) + 1}" if name in taken else ""
    registry.register(name, env=make, train=_suited_keys(env))
    return name, {}


def _suited_keys(env: Any) -> _Keys:
    """A bundle keeps its training settings under wrappers. Only making it shows which it is."""
    if isinstance(env, type):
        return {}
    if isinstance(env, gym.Env):
        spec = env.unwrapped.spec
    else:
        try:
            with Factory(env, {})() as made:
                spec = made.unwrapped.spec
        except (UsageError, TypeError):  # it needs the run's data or options, as no bundle does
            return {}
    return dict(registry.BUNDLES[spec.id].train) if spec and spec.id in registry.BUNDLES else {}


def _from_its_spec(env: gym.Env[Any, Any]) -> tuple[str, _Keys] | None:
    """What `gym.make` returned, with no wrapper but a context policy, is a name and settings."""
    spec = env.spec if isinstance(env.unwrapped, ChatEnv) else None
    if spec is None or spec.id not in registry.BUNDLES or spec.max_episode_steps:
        return None
    key_of = {f"{w.__module__}:{w.__name__}": key for key, w in CONTEXT_WRAPPERS.items()}
    wrappers = spec.additional_wrappers
    if any(w.entry_point not in key_of or callable(spec.entry_point) for w in wrappers):
        return None
    keys = {key_of[w.entry_point]: size for w in wrappers for size in (w.kwargs or {}).values()}
    defaults, given = gym.spec(spec.id).kwargs, (env.unwrapped.spec or spec).kwargs
    options = {k: v for k, v in given.items() if k not in defaults or defaults[k] != v}
    for unused in ("split", "render_mode"):
        options.pop(unused, None)
    settings: _Keys = {key: options.pop(key) for key in OWN_KEYS if key in options}
    return spec.id, {**keys, **settings, "options": options}
