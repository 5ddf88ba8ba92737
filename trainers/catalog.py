"""Trainers by name. They load on use, so that listing them imports no torch."""

import sys
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple

from mtrl.errors import UsageError, unknown
from mtrl.settings import import_callable, require_extra

_ENTRY_POINTS = "mtrl.trainers"


class Entry(NamedTuple):
    path: str
    description: str
    extra: str | None = None


_BUILT_IN = {
    "mt-grpo": Entry(
        "mtrl.trainers.grpo:MTGRPO",
        "GRPO with an advantage for each turn, from its own reward and the outcome.",
    ),
    "grpo": Entry("mtrl.trainers.grpo:GRPO", "GRPO on the outcome reward alone."),
    "grpo-merged": Entry("mtrl.trainers.grpo:MergedGRPO", "GRPO on the sum of all rewards."),
    "mt-ppo": Entry("mtrl.trainers.ppo:MTPPO", "PPO with a critic, each reward at its own turn."),
    "ppo": Entry("mtrl.trainers.ppo:PPO", "PPO with a critic, on the outcome reward alone."),
    "sft": Entry(
        "mtrl.trainers.sft:SFT",
        "Imitate an environment's expert, a file of chats, or a run's best episodes.",
    ),
    "trl-mt-grpo": Entry(
        "mtrl.trainers.trl.grpo:TRLMTGRPO", "TRL's GRPOTrainer, with mt-grpo's advantages.", "trl"
    ),
    "trl-grpo": Entry(
        "mtrl.trainers.trl.grpo:TRLGRPO", "TRL's GRPOTrainer, on the outcome reward alone.", "trl"
    ),
    "trl-sft": Entry("mtrl.trainers.trl.sft:TRLSFT", "TRL's SFTTrainer, on sft's data.", "trl"),
}


def trainers() -> dict[str, Entry]:
    """Ours, and those of installed packages, which cannot take one of our names."""
    plugged = {
        point.name: Entry(point.value, f"From {point.dist.name if point.dist else point.module}.")
        for point in entry_points(group=_ENTRY_POINTS)
    }
    return _BUILT_IN | {name: entry for name, entry in plugged.items() if name not in _BUILT_IN}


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
    from mtrl.trainers.base import Trainer
    from mtrl.trainers.grpo import with_credit

    path = entry_of(name).path
    source, _, attribute = path.rpartition(":")
    found = _from_file(Path(source), attribute) if source.endswith(".py") else import_callable(path)
    if isinstance(found, type) and issubclass(found, Trainer):
        return found
    if isinstance(found, type) or not callable(found):
        raise UsageError(f"{name} is neither a function nor a subclass of mtrl.trainers.GRPO")
    return with_credit(found)


def _from_file(path: Path, attribute: str) -> Any:
    spec = spec_from_file_location(f"mtrl_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"trainer: {path}: no such file")
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (SyntaxError, ImportError) as error:
        raise UsageError(f"cannot import {path}: {error}") from error
    if not hasattr(module, attribute):
        own = (key for key, value in vars(module).items() if callable(value))
        raise UsageError(f"{path}: {unknown('name', attribute, own)}")
    return getattr(module, attribute)
