"""Frozen weights in float16, for sampling in float32 on a CPU.

Most models are published in 16 bits, so float16 holds their weights as they are. FBGEMM's kernel
then gives the float32 product while it reads half the bytes, which is most of a decoding pass.
"""

from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS = 1 << 16  # a smaller matrix stays in the cache anyway


class PackedWeight:
    """It is packed when it is first used, and kept from then on."""

    def __init__(self, weight: Tensor):
        self._weight = weight.detach()

    def product(self, x: Tensor) -> Tensor:
        """x W'"""
        if not x.numel():  # a pass in the middle of a prompt wants no rows at its end
            return x.new_empty(*x.shape[:-1], len(self._weight))
        result: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return result

    @property
    def bytes_to_come(self) -> int:
        return 0 if "_packed" in vars(self) else 2 * self._weight.numel()

    @cached_property
    def _packed(self) -> Any:
        return torch.ops.quantized.linear_prepack_fp16(self._weight, None)


def pack_frozen_weights(model: nn.Module) -> None:
    """Give a `PackedWeight` to each linear layer that loses nothing by it.

    The weights must then stay as they are, until `drop_packed_weights`.
    """
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and "lora_" not in name and _fits_float16(layer.weight):
            vars(layer)["packed"] = PackedWeight(layer.weight)


def share_packed_weights(model: nn.Module, twin: nn.Module) -> None:
    for layer, theirs in zip(model.modules(), twin.modules(), strict=True):
        if packed := packed_weight_of(theirs):
            vars(layer)["packed"] = packed


def drop_packed_weights(model: nn.Module) -> None:
    for layer in model.modules():
        vars(layer).pop("packed", None)


def packed_weight_of(layer: nn.Module) -> PackedWeight | None:
    """Of a linear layer, or of the one under a LoRA."""
    return vars(layer._modules.get("base_layer") or layer).get("packed")


@torch.no_grad()
def _fits_float16(weight: Tensor) -> bool:
    """Weights under 8e-6 are rounded, which changes the matrix by less than float32 would."""
    if not (weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS):
        return False
    slices = weight.split(max(1, 4 * _LEAST_WEIGHTS // weight.shape[1]))
    epsilon = torch.finfo(torch.float32).eps
    return _kernel_works() and all((w.half() - w).norm() <= epsilon * w.norm() for w in slices)


@cache
def _kernel_works() -> bool:
    """Only builds for x86 have it."""
    whole = (torch.arange(64.0) % 5).view(8, 8)
    try:
        return PackedWeight(whole).product(whole).equal(whole @ whole.T)
    except (AttributeError, RuntimeError):
        return False
