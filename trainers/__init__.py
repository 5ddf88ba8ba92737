"""Trainers: credit, losses, and the one loop that runs them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mtrl.trainers.credit.groups import standardise
from mtrl.types import Episode, Turn

if TYPE_CHECKING:
    from mtrl.trainers.algorithms.grpo import GRPO
    from mtrl.trainers.trl.inputs import for_trl

__all__ = ["GRPO", "Episode", "Turn", "for_trl", "standardise"]


def __getattr__(name: str) -> Any:
    """These import torch, which takes seconds."""
    if name == "GRPO":
        return import_module("mtrl.trainers.algorithms.grpo").GRPO
    if name == "for_trl":
        return import_module("mtrl.trainers.trl.inputs").for_trl
    raise AttributeError(f"module 'mtrl.trainers' has no attribute {name!r}")
