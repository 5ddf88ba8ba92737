"""Tree attention on any device: one call of PyTorch's kernel for each block of related nodes."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention

from mtrl.models.tree import Block, Span, blocks_of


def plan(spans: Sequence[Span], device: torch.device) -> list[Block]:
    # An accelerator scores pairs so fast that few large calls beat many tight ones.
    return blocks_of(spans, call_cost=6_000 if device.type == "cpu" else 1_000_000)


class BlockAttention:
    """With `regather`, backward fetches a block's keys again, so that no copy of them is kept."""

    def __init__(self, blocks: Sequence[Block], device: torch.device, regather: bool = False):
        self._blocks, self._device, self._regather = blocks, device, regather
        self._keys = [self._index(block) for block in blocks]
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = [self._mask(block, window, v.dtype) for block in self._blocks]
        queries = q.split([block.queries for block in self._blocks])
        outputs = []
        for own, keys, mask in zip(queries, self._keys, self._masks[window], strict=True):
            seen = _fetch(k, keys), _fetch(v, keys)
            with _refetching(seen, (k, v), keys) if self._regather else nullcontext():
                output = scaled_dot_product_attention(
                    _fetch(own, slice(None)), *seen, mask, scale=scale, enable_gqa=True
                )
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _index(self, block: Block) -> Tensor | slice:
        count = len(block.keys)
        in_a_row = block.keys[-1] == count - 1
        return slice(count) if in_a_row else torch.from_numpy(block.keys).to(self._device)

    def _mask(self, block: Block, window: int | None, dtype: torch.dtype) -> Tensor:
        additive = np.where(block.visible(window), np.float32(0), np.float32("-inf"))
        return torch.from_numpy(additive).to(self._device, dtype)


def _fetch(by_node: Tensor, nodes: Tensor | slice) -> Tensor:
    """Those nodes, as [1, heads, nodes, dim]."""
    picked = by_node[nodes] if isinstance(nodes, slice) else by_node.index_select(0, nodes)
    return picked.transpose(0, 1)[None]


def _refetching(
    copies: Sequence[Tensor], sources: Sequence[Tensor], nodes: Tensor | slice
) -> saved_tensors_hooks:
    source_of = {id(copy): source.detach() for copy, source in zip(copies, sources, strict=True)}

    def pack(saved: Tensor) -> tuple[Tensor, bool]:
        # An id is taken out on use: once its tensor is freed, another may get it.
        source = source_of.pop(id(saved), None)
        return (saved.detach(), False) if source is None else (source, True)

    def unpack(packed: Any) -> Tensor:
        tensor, is_source = packed
        return _fetch(tensor, nodes) if is_source else tensor

    return saved_tensors_hooks(pack, unpack)
