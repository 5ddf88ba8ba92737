"""Faster linear layers for sampling on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from mtrl.models.lean_layers import ADAPTER

_LEAST_PACKED_WEIGHTS = 1 << 16  # a smaller layer stays in the processor's cache anyway
_TYPICAL_ROWS = 32


class _DecodingLinear(nn.Module):
    """For the few rows of decoding, packing the weight is most of a matrix multiply's work."""

    def __init__(self, weight: Tensor, bias: Tensor | None):
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self._packed = (
            weight.dtype == torch.float32
            and weight.numel() >= _LEAST_PACKED_WEIGHTS
            and _can_pack()
        )
        if self._packed:
            self.weight = _pack(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return (_packed_linear if self._packed else nn.functional.linear)(x, self.weight, self.bias)


@contextmanager
def merged_linears(model: Any) -> Iterator[None]:
    """Swap each linear layer for a faster one with its LoRA merged in, and then swap back.

    Merging into copies leaves the trained weights untouched, where unmerging would round them.
    """
    swapped = list(_linears(model))
    try:
        for parent, name, layer in swapped:
            weight = layer.weight
            if isinstance(layer, LoraLinear):
                a, b = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
                weight = weight.addmm(b.to(weight), a.to(weight), alpha=layer.scaling[ADAPTER])
            setattr(parent, name, _DecodingLinear(weight, layer.bias))
        yield
    finally:
        for parent, name, layer in swapped:
            setattr(parent, name, layer)


def _linears(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for name, child in parent.named_children():
        if type(child.base_layer if isinstance(child, LoraLinear) else child) is nn.Linear:
            yield parent, name, child
        elif not isinstance(child, LoraLinear):
            yield from _linears(child)


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return packed


def _packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


@cache
def _can_pack() -> bool:
    """These are the oneDNN operators of torch's own compiler, which not every build has."""
    weight = torch.arange(64.0).view(8, 8)
    try:
        return _packed_linear(weight, _pack(weight), None).equal(weight @ weight.T)
    except (AttributeError, RuntimeError):
        return False
