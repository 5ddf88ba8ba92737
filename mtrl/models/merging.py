"""Faster linear layers for sampling on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

_FEW_ROWS = range(4, 49)


class _DecodingLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None):
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) not in _FEW_ROWS:
            return nn.functional.linear(x, self.weight, self.bias)
        # For a few rows, a CPU's BLAS is much faster with the weight on the left.
        product = (self.weight @ rows.T).T.contiguous().view(*x.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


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
                weight = weight + layer.get_delta_weight("default")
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
