"""Faster linear layers for sampling, made once for a batch.

They are copies with the LoRA merged in, unless the frozen weights are packed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from mtrl.models.fast_layers import ADAPTER, FusedLayer
from mtrl.models.packing import PackedWeight, packed_weight_of
from mtrl.models.products import in_kernel_layout, is_plain_linear, product

_NOISE_ROWS = 61


class _MergedLinear(nn.Module):
    """Layers that share an input, as one. With `autocast`, weight and output are in bf16."""

    def __init__(self, layers: Sequence[Any], autocast: bool, packs: bool = True):
        super().__init__()
        self._autocast, first = autocast, layers[0].weight.detach()
        self._widths = [len(layer.weight) for layer in layers]
        self.out_features = sum(self._widths)
        dtype = torch.bfloat16 if autocast else first.dtype
        if len(layers) == 1 and not isinstance(layers[0], LoraLinear):
            weight = first.to(dtype)
        else:
            weight = first.new_empty(self.out_features, first.shape[1], dtype=dtype)
            for layer, part in zip(layers, weight.split(self._widths), strict=True):
                _merge_into(part, layer)
        self.weight, self.bias = in_kernel_layout(weight) if packs else weight, None
        if any(layer.bias is not None for layer in layers):
            biases = [
                first.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias.detach()
                for layer in layers
            ]
            self.bias = torch.cat(biases).to(dtype) if autocast else torch.cat(biases)

    def forward(self, x: Tensor) -> Tensor:
        result = self._in_own_precision(x)
        return result.to(x.dtype) if x.is_cpu and not self._autocast else result

    def outputs(self, x: Tensor) -> Sequence[Tensor]:
        return self._in_own_precision(x).split_with_sizes(self._widths, 1)

    def _in_own_precision(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return nn.functional.linear(x.to(self.weight.dtype), self.weight, self.bias)
        result = product(x, self.weight)
        return result if self.bias is None else result.add_(self.bias)


class _PackedLinear(nn.Module):
    """Layers that share an input. The LoRA stays apart, since a merge would not fit float16."""

    def __init__(self, layers: Sequence[Any]):
        super().__init__()
        self.weight = layers[0].weight.detach()  # which tells a head its precision
        self._parts = [(packed_weight_of(layer), layer.bias, _lora_of(layer)) for layer in layers]

    def forward(self, x: Tensor) -> Tensor:
        return torch.unflatten(self.outputs(x.flatten(0, -2))[0], 0, x.shape[:-1])

    def outputs(self, x: Tensor) -> Sequence[Tensor]:
        outputs = []
        for weight, bias, lora in self._parts:
            out = cast(PackedWeight, weight).product(x)
            if lora:
                out.addmm_(x @ lora[0], lora[1])
            outputs.append(out if bias is None else out.add_(bias))
        return outputs


def _lora_of(layer: Any) -> tuple[Tensor, Tensor] | None:
    """A' and scale B', unless it adds nothing yet."""
    if not (isinstance(layer, LoraLinear) and (b := layer.lora_B[ADAPTER].weight.detach()).any()):
        return None
    a = layer.lora_A[ADAPTER].weight.detach()
    return a.T.contiguous(), (b.T * layer.scaling[ADAPTER]).contiguous()


def _for_sampling(layers: Sequence[Any], autocast: bool, is_the_head: bool = False) -> nn.Module:
    if all(map(packed_weight_of, layers)):
        return _PackedLinear(layers)
    # oneDNN's layout would save the head under 1% of the time, for a copy of the largest weight.
    return _MergedLinear(layers, autocast, packs=not is_the_head)


@contextmanager
def merged_linears(model: Any, autocast: bool) -> Iterator[None]:
    """Swap the linear layers for merged copies, and then swap back.

    Merging into copies leaves the trained weights untouched, where unmerging would round them.
    """
    (layers, swapped), head = _to_merge(model), model.get_output_embeddings()
    try:
        for layer in layers:
            layer.merged = [_for_sampling(siblings, autocast) for siblings in layer.siblings]
        for parent, name, linear in swapped:
            setattr(parent, name, _for_sampling([linear], autocast, linear is head))
        yield
    finally:
        for layer in layers:
            layer.merged = ()
        for parent, name, linear in swapped:
            setattr(parent, name, linear)


def merged_bytes(model: Any, autocast: bool) -> int:
    """What `merged_linears` takes, at most."""

    def bytes_of(layer: Any) -> int:
        if in_float16 := packed_weight_of(layer):
            return in_float16.bytes_to_come
        return int(layer.weight.numel() * (2 if autocast else layer.weight.element_size()))

    return sum(bytes_of(layer) for *_, layer in _linears(model))


def round_without_bias(model: Any) -> None:
    """Bring the linear layers' float32 weights to values that bf16 holds."""
    for *_, layer in _linears(model):
        if layer is not model.get_output_embeddings():
            layer.weight.data = _dithered(layer.weight.data.clone())


def _to_merge(model: Any) -> tuple[list[FusedLayer], list[tuple[nn.Module, str, Any]]]:
    """The fused layers, and the linear layers outside them, each with its parent and name."""
    linears = list(_linears(model))
    mergeable = {id(layer) for *_, layer in linears}
    fused = [
        layer
        for layer in model.modules()
        if isinstance(layer, FusedLayer)
        and layer.enabled
        and all(id(linear) in mergeable for siblings in layer.siblings for linear in siblings)
    ]
    stay = {id(linear) for layer in fused for siblings in layer.siblings for linear in siblings}
    return fused, [entry for entry in linears if id(entry[2]) not in stay]


def _linears(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for name, child in parent.named_children():
        if not isinstance(child, LoraLayer):
            yield from [(parent, name, child)] if is_plain_linear(child) else _linears(child)
        elif (
            isinstance(child, LoraLinear)
            and is_plain_linear(child.base_layer)
            and _is_one_plain_lora(child)
        ):
            yield parent, name, child


def _is_one_plain_lora(layer: Any) -> bool:
    """A model that TRL's trainer hands over may have any kind of adapter."""
    has_one = layer.active_adapters == [ADAPTER] and ADAPTER in layer.lora_A
    return has_one and not layer.lora_variant and layer.lora_B[ADAPTER].bias is None


def _merge_into(out: Tensor, layer: Any) -> None:
    weight = layer.weight.detach()
    if not isinstance(layer, LoraLinear):
        out.copy_(weight)
        return
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    a, b = (pair[ADAPTER].weight.detach().to(wide) for pair in (layer.lora_A, layer.lora_B))
    merged = out if out.dtype == wide.dtype else torch.empty_like(wide)
    torch.addmm(wide, b, a, alpha=layer.scaling[ADAPTER], out=merged)  # autocast leaves out= alone
    if merged is not out:
        out.copy_(_dithered(merged) if out.dtype == torch.bfloat16 else merged)


def _dithered(weight: Tensor) -> Tensor:
    """Rounded to bf16's steps, up or down with the odds that keep the mean, and in place.

    Rounding to the nearest would drop every change under half a step of bf16, and so most of a
    young LoRA.
    """
    bits = weight.contiguous().view(torch.int32)
    noise = _noise(bits.shape[1], bits.device)
    whole = len(bits) // _NOISE_ROWS * _NOISE_ROWS
    bits[:whole].view(-1, *noise.shape).add_(noise)
    bits[whole:].add_(noise[: len(bits) - whole])
    return bits.bitwise_and_(-1 << 16).view(torch.float32)


@cache
def _noise(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(width)
    size = (_NOISE_ROWS, width)
    return torch.randint(1 << 16, size, generator=generator, dtype=torch.int32).to(device)
