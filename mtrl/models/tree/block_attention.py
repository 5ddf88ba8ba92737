"""Tree attention on any device: one call of PyTorch's kernel for each block of related nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mtrl.models.products import onednn_takes_any_float32, through_onednn
from mtrl.models.tree.attention import upload
from mtrl.models.tree.nodes import Block, Span, blocks_of

# What scaled_dot_product_attention calls on a CPU. Its own backward would keep every block's keys.
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_WORK_FOR_PRODUCTS = range(1 << 23, 1 << 28)  # less is not worth their calls, and more is memory
_Blocks = list[tuple[Tensor | slice, Tensor]]
"""Each block's keys, and its mask."""


def plan(spans: Sequence[Span], device: torch.device) -> list[Block]:
    if device.type == "cpu":
        return blocks_of(spans, call_cost=1_500)
    # An accelerator scores pairs so fast that few large calls beat many tight ones.
    return blocks_of(spans, call_cost=1_000_000, max_queries=512)


class BlockAttention:
    """On a CPU, backward fetches a block's keys again, so that no copy of them is kept."""

    def __init__(self, blocks: Sequence[Block], device: torch.device):
        self._blocks, self._device = blocks, device
        self._keys = [self._index(block) for block in blocks]
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        folds = _has_own_backward(k, v)
        group = q.shape[1] // k.shape[1] if folds else 1
        if window not in self._masks:
            self._masks[window] = [self._mask(b, window, group, v.dtype) for b in self._blocks]
        blocks = list(zip(self._keys, self._masks[window], strict=True))
        if folds:
            output: Tensor = _OnACpu.apply(q, k, v, blocks, scale)
            return output
        outputs = [
            scaled_dot_product_attention(
                _fetch(own), _fetch(k, keys), _fetch(v, keys), mask, scale=scale, enable_gqa=True
            )
            for own, (keys, mask) in zip(q.split(_heights(blocks)), blocks, strict=True)
        ]
        return _joined(outputs)

    def _index(self, block: Block) -> Tensor | slice:
        if (np.diff(block.keys) == 1).all():
            return slice(block.keys[0], block.keys[-1] + 1)
        return upload(block.keys, self._device)

    def _mask(self, block: Block, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        additive = np.where(block.visible(window), np.float32(0), np.float32("-inf"))
        return upload(additive.repeat(group, 0), self._device).to(dtype)


def _has_own_backward(k: Tensor, v: Tensor) -> bool:
    return k.is_cpu and k.shape == v.shape


class _OnACpu(torch.autograd.Function):
    """The query heads of one key-value head go as further rows, which makes for larger products."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: _Blocks, scale: float) -> Tensor:
        group, outputs, sums = q.shape[1] // k.shape[1], [], []
        for own, (keys, mask) in zip(_fold(q, group, blocks), blocks, strict=True):
            output, logsumexp = _attend(own, _fetch(k, keys), _fetch(v, keys), mask, scale)
            outputs.append(output)
            sums.append(logsumexp)
        result = _unfold(outputs, group)
        ctx.save_for_backward(q, k, v, result, *sums)
        ctx.blocks, ctx.scale = blocks, scale
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, result, *sums = ctx.saved_tensors
        group, blocks, of_qs = q.shape[1] // k.shape[1], ctx.blocks, []
        of_k, of_v = k.new_zeros(k.shape), v.new_zeros(v.shape)
        folded = (_fold(states, group, blocks) for states in (gradients[0], q, result))
        for of_output, own, output, logsumexp, (keys, mask) in zip(
            *folded, sums, blocks, strict=True
        ):
            inputs = of_output, own, _fetch(k, keys), _fetch(v, keys), output, logsumexp
            of_q, *parts = _attend_backward(*inputs, mask, ctx.scale)
            of_qs.append(of_q)
            for total, part in zip((of_k, of_v), parts, strict=True):
                if isinstance(keys, slice):
                    total[keys].add_(part[0].transpose(0, 1))
                else:
                    total.index_add_(0, keys, part[0].transpose(0, 1))
        return _unfold(of_qs, group), of_k, of_v, None, None


def _suits_products(q: Tensor, k: Tensor) -> bool:
    """PyTorch's kernel multiplies through MKL, and on a Zen plain products overtake it."""
    is_fast = q.dtype == torch.float32 and onednn_takes_any_float32()
    return is_fast and q.numel() * k.shape[2] in _WORK_FOR_PRODUCTS


def _weights(q: Tensor, k: Tensor, mask: Tensor, scale: float) -> Tensor:
    return ((q * scale) @ k.mT).add_(mask).softmax(-1)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Any:
    """The output, and the log of the softmax's sums if backward will need it."""
    if not _suits_products(q, k):
        return _FLASH(q, k, v, attn_mask=mask, scale=scale)
    with through_onednn():
        return _weights(q, k.contiguous(), mask, scale) @ v.contiguous(), None


def _attend_backward(
    of_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Any, mask: Any, scale: float
) -> Any:
    if sums is not None:
        return _FLASH_BACKWARD(of_out, q, k, v, out, sums, 0.0, False, attn_mask=mask, scale=scale)
    of_out, q, k, v = (states.contiguous() for states in (of_out, q, k, v))
    with through_onednn():
        weights = _weights(q, k, mask, scale)
        of_scores = (of_out @ v.mT).sub_((of_out * out).sum(-1, keepdim=True)).mul_(weights)
        return (of_scores @ k).mul_(scale), (of_scores.mT @ q).mul_(scale), weights.mT @ of_out


def _heights(blocks: _Blocks) -> list[int]:
    return [len(mask) for _, mask in blocks]


def _fetch(by_node: Tensor, nodes: Tensor | slice = slice(None)) -> Tensor:
    """Those nodes, as [1, heads, nodes, dim]."""
    picked = by_node[nodes] if isinstance(nodes, slice) else by_node.index_select(0, nodes)
    return picked.transpose(0, 1)[None]


def _joined(outputs: list[Tensor]) -> Tensor:
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def _fold(states: Tensor, group: int, blocks: _Blocks) -> tuple[Tensor, ...]:
    """From [nodes, heads, dim] to a [1, key-value heads, nodes * group, dim] for each block."""
    by_head = states.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
    return torch.split(by_head.contiguous()[None], _heights(blocks), 2)


def _unfold(outputs: list[Tensor], group: int) -> Tensor:
    return torch.unflatten(torch.cat(outputs, 2)[0], 1, (-1, group)).transpose(0, 1).flatten(1, 2)
