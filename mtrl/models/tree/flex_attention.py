"""Tree attention on CUDA: one block-sparse kernel for a whole training pass.

Sorted rows number their nodes depth first. The descendants of a node are then the nodes from it
up to its subtree's end, so two comparisons tell whether a query sees a key.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from mtrl.models.engine import upload
from mtrl.models.tree.attention import Scoring
from mtrl.models.tree.nodes import Ints, Span

_BLOCK = 128
_MAX_GRAPHS = 32  # one with gradients and one without, for each size of head and each precision


class FlexAttention:
    """`spans` are those of sorted rows, less any opening that an earlier pass has computed.

    Queries and keys are padded to at least two whole blocks, and only their lengths are left
    open to the compiler. So one compiled graph serves every pass.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device):
        self._past, self._device = spans[0].start, device
        self._queries = _padded(sum(len(span.nodes) for span in spans))
        self._keys = _padded(self._past + self._queries)
        # A node of padding is a tree of its own.
        self._last_below, self._depths = np.arange(self._keys), np.zeros(self._keys, np.int64)
        for span in spans:
            self._last_below[span.path] = np.maximum(self._last_below[span.path], span.path[-1])
            self._depths[span.path] = np.arange(len(span.path))
        self._masks: dict[int | None, BlockMask] = {}
        self._kernel: Any = _compiled() if device.type == "cuda" else flex_attention

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        window, sinks = scoring.window, scoring.sinks
        if window not in self._masks:
            self._masks[window] = self.mask(window)
        padded = _lay_out(q, self._queries), _lay_out(k, self._keys), _lay_out(v, self._keys)
        with (
            torch.autocast(self._device.type, enabled=False),
            torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS),
            torch.compiler.config.patch(dynamic_sources=".*seq_lengths.*"),  # type: ignore[attr-defined]
        ):
            output = self._kernel(
                *padded,
                score_mod=_capping(scoring.cap) if scoring.cap else None,
                block_mask=self._masks[window],
                scale=scoring.scale,
                enable_gqa=True,
                return_aux=None if sinks is None else AuxRequest(lse=True),
            )
        if sinks is not None:  # a sink takes its share of the softmax, and adds nothing
            output, sums = output[0], output[1].lse
            output = (output * (sums - sinks[:, None]).sigmoid()[..., None]).to(v.dtype)
        by_node: Tensor = output.squeeze(0).transpose(0, 1)[: len(q)]
        return by_node

    def mask(self, window: int | None) -> BlockMask:
        """Which blocks are partly visible, and which wholly, from each one's extremes."""
        nodes = np.arange(self._past, self._past + self._queries)
        last_depth = self._depths + (window or self._keys) - 1  # that may see the key
        (first, last), (shallowest, deepest) = (
            _extremes(values)[:, :, None] for values in (nodes, self._depths[nodes])
        )
        keys, below, reach = map(_extremes, (np.arange(self._keys), self._last_below, last_depth))
        some = (keys[0] <= last) & (first <= below[1]) & (shallowest <= reach[1])
        every = (keys[1] <= first) & (last <= below[0]) & (deepest <= reach[0])

        # All that varies is in tensors: a Python number would be compiled in.
        node_of, depth_of, last_below, last_depth_to_see = (
            _of_any_length(upload(values, self._device), 0)
            for values in (nodes, self._depths[nodes], self._last_below, last_depth)
        )

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_ancestor = (key <= node_of[query]) & (node_of[query] <= last_below[key])
            return is_ancestor & (depth_of[query] <= last_depth_to_see[key])

        partial, whole = self._listed(some & ~every), self._listed(every)
        mask = BlockMask.from_kv_blocks(*partial, *whole, BLOCK_SIZE=_BLOCK, mask_mod=sees)
        for tensor in (value for value in vars(mask).values() if isinstance(value, Tensor)):
            _of_any_length(tensor, *range(2, tensor.ndim))
        return mask

    def _listed(self, blocks: Any) -> tuple[Tensor, Tensor]:
        """For each block of queries, how many blocks of keys are marked, and those first."""
        counts, order = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
        sent = [upload(a.astype(np.int32)[None, None], self._device) for a in (counts, order)]
        return sent[0], sent[1]


@cache
def _capping(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: cap * torch.tanh(score / cap)


def _padded(length: int) -> int:
    return _BLOCK * max(2, -(-length // _BLOCK))


def _extremes(values: Ints) -> Ints:
    by_block = values.reshape(-1, _BLOCK)
    return np.stack([by_block.min(1), by_block.max(1)])


def _lay_out(states: Tensor, length: int) -> Tensor:
    """From [nodes, heads, dim] to a new [1, heads, length, dim], always with the same strides."""
    padding = states.new_zeros(states.shape[1], length - len(states), states.shape[2])
    return _of_any_length(torch.cat([states.transpose(0, 1)[None], padding[None]], 2), 2)


def _of_any_length(tensor: Tensor, *dims: int) -> Tensor:
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


@cache
def _compiled() -> Callable[..., Any]:
    """With `fullgraph`, too many compilations are an error, and not a silent dense fallback."""
    return torch.compile(flex_attention, fullgraph=True)
