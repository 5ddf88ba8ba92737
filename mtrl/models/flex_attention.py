"""Tree attention on CUDA: one block-sparse kernel for a whole training pass.

Sorted rows number their nodes depth first. The descendants of a node are then the nodes from it
up to its subtree's end, so two comparisons tell whether a query sees a key.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from mtrl.models.block_attention import BlockAttention, plan
from mtrl.models.tree import PrefixTree, Span

_log = logging.getLogger("mtrl")


class FlexAttention:
    """`spans` are those of sorted rows, less any opening that an earlier pass has computed."""

    def __init__(self, spans: Sequence[Span], device: torch.device):
        self._past = spans[0].start
        self._size = self._past + sum(len(span.nodes) for span in spans)
        last_below, depths = np.zeros((2, self._size), np.int64)
        for span in spans:
            last_below[span.path] = np.maximum(last_below[span.path], span.path[-1])
            depths[span.path] = np.arange(len(span.path))
        self._last_below = torch.from_numpy(last_below).to(device)
        self._depths = torch.from_numpy(depths).to(device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._mask(window)
        q, k, v = (states.transpose(0, 1)[None] for states in (q, k, v))
        kernel: Any = _compiled() if q.is_cuda else flex_attention
        output = kernel(q, k, v, block_mask=self._masks[window], scale=scale, enable_gqa=True)
        by_node: Tensor = output.squeeze(0).transpose(0, 1)
        return by_node

    def _mask(self, window: int | None) -> BlockMask:
        last_below, depths = self._last_below, self._depths
        # All that varies is in tensors: a Python number would be compiled in.
        node_of = torch.arange(self._past, self._size, device=depths.device)
        last_depth_to_see = depths + (window or self._size) - 1

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            node = node_of[query]
            is_ancestor = (key <= node) & (node <= last_below[key])
            return is_ancestor & (depths[node] <= last_depth_to_see[key])

        return create_block_mask(sees, None, None, len(node_of), self._size, depths.device)


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


def flex_fits(config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it compiles for this model's heads and agrees with the blocks. If not, say so."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    tree = PrefixTree()
    spans = [tree.insert([0] * 150 + [branch] * 130) for branch in (1, 2)]
    generator = torch.Generator(device).manual_seed(0)
    states = [
        torch.randn(len(tree), count, dim, generator=generator, device=device).to(dtype)
        for count in (heads, kv_heads, kv_heads)
    ]

    def output_and_gradients(kernel: FlexAttention | BlockAttention) -> Tensor:
        q, k, v = (tensor.requires_grad_() for tensor in states)
        output = kernel.attend(q, k, v, dim**-0.5, None)
        gradients = torch.autograd.grad(output.square().sum(), states)
        return torch.cat([tensor.flatten().float() for tensor in (output, *gradients)])

    try:
        expected = output_and_gradients(BlockAttention(plan(spans, device), device))
        error = (output_and_gradients(FlexAttention(spans, device)) - expected).norm()
        if not error <= (1e-3 if dtype == torch.float32 else 3e-2) * expected.norm():
            raise NotImplementedError("it gives other results than plain attention")
    except Exception as problem:  # a compiler can fail in any way
        reason = str(problem).strip().split("\n")[0]
        _log.warning("FlexAttention is not used (%s), so attention runs block by block.", reason)
        return False
    return True
