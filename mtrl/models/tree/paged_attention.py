"""Attention over the KV cache for a whole decoding step, in one call of a Triton kernel.

A row of the table lists an episode's nodes by depth, so a query at depth d attends to the first
d + 1 entries of its row. A *tile* is a few consecutive queries of one row. One program takes a
tile with all the query heads of one key-value head, and so reads each key once. Where that leaves
too few programs for the GPU, the keys are split between several, whose results are combined.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from mtrl.models.tree.attention import Scoring
from mtrl.models.tree.nodes import Ints, in_pieces

_PROGRAMS_PER_PROCESSOR = 4
_MAX_SPLITS = 16
_FEW_QUERIES = 512
_NO_WINDOW = 1 << 30


def tiles_of(spans: Ints, queries: int, group: int) -> Ints:
    """From [spans, (row, depth, end)] to [(row, depth, count, first query), tiles]."""
    rows, starts, ends = spans.T
    lengths, size = ends - starts, _tile_rows(queries, group) // group
    if len(spans) == queries:  # pure decoding
        return np.array([rows, starts, lengths, np.arange(queries)])
    span, within, count = in_pieces(lengths, size)
    first = (np.cumsum(lengths) - lengths)[span] + within
    return np.stack([rows[span], starts[span] + within, count, first])


@cache
def _programs(device: torch.device) -> int:
    """Enough to keep a GPU busy. Triton's interpreter runs one at a time."""
    if device.type != "cuda":
        return _PROGRAMS_PER_PROCESSOR
    processors: int = torch.cuda.get_device_properties(device).multi_processor_count
    return _PROGRAMS_PER_PROCESSOR * processors


def _tile_rows(queries: int, group: int) -> int:
    return max(16 if queries <= _FEW_QUERIES else 64, 1 << (group - 1).bit_length())


class PagedAttention:
    """`tiles` are as `tiles_of` gives them, and may go on with tiles that have no queries."""

    def __init__(self, table: Tensor, tiles: Tensor):
        self._table, self._tiles = table, tiles

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        from mtrl.models.kernels.paged import attend_tiles, combine_splits

        (queries, heads, dim), kv_heads = q.shape, k.shape[1]
        if v.shape != k.shape:
            raise NotImplementedError("its keys and values differ in size")
        if q.stride()[1:] != (dim, 1):
            q = q.contiguous()
        splits = min(_MAX_SPLITS, max(1, _programs(q.device) // (queries * kv_heads)))
        parts = sums = out = q.new_empty(queries, heads, dim)
        if splits > 1:
            parts = q.new_empty(queries, heads, splits, dim, dtype=torch.float32)
            sums = q.new_empty(queries, heads, splits, dtype=torch.float32)
        sizes = kernel_sizes(queries, heads, kv_heads, dim, q.element_size())
        attend_tiles[self._tiles.shape[1], kv_heads, splits](
            *(q, k, v, self._table, self._tiles, parts, sums, scoring.sinks),
            *(scoring.scale, scoring.window or _NO_WINDOW, q.stride(0), self._table.stride(0)),
            self._tiles.stride(0),
            SPLIT=splits > 1,
            CAP=scoring.cap,
            **sizes,
        )
        if splits > 1:
            combine_splits[(queries * heads,)](
                parts, sums, out, splits, DIM=dim, BLOCK_D=sizes["BLOCK_D"], BLOCK_S=_MAX_SPLITS
            )
        return out


def kernel_sizes(queries: int, heads: int, kv_heads: int, dim: int, item: int) -> dict[str, int]:
    """What `attend_tiles` is compiled for. A model needs three versions of it at most."""
    width = max(16, 1 << (dim - 1).bit_length())
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "DIM": dim,
        "BLOCK_D": width,
        "BLOCK_M": _tile_rows(queries, heads // kv_heads),
        "BLOCK_N": max(16, min(64, 16384 // (width * item))),  # to fit in shared memory
    }
