"""Train language-model agents over many turns, with credit for each turn.

Importing mtrl registers its environments with Gymnasium. The names in `__all__` here, in
`mtrl.envs`, `mtrl.rewards` and `mtrl.trainers` are public; everything else is private.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtrl.errors import EnvFailure, UsageError
from mtrl.registry import register

if TYPE_CHECKING:
    from mtrl.comparison.experiment import compare
    from mtrl.trainers.api import evaluate, train

__all__ = ["EnvFailure", "UsageError", "compare", "evaluate", "register", "train"]

register(Path(__file__).parent / "registry.yaml")


def __getattr__(name: str) -> Any:
    if name in ("evaluate", "train"):  # they import torch, which takes seconds
        return getattr(import_module("mtrl.trainers.api"), name)
    if name == "compare":
        return import_module("mtrl.comparison.experiment").compare
    raise AttributeError(f"module 'mtrl' has no attribute {name!r}")
