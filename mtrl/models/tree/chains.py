"""A pass's nodes as *chains*, which a recurrent layer can read in order.

A chain is a run of rows, each the child of the one before. It ends where the tree branches, or
where a state is wanted. States are numbered: first those that the pass starts from, and then the
one after each chain. A scan takes a chain in *chunks* of a few rows, each as matrix products.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mtrl.models.engine import upload
from mtrl.models.tree.nodes import ROOT, Ints, Span, in_pieces

_MOST_CHAINS, _MOST_LEVELS = 48, 8
_CHUNK_SIZES = 2, 4, 8, 16, 32
_CHUNK_COST, _LEVEL_COST = 8, 32  # in rows


@dataclass(frozen=True)
class ByChain:
    """For a kernel, whose programs each take a chain."""

    chunks: Tensor
    """[chunks, (first row, rows)]"""
    levels: Sequence[Tensor]
    """Each is [chains, (first chunk, chunks, state before, state after)], and follows the last."""
    states: int
    wanted: Tensor
    """The states after the `ends`."""


@dataclass(frozen=True)
class ByChunk:
    """For plain torch, which takes all the chunks of a level as one batch."""

    rows: Tensor
    """[chunks, size], level by level."""
    is_real: Tensor
    """The same, with False for padding."""
    places: Tensor
    """Where in `rows` each row is."""
    sources: Sequence[Tensor]
    """For each level: which of the last level's states each of its chunks starts from."""
    wanted: Sequence[Tensor]
    """For each level: its chunks that one of the `ends` closes."""
    order: Tensor
    """From those to the order of the `ends`."""


class Chains:
    def __init__(self, spans: Sequence[Span], kept: Collection[int], device: torch.device):
        nodes = np.concatenate([span.nodes for span in spans])
        parents = np.concatenate([np.r_[ROOT, span.path][span.start : -1] for span in spans])
        row_of = np.full(max(nodes.max(), parents.max()) + 2, -1)  # the last entry is the root's
        row_of[nodes] = rows = np.arange(len(nodes))
        self._parent_rows, self._device = row_of[parents], device
        self._enters = self._parent_rows < 0
        starts, self._start_of = np.unique(parents[self._enters], return_inverse=True)
        self._end_rows = np.flatnonzero(np.isin(nodes, list(kept)))
        self.starts: list[int] = starts.tolist()
        """The nodes before the pass whose states it needs."""
        self.ends: list[int] = nodes[self._end_rows].tolist()
        """The `kept` nodes that are in the pass."""

        begins = np.append(self._enters | (self._parent_rows != rows - 1), True)
        begins[self._parent_rows[begins[:-1]] + 1] = begins[self._end_rows + 1] = True
        edges, chain_of = np.flatnonzero(begins), np.cumsum(begins) - 1
        self._firsts, self._lengths = edges[:-1], np.diff(edges)
        self._sources = len(starts) + chain_of[self._parent_rows[self._firsts]]
        self._sources[self._enters[self._firsts]] = self._start_of
        self._wanted = len(starts) + chain_of[self._end_rows]
        self._by_depth = np.concatenate([span.depths for span in spans])[self._firsts].argsort()
        self._taps: dict[int, tuple[Tensor, Tensor]] = {}
        self._by_chain: dict[int, ByChain] = {}

    def taps(self, width: int) -> tuple[Tensor, Tensor]:
        """What a convolution reads: [width, rows], and for the `ends`' states [ends, width - 1].

        They index its inputs: the last `width - 1` of each of the `starts`, and then the pass's.
        """
        if width not in self._taps:
            earlier = len(self.starts) * (width - 1)
            up = np.r_[np.arange(earlier) - 1, earlier + self._parent_rows]
            up[earlier:][self._enters] = (self._start_of + 1) * (width - 1) - 1
            taps = np.tile(np.arange(earlier, len(up)), (width, 1))
            for tap in range(width - 1, 0, -1):
                taps[tap - 1] = up[taps[tap]]
            self._taps[width] = self._sent(taps), self._sent(taps[1:, self._end_rows].T)
        return self._taps[width]

    def by_chain(self, size: int) -> ByChain:
        if size not in self._by_chain:
            chunks, table, widths = self._for_a_kernel(size)
            states, wanted = len(self.starts) + len(table), self._sent(self._wanted)
            levels = self._by_level(table, widths)
            self._by_chain[size] = ByChain(self._sent(chunks), levels, states, wanted)
        return self._by_chain[size]

    @cached_property
    def by_chunk(self) -> ByChunk:
        size = min(_CHUNK_SIZES, key=self._cost)
        counts = -(-self._lengths // size)
        chains, offsets, lengths = in_pieces(self._lengths, size)
        firsts = self._firsts[chains] + offsets
        levels = self._levels(counts)[chains] + offsets // size
        order, widths = levels.argsort(kind="stable"), np.bincount(levels)
        place = order.argsort() - (np.cumsum(widths) - widths)[levels]  # within its level
        lasts = np.cumsum(counts) - 1
        place_of_state = np.r_[np.arange(len(self.starts)), place[lasts]]
        sources = np.where(offsets > 0, np.roll(place, 1), place_of_state[self._sources[chains]])
        is_real = np.arange(size) < lengths[order, None]
        rows = firsts[order, None] + np.arange(size) * is_real
        wanted = lasts[self._wanted - len(self.starts)]
        in_turn = levels[wanted].argsort()
        return ByChunk(
            self._sent(rows),
            self._sent(is_real),
            self._sent(np.flatnonzero(is_real)[rows[is_real].argsort()]),
            self._by_level(sources[order], widths),
            self._by_level(place[wanted[in_turn]], np.bincount(levels[wanted], None, len(widths))),
            self._sent(in_turn.argsort()),
        )

    def _for_a_kernel(self, size: int) -> tuple[Ints, Ints, Ints]:
        """The chunks, the chains level by level, and how many each level has."""
        counts = -(-self._lengths // size)
        chains, offsets, lengths = in_pieces(self._lengths, size)
        chunks, levels = np.stack([self._firsts[chains] + offsets, lengths], 1), self._chain_levels
        after = len(self.starts) + np.arange(len(counts))
        table = np.stack([np.cumsum(counts) - counts, counts, self._sources, after], 1)
        return chunks, table[levels.argsort()], np.bincount(levels)

    @cached_property
    def _chain_levels(self) -> Ints:
        return self._levels(np.ones_like(self._lengths))

    def _cost(self, size: int) -> int:
        counts = -(-self._lengths // size)
        levels = (self._levels(counts) + counts).max()
        return int(counts.sum() * (size + _CHUNK_COST) + levels * _LEVEL_COST)

    def _levels(self, steps: Ints) -> Ints:
        """When each chain can begin, if each takes so many steps."""
        starts = len(self.starts)
        done = np.r_[np.zeros(starts, np.int64), steps]
        for chain in self._by_depth:
            done[starts + chain] += done[self._sources[chain]]
        levels: Ints = done[starts:] - steps
        return levels

    def _by_level(self, values: Ints, counts: Ints) -> Sequence[Tensor]:
        return torch.split(self._sent(values), counts.tolist())

    def _sent(self, values: np.ndarray) -> Tensor:
        return upload(np.ascontiguousarray(values), self._device)


class PaddedChains(Chains):
    """For a CUDA graph: with empty chunks and chains, all trees of a size have the same shapes."""

    def __init__(self, spans: Sequence[Span], device: torch.device):
        super().__init__(spans, (), device)
        self.fits = len(self._lengths) <= _MOST_CHAINS and self._chain_levels.max() < _MOST_LEVELS

    def reload(self, other: "PaddedChains") -> None:
        """Write that tree over what this one has on the device."""
        for width, (taps, _) in self._taps.items():
            taps.copy_(other.taps(width)[0])
        for size, plan in self._by_chain.items():
            new = other.by_chain(size)
            for mine, theirs in zip(
                (plan.chunks, *plan.levels), (new.chunks, *new.levels), strict=True
            ):
                mine.copy_(theirs)

    def by_chain(self, size: int) -> ByChain:
        return replace(super().by_chain(size), states=1 + _MOST_CHAINS)

    def _for_a_kernel(self, size: int) -> tuple[Ints, Ints, Ints]:
        chunks, table, widths = super()._for_a_kernel(size)
        spare = len(self._parent_rows) // size + _MOST_CHAINS - len(chunks)
        padded = np.zeros((_MOST_LEVELS, _MOST_CHAINS, 4), np.int64)
        padded[: len(widths)][np.arange(_MOST_CHAINS) < widths[:, None]] = table
        widths = np.full(_MOST_LEVELS, _MOST_CHAINS)
        return np.pad(chunks, ((0, spare), (0, 0))), padded.reshape(-1, 4), widths
