"""What a model's run says about scoring it: the settings that it had."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtrl import registry
from mtrl.config.commands import ModelConfig
from mtrl.config.groups import EnvConfig
from mtrl.config.objects import descriptions_in, storable
from mtrl.errors import warn_once
from mtrl.rollouts.environments import is_fixed
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.recipes import CONTEXT_WRAPPERS
from mtrl.runs.checkpoints import run_of
from mtrl.runs.fingerprint import Fingerprint
from mtrl.runs.folder import RunFolder

_log = logging.getLogger("mtrl")
_LIMITS = ("max_turn_tokens", "max_episode_tokens", "max_context_tokens", "max_observation_tokens")
_BUDGETS = ("thinking_budget", "episode_thinking_budget")
# These options belong to the run's own data.
_CHOOSE_TASKS = ("hops", "test_fraction", "test_data", "split_by")


def usual_keys(env: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of an evaluation: those of the model's run on this bundle, or the bundle's."""
    keys, usual = registry.require(env).train, dict[str, Any]()
    run = None if given.get("base_url") else run_of(given.get("model"))
    if run and (saved := run.read_config()).get("env") == env:
        keys, usual = saved, _of_the_run(env, run, saved, given)
        changed = [k for k, v in usual.items() if v != getattr(ModelConfig(), k) and k not in given]
        if changed:
            _log.info("Taking %s from the run %s.", ", ".join(changed), run.path)
    partners = {role: player for role, player in keys.get("models", {}).items() if is_fixed(player)}
    return (
        usual | {key: keys[key] for key in CONTEXT_WRAPPERS if key in keys} | {"models": partners}
    )


def split_by_hand(envs: EnvPool) -> set[int]:
    """The tasks that the user has declared held out, whatever questions they repeat."""
    return {task for m in envs.members if any(m.env.split_rule) for task in m.numbers}


def _of_the_run(
    env: str, run: RunFolder, saved: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The registry may have changed since, and then the run's fingerprint has what it used."""
    bundle, options = registry.require(env), dict(saved.get("options", {}))
    if stored := Fingerprint.read(run.path):
        plain = {k: v for k, v in stored.options.items() if not isinstance(v, dict | list)}
        resolved = {k: v for k, v in plain.items() if bundle.options.get(k, v) != v}
        options = {k: v for k, v in resolved.items() if k != "corpus"} | options
    names = ["weights", "length_cost", *_LIMITS]
    names += () if given.get("sweep") or given.get("against_url") else _BUDGETS
    data = given.get("data")
    if data is None or _as_stored(data) == saved.get("data"):
        names += ["data", "test_data", "split_by", "corpus"]
    else:
        options = {key: value for key, value in options.items() if key not in _CHOOSE_TASKS}
    if any(descriptions_in(options.get("rubric"))) and "rubric" not in given.get("options", {}):
        warn_once(
            "Warning: the run's rubric was given from Python. Give it again to get its reward."
        )
        del options["rubric"]
        names.remove("weights")
    for name in {"test_data", "split_by"} & {*given, *given.get("options", {})}:
        names = [kept for kept in names if kept != name]  # it is both a setting and an option
        options.pop(name, None)
    return {name: saved[name] for name in names if name in saved} | {"options": options}


def _as_stored(data: Any) -> Any:
    source = EnvConfig.parse({"data": data}, "eval").data
    return str(Path(source).expanduser().resolve()) if isinstance(source, str) else storable(source)
