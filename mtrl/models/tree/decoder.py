"""Sampling through a prefix tree, with one KV cache across turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtrl.models.engine import Context, upload
from mtrl.models.head import finished, logits_of, scale_and_cap
from mtrl.models.memory import free_bytes
from mtrl.models.tree.attention import (
    BlockAttention,
    Kernel,
    Slot,
    TreePass,
    head_sizes,
    taking_trees,
)
from mtrl.models.tree.graphs import BUCKETS, Capture, Graphs
from mtrl.models.tree.node_pool import NodePool, Plan
from mtrl.models.tree.nodes import Ints, Span
from mtrl.models.tree.paged_attention import PagedAttention, tiles_of
from mtrl.models.tree.recurrence import Recurrence, recurrent_layers
from mtrl.models.tree.state_cache import BLANK, SCRATCH, HybridStates, StateCache

_PASS_ON_A_CPU, _PASS_ELSEWHERE = 768, 8192
_SHARE_OF_FREE_MEMORY = 0.7
_NODES_ON_A_CPU = 32_768  # a CPU gains little from a larger batch, and its memory is shared
_PADDING = np.tile([0, 0, 1], (max(BUCKETS), 1))
_LEAST_TABLE = 64, 4096


@dataclass(frozen=True)
class Decoding:
    """How a decoder works. The defaults suit a CPU."""

    paged: bool = False
    """Attend through the Triton kernel, and not block by block."""
    capture: Capture | None = None
    """With `paged`: pad passes to a few sizes, and replay each as a graph."""
    cache_bytes: float | None = None
    """The KV cache's ceiling. By default it is a share of the free memory."""


@dataclass
class Capacities:
    """Those that a decoder's caches reached. The next starts with them, and keeps its graphs."""

    nodes: int = 0
    states: int = 0


class KVCache:
    """The keys and values of every layer, by node: a shared prefix is stored once."""

    def __init__(self) -> None:
        self._stores: dict[Slot, Tensor] = {}
        self.capacity = 0

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self._stores.values())

    def grow(self, capacity: int) -> None:
        """One layer at a time, so that there never are two whole caches."""
        self.capacity = capacity
        for slot, store in self._stores.items():
            self._stores[slot] = store.new_empty(capacity, *store.shape[1:])
            self._stores[slot][: len(store)] = store

    def write(self, nodes: Tensor, slot: Slot, new: Tensor) -> Tensor:
        if slot not in self._stores:
            self._stores[slot] = new.new_empty(self.capacity, *new.shape[1:])
        return self._stores[slot].index_copy_(0, nodes, new)


class TreeDecoder:
    def __init__(self, model: Any, decoding: Decoding, reached: Capacities | None = None):
        self._body, self._head = model.base_model, model.get_output_embeddings()
        self._decoding, self._device = decoding, model.device
        self._scale, self._cap = scale_and_cap(model)
        config = model.config.get_text_config()
        heads, kv_heads, dim = head_sizes(config)
        self._group = heads // kv_heads
        narrow = torch.is_autocast_enabled(self._device.type)
        item = 2 if narrow else model.get_input_embeddings().weight.element_size()
        recurrent = len(recurrent_layers(model))
        # In some hybrids every layer is of both kinds.
        attending = config.num_hidden_layers - recurrent or recurrent
        node_bytes = 2 * attending * kv_heads * dim * item
        ceiling = partial(_ceiling, decoding.cache_bytes, node_bytes, self._device)
        # A graph does not outlive a move of the cache, and so there it moves less often.
        growth, self._reached = 3 if decoding.capture else 1.5, reached or Capacities()
        self.pool = NodePool(ceiling, growth, bool(recurrent), self._reached.nodes)
        self.cache = KVCache()
        self._hybrid: HybridStates | None = None
        if recurrent:
            states = StateCache(self._reached.states)
            self._hybrid = HybridStates(self.pool, states, self._device, decoding.paged)
        self._table = torch.zeros(0, 0, dtype=torch.int32, device=self._device)
        self._graphs: dict[object, Graphs] = {}

    def next_logits(
        self, contexts: Sequence[Context], guesses: Sequence[list[int]]
    ) -> tuple[Tensor, list[list[int]]]:
        step = self._hybrid.plan(contexts) if self._hybrid else self.pool.plan(contexts, guesses)
        if self.cache.capacity < self.pool.capacity:
            self.cache.grow(self.pool.capacity)
        if self._decoding.paged:
            self._update_table(step)
        logits = finished(logits_of(self._head, self._hidden(step)), self._scale, self._cap)
        if self._hybrid:
            self.pool.keep_states(self.pool.resting_nodes())
        return logits, [step.rows.get(c, []) for c in contexts]

    def _hidden(self, step: Plan) -> Tensor:
        """The states whose logits are wanted, in the order of their rows."""
        nodes = np.fromiter(step.query_of, np.int64, len(step.query_of))
        wanted = np.fromiter(step.logits_of, np.int64, len(step.logits_of))
        stretches = _as_table(step.stretches)
        run = self._paged_pass if self._decoding.paged else self._block_pass
        limit = _PASS_ON_A_CPU if self._device.type == "cpu" else _PASS_ELSEWHERE
        if len(nodes) <= limit:
            return run(stretches, nodes, wanted)
        size = -(-len(nodes) // -(-len(nodes) // limit))  # passes of one size
        if self._hybrid:  # a later pass goes on from these
            parents = (span.path[span.start - 1] for span in self._spans(stretches) if span.start)
            self._hybrid.kept |= {*map(int, parents), *nodes[size - 1 :: size].tolist()}
        states, places = [], []
        for start in range(0, len(nodes), size):
            places.append(np.flatnonzero(wanted // size == start // size))
            part = _cut(stretches, start, start + size)
            states.append(run(part, nodes[start : start + size], wanted[places[-1]] - start))
        return torch.cat(states)[upload(np.concatenate(places).argsort(), self._device)]

    def _spans(self, stretches: Ints) -> list[Span]:
        paths = self.pool.paths_by_row()
        return [Span(np.array(paths[row].nodes[:end]), at) for row, at, end in stretches.tolist()]

    def _block_pass(self, stretches: Ints, nodes: Ints, wanted: Ints) -> Tensor:
        spans = self._spans(stretches)
        # Relatives go side by side, so that one block fetches the keys that they share.
        order = sorted(range(len(spans)), key=lambda number: spans[number].path.tobytes())
        places = np.split(
            np.arange(len(nodes)), np.cumsum([len(s.nodes) for s in spans[:-1]], dtype=int)
        )
        queries, spans = np.concatenate([places[n] for n in order]), [spans[n] for n in order]
        nodes, wanted = nodes[queries], queries.argsort()[wanted]
        depths = np.concatenate([span.depths for span in spans])
        inputs = upload(np.stack([self.pool.tokens(nodes), depths, nodes]), self._device)
        recurrence: Recurrence | None = None
        if hybrid := self._hybrid:
            slots = hybrid.slots_for_single_steps(nodes)
            recurrence = (
                hybrid.chains(spans) if slots is None else hybrid.steps(upload(slots, self._device))
            )
        kernel = BlockAttention(spans, self._device)
        return self._forward(kernel, recurrence, inputs, upload(wanted, self._device))

    def _paged_pass(self, stretches: Ints, nodes: Ints, wanted: Ints) -> Tensor:
        count, hybrid = len(nodes), self._hybrid
        slots = hybrid.slots_for_single_steps(nodes) if hybrid else None
        chains = hybrid.chains(self._spans(stretches)) if hybrid and slots is None else None
        graphs = None if chains else self._usable_graphs()
        size = graphs.size_for(count) if graphs else None
        # Each token of padding attends to itself, in the root's slot.
        stretches = np.concatenate([stretches, _PADDING[: (size or count) - count]])
        tiles = tiles_of(stretches, size or count, self._group)
        inputs = np.zeros((7 if slots is None else 9, size or count), np.int64)
        inputs[0, :count], inputs[2, :count] = self.pool.tokens(nodes), nodes
        inputs[1], inputs[3:7, : tiles.shape[1]] = _expand(stretches)[1], tiles
        if slots is not None:
            inputs[7:, :count], inputs[7:, count:] = slots, [[BLANK], [SCRATCH]]
        rows = upload(wanted, self._device)

        def forward(sent: Tensor) -> Tensor:
            """A graph's shapes are fixed, so it takes every tile and gives every row."""
            kernel = PagedAttention(self._table, sent[3:7, : size or tiles.shape[1]])
            recurrence = chains or (hybrid.steps(sent[7:]) if hybrid else None)
            return self._forward(kernel, recurrence, sent, None if size else rows)

        if graphs and size:
            return graphs.run(forward, inputs).index_select(0, rows)
        return forward(upload(inputs, self._device))

    def _usable_graphs(self) -> Graphs | None:
        """They hold the addresses of the caches and the table, which move when they grow."""
        nodes, states = self.cache.capacity, self._hybrid.cache.capacity if self._hybrid else 0
        sizes = nodes, states, self._table.shape
        if self._decoding.capture and sizes not in self._graphs:
            self._reached.nodes, self._reached.states = nodes, states
            self._graphs = {sizes: Graphs(self._decoding.capture, self._device)}
        return self._graphs.get(sizes)

    def _forward(
        self, kernel: Kernel, recurrence: Recurrence | None, inputs: Tensor, wanted: Tensor | None
    ) -> Tensor:
        """The first rows of `inputs` are the queries' tokens, depths and nodes."""
        tree_pass = TreePass(kernel, partial(self.cache.write, inputs[2]))
        tree_pass.recurrence = recurrence
        with taking_trees(self._body):
            return tree_pass.run(self._body, inputs[0], inputs[1], wanted)

    def _update_table(self, step: Plan) -> None:
        """The device keeps each episode's nodes, and is sent only the new ones."""
        rows, depths = _expand(_as_table(step.changed))
        needed, old = (self.pool.table_rows, int(depths.max()) + 1), self._table
        if needed[0] > old.shape[0] or needed[1] > old.shape[1]:
            sizes = zip(needed, old.shape, _LEAST_TABLE, strict=True)
            shape = [has if n <= has else max(2 * n, least) for n, has, least in sizes]
            self._table = old.new_zeros(shape)
            self._table[: old.shape[0], : old.shape[1]] = old
        places = rows * self._table.shape[1] + depths
        sent = upload(np.array([places, np.fromiter(step.changed_nodes, np.int64)]), self._device)
        self._table.view(-1).index_copy_(0, sent[0], sent[1].int())


def _ceiling(given: float | None, node_bytes: int, device: torch.device, nodes: int) -> int:
    """The most nodes, now that there are so many. Other samplers may have grown meanwhile."""
    most = int(_SHARE_OF_FREE_MEMORY * (free_bytes(device) // node_bytes + nodes))
    most = min(most, _NODES_ON_A_CPU) if device.type == "cpu" else most
    return max(1, int(given // node_bytes) if given else most)


def _expand(stretches: Ints) -> tuple[Ints, Ints]:
    """From [stretches, (row, depth, end)] to the row and the depth of each of their nodes."""
    rows, starts, ends = stretches.T
    lengths = ends - starts
    if lengths.max() == 1:
        return rows, starts
    shift = np.repeat(ends - np.cumsum(lengths), lengths)
    return np.repeat(rows, lengths), np.arange(len(shift)) + shift


def _as_table(stretches: list[int]) -> Ints:
    return np.fromiter(stretches, np.int64, len(stretches)).reshape(-1, 3)


def _cut(stretches: Ints, first: int, stop: int) -> Ints:
    """The stretches of the queries from `first` up to `stop`."""
    rows, starts, ends = stretches.T
    shift = ends - np.cumsum(ends - starts)  # from a query's number to its depth
    starts, ends = np.maximum(starts, first + shift), np.minimum(ends, stop + shift)
    cut: Ints = np.stack([rows, starts, ends], 1)[starts < ends]
    return cut
