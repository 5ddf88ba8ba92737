"""Tree attention on CUDA: one block-sparse kernel for a whole training pass.

Sorted rows number their nodes depth first. The descendants of a node are then the nodes from it
up to its subtree's end, so two comparisons tell whether a query sees a key. Nodes go in blocks,
and a kernel visits only the pairs of blocks in which some query may see some key.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtrl.models.engine import upload
from mtrl.models.tree.attention import Scoring
from mtrl.models.tree.nodes import Ints, Span

_BLOCK, _BYTES_OF_A_BLOCK = 64, 16384  # so that a program's blocks fit in shared memory
_BLOCKS_IN_A_SHARE = 8


class _Visits(NamedTuple):
    by_query: tuple[Tensor, ...]
    """Where each block of queries starts in a list of blocks of keys, and that list."""
    by_key: tuple[Tensor, ...]
    """For each share, its block of keys and its start in a list of blocks of queries; that list.

    Every query sees a shared opening, and one program for each of its blocks would keep a GPU
    waiting. So several share a block of keys.
    """
    tree: tuple[Tensor, ...]
    """Each node's last descendant, and its depth."""


class SparseAttention:
    """`spans` are those of sorted rows, less any opening that an earlier pass has computed."""

    def __init__(self, spans: Sequence[Span], device: torch.device, reloads: bool = False):
        """If it `reloads`, its lists have room for any tree of as many nodes."""
        self._device, self._reloads = device, reloads
        self._visits: dict[tuple[int | None, int], _Visits] = {}
        self.reload(spans)

    def reload(self, spans: Sequence[Span]) -> None:
        """Lists that it has on the device are written over, for a graph that reads them there."""
        self._past, self._queries = spans[0].start, sum(len(span.nodes) for span in spans)
        # No query sees a node of padding.
        size = (self._past + self._queries) // _BLOCK * _BLOCK + 2 * _BLOCK
        self._last_below, self._depths = np.full(size, -1), np.zeros(size, np.int64)
        for span in spans:
            self._last_below[span.path] = span.path[-1]
            self._depths[span.path] = np.arange(len(span.path))
        for kind, visits in self._visits.items():
            new = self._listed(self.visible_blocks(*kind))
            for listed, values in zip(chain(*visits), chain(*new), strict=True):
                listed.copy_(values)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        sizes = kernel_sizes(q.shape[1], k.shape[1], q.shape[2], v.shape[2], q.element_size())
        if (kind := (scoring.window, sizes["BLOCK"])) not in self._visits:
            self._visits[kind] = self._listed(self.visible_blocks(*kind))
        states = q.contiguous(), k.contiguous(), v.contiguous()
        output: Tensor = _Attention.apply(
            *states, scoring.sinks, scoring, self._visits[kind], sizes
        )
        return output

    def visible_blocks(self, window: int | None, block: int) -> NDArray[np.bool_]:
        """[blocks of queries, blocks of keys], from the extremes of each."""
        nodes = self._past + np.arange(self._queries)
        rows, keys = np.arange(0, len(nodes), block), np.arange(0, nodes[-1] + 1, block)
        first, last = nodes[rows, None], np.maximum.reduceat(nodes, rows)[:, None]
        some: NDArray[np.bool_] = keys <= last
        some &= first <= np.maximum.reduceat(self._last_below, keys)
        if window:
            shallowest = np.minimum.reduceat(self._depths[nodes], rows)[:, None]
            some &= shallowest - np.maximum.reduceat(self._depths, keys) < window
        return some

    def _listed(self, visible: NDArray[np.bool_]) -> _Visits:
        def sent(*arrays: Ints) -> tuple[Tensor, ...]:
            return tuple(upload(values.astype(np.int32), self._device) for values in arrays)

        keys, queries = visible.T.nonzero()
        within = np.arange(len(keys)) - np.searchsorted(keys, keys)
        shares = np.flatnonzero(within % _BLOCKS_IN_A_SHARE == 0)
        owners, blocks = keys[shares], visible.nonzero()[1]
        if self._reloads:  # the spare shares are empty
            spare = len(visible) * -(-len(visible) // _BLOCKS_IN_A_SHARE) - len(shares)
            owners, shares = np.pad(owners, (0, spare)), np.append(shares, [len(keys)] * spare)
            blocks, queries = (np.resize(listed, visible.size) for listed in (blocks, queries))
        return _Visits(
            sent(np.append(0, visible.sum(1).cumsum()), blocks),
            sent(owners, np.append(shares, len(keys)), queries),
            sent(self._last_below, self._depths),
        )


def kernel_sizes(heads: int, kv_heads: int, dim: int, v_dim: int, item: int) -> dict[str, int]:
    """What the kernels are compiled for."""
    width = max(16, 1 << (max(dim, v_dim) - 1).bit_length())
    # Products in float32 go without the tensor cores, and larger ones compile for a long time.
    block = max(16, min(_BLOCK if item == 2 else _BLOCK // 2, _BYTES_OF_A_BLOCK // (width * item)))
    sizes = {"HEADS": heads, "GROUP": heads // kv_heads, "DIM": dim, "V_DIM": v_dim}
    return sizes | {"WIDTH": width, "BLOCK": block, "num_stages": 2}


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        scoring: Scoring,
        visits: _Visits,
        sizes: dict[str, int],
    ) -> Tensor:
        from mtrl.models.kernels.sparse import attend

        queries, heads, _ = q.shape
        out = q.new_empty(queries, heads, v.shape[2])
        sums = q.new_empty(heads, queries, dtype=torch.float32)  # as logarithms
        common = *visits.tree, scoring.scale, queries, len(k) - queries, scoring.window, scoring.cap
        grid = len(visits.by_query[0]) - 1, heads
        attend[grid](q, k, v, sinks, out, sums, *visits.by_query, *common, **sizes)
        ctx.save_for_backward(q, k, v, sinks, out, sums)
        ctx.launch = visits, grid, common, sizes
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from mtrl.models.kernels.sparse import key_gradients, query_gradients

        (q, k, v, sinks, out, sums), (visits, grid, common, sizes) = ctx.saved_tensors, ctx.launch
        of_out, of_q, means = gradients[0].contiguous(), torch.empty_like(q), torch.empty_like(sums)
        of_k, of_v = (torch.zeros_like(states, dtype=torch.float32) for states in (k, v))
        query_gradients[grid](
            q, k, v, out, of_out, sums, of_q, means, *visits.by_query, *common, **sizes
        )
        key_gradients[len(visits.by_key[0]), k.shape[1]](
            q, k, v, of_out, sums, means, of_k, of_v, *visits.by_key, *common, **sizes
        )
        of_sinks = None
        if ctx.needs_input_grad[3]:
            of_sinks = -((sinks[:, None] - sums).exp() * means).sum(1)
        return of_q, of_k, of_v, of_sinks, None, None, None
