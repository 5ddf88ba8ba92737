"""Trainers by name. They load on use, so that listing them imports no torch."""

import logging
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mtrl.config.base import import_callable, require_extra
from mtrl.config.commands import TrainConfig, with_defaults
from mtrl.config.objects import name_of
from mtrl.config.trainers import RLSettings, TrainerSettings
from mtrl.errors import UsageError, unknown, warn_once
from mtrl.registry import require

_ENTRY_POINTS = "mtrl.trainers"
FROM_PYTHON: dict[str, Any] = {}


class Entry(NamedTuple):
    path: str
    description: str
    extra: str | None = None


_ALGORITHMS, _TRL = "mtrl.trainers.algorithms", "mtrl.trainers.trl.algorithms"
_GRPO, _PPO, _SFT = (f"{_ALGORITHMS}.{module}" for module in ("grpo", "ppo", "sft"))
_WITHOUT_TURN_REWARDS = {"grpo", "ppo", "distill", "trl-grpo"}
_BUILT_IN = {
    "mt-grpo": Entry(
        f"{_GRPO}:MTGRPO",
        "GRPO with an advantage for each turn, from the rewards that follow it.",
    ),
    "mt-grpo-paper": Entry(
        f"{_GRPO}:PaperMTGRPO",
        "The two-turn rule of arXiv 2505.11821: a turn's own reward, and the outcome.",
    ),
    "grpo": Entry(f"{_GRPO}:GRPO", "GRPO on the outcome reward alone."),
    "grpo-merged": Entry(f"{_GRPO}:MergedGRPO", "GRPO on the sum of all rewards."),
    "gigpo": Entry(f"{_GRPO}:GiGPO", "GRPO that also compares the visits to each state."),
    "mt-ppo": Entry(f"{_PPO}:MTPPO", "PPO with a critic, each reward at its own turn."),
    "ppo": Entry(f"{_PPO}:PPO", "PPO with a critic, on the outcome reward alone."),
    "sft": Entry(
        f"{_SFT}:SFT", "Imitate an environment's expert, a file of chats, or a run's best episodes."
    ),
    "dagger": Entry(
        f"{_ALGORITHMS}.dagger:DAgger", "Imitate the expert in the states that the model reaches."
    ),
    "distill": Entry(
        f"{_ALGORITHMS}.distill:Distill",
        "A teacher grades each token that the model samples.",
    ),
    "trl-mt-grpo": Entry(
        f"{_TRL}:TRLMTGRPO", "TRL's GRPOTrainer, with mt-grpo's advantages.", "trl"
    ),
    "trl-grpo": Entry(f"{_TRL}:TRLGRPO", "TRL's GRPOTrainer, on the outcome reward alone.", "trl"),
    "trl-sft": Entry(f"{_TRL}:TRLSFT", "TRL's SFTTrainer, on sft's data.", "trl"),
}


def trainers() -> dict[str, Entry]:
    """Ours, and those of installed packages, which cannot take our names."""
    plugged = {
        point.name: Entry(point.value, f"From {point.dist.name if point.dist else point.module}.")
        for point in entry_points(group=_ENTRY_POINTS)
    }
    return _BUILT_IN | {name: entry for name, entry in plugged.items() if name not in _BUILT_IN}


def trainer_name(trainer: Any) -> Any:
    """A class or a credit function gets one, which holds for as long as this process lives."""
    if not callable(trainer):
        return trainer
    FROM_PYTHON[name := f"python:{name_of(trainer).strip('<>')}"] = trainer
    return name


def entry_of(name: str) -> Entry:
    """`name` is a trainer's, or `package.module:name`, or `file.py:name`."""
    if ":" in name:
        return Entry(name, "")
    known = _BUILT_IN if name in _BUILT_IN else trainers()
    if name not in known:
        raise UsageError(unknown("trainer", name, known))
    if extra := known[name].extra:
        require_extra(extra, f"the trainer {name}")
    return known[name]


def trainer_class(name: str) -> Any:
    from mtrl.trainers.algorithms.base import Algorithm
    from mtrl.trainers.algorithms.grpo import with_credit

    path = entry_of(name).path
    source, _, attribute = path.rpartition(":")
    if source == "python" and path not in FROM_PYTHON:
        raise UsageError(
            f"the trainer {attribute} was a Python object, so give it again from Python"
        )
    found = FROM_PYTHON.get(path) or (
        _from_file(Path(source), attribute) if source.endswith(".py") else import_callable(path)
    )
    if isinstance(found, type) and issubclass(found, Algorithm):
        return found
    if isinstance(found, type) or not callable(found):
        raise UsageError(f"{name} is neither a function nor a subclass of mtrl.trainers.GRPO")
    return with_credit(found)


def config_class(name: str) -> type[TrainConfig]:
    """The settings of a run with this trainer. A user's own may add to ours."""
    if entry_of(name) in _BUILT_IN.values():
        return TrainConfig
    settings = trainer_class(name).Settings
    if not (isinstance(settings, type) and issubclass(settings, RLSettings)):
        raise UsageError(f"the Settings of {name} must be a subclass of GRPO.Settings")
    if issubclass(TrainConfig, settings):
        return TrainConfig
    return type("TrainConfig", (settings, TrainConfig), {})


def note_ignored(env: str, keys: Mapping[str, Any], names: Sequence[str]) -> None:
    """Tell the user of each setting that they have changed, and that none of the trainers owns."""
    kinds = [trainer_class(name) for name in names]
    # A user's subclass that declares no settings of its own may read any of ours.
    if any(not k.__module__.startswith("mtrl.") and "Settings" not in vars(k) for k in kinds):
        return
    owned = {key for kind in kinds for key in kind.Settings.model_fields}
    # A stored config names every setting, those of the bundle included.
    usual = with_defaults(require(env).train, {"model": keys.get("model")})
    for key, field in TrainerSettings.model_fields.items():
        if key not in owned and keys.get(key, field.default) not in (field.default, usual.get(key)):
            notice = "Note: %s has no effect, because it is not a setting of %s."
            logging.getLogger("mtrl").warning(notice, key, " or ".join(names))
    if keys.get("information_gain") and set(names) <= _WITHOUT_TURN_REWARDS:
        warn_once(f"Note: information_gain has no effect, because {names[0]} uses no turn rewards.")


def _from_file(path: Path, attribute: str) -> Any:
    if not path.is_file():
        raise UsageError(f"trainer: {path}: no such file")
    names = _run_once(path.resolve(), path.read_bytes())
    if attribute not in names:
        callables = (key for key, value in names.items() if callable(value))
        raise UsageError(f"{path}: {unknown('name', attribute, callables)}")
    return names[attribute]


@cache
def _run_once(path: Path, source: bytes) -> dict[str, Any]:
    module = sys.modules[f"mtrl_user_{path.stem}"] = ModuleType(f"mtrl_user_{path.stem}")
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (SyntaxError, ImportError) as error:
        raise UsageError(f"cannot import {path}: {error}") from error
    return vars(module)
