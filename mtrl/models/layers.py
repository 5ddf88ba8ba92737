"""A model's decoder layers, and computing them again in backward to save memory."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from mtrl.errors import UsageError


def decoder_layers(model: Any, needed_for: str) -> list[nn.Module]:
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    if not layers:
        raise UsageError(f"{needed_for}: {type(model).__name__} does not mark its layers")
    return layers


def checkpoint_layers(model: Any) -> None:
    """transformers does this only in train mode, which would switch dropout on too."""
    for layer in decoder_layers(model, "gradient_checkpointing"):
        vars(layer)["forward"] = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Any, *args: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **keywords)
    return checkpoint(partial(forward, **keywords), *args, use_reentrant=False)
