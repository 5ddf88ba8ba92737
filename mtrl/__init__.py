"""Train language-model agents over many turns, with credit for each turn.

Importing mtrl registers its environments with Gymnasium. The names in `__all__` here, in
`mtrl.envs`, `mtrl.rewards` and `mtrl.trainers` are public; everything else is private.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtrl.errors import EnvFailure, UsageError
from mtrl.registry import register, register_installed
from mtrl.rewards.rubric import Part

if TYPE_CHECKING:
    from mtrl.auditing.api import audit
    from mtrl.auditing.contract import check
    from mtrl.comparison.experiment import compare
    from mtrl.evaluation.api import evaluate
    from mtrl.training.api import train

__all__ = [
    "EnvFailure",
    "Part",
    "UsageError",
    "audit",
    "check",
    "compare",
    "evaluate",
    "register",
    "train",
]

register(Path(__file__).parent / "registry.yaml")
register_installed()


_ON_FIRST_USE = {  # most import torch, which takes seconds
    "audit": "mtrl.auditing.api",
    "check": "mtrl.auditing.contract",
    "compare": "mtrl.comparison.experiment",
    "evaluate": "mtrl.evaluation.api",
    "train": "mtrl.training.api",
}


def __getattr__(name: str) -> Any:
    if name in _ON_FIRST_USE:
        return getattr(import_module(_ON_FIRST_USE[name]), name)
    if name in ("envs", "rewards", "trainers"):
        return import_module(f"mtrl.{name}")
    raise AttributeError(f"module 'mtrl' has no attribute {name!r}")
