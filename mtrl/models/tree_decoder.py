"""Sampling through a prefix tree, with one KV cache that lasts across turns."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import count, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtrl.models.attention import Slot, TreePass, taking_trees
from mtrl.models.block_attention import BlockAttention, plan
from mtrl.models.tree import Block, Ints, PrefixTree, Span
from mtrl.rollouts.sampler import Context

_PREFILL_ON_A_CPU, _PREFILL_ELSEWHERE = 768, 8192
_LEAST_CAPACITY = 2048
_GROWTH = 1.5


class KVCache:
    """The keys and values of every layer, by node: a shared prefix is stored once."""

    def __init__(self) -> None:
        self._stores: dict[Slot, Tensor] = {}
        self.capacity = 0

    def reserve(self, kept: Tensor, capacity: int) -> None:
        """Keep only those nodes, which are numbered anew from 0."""
        self.capacity = capacity
        for slot, store in self._stores.items():
            self._stores[slot] = store.new_empty(capacity, *store.shape[1:])
            torch.index_select(store, 0, kept, out=self._stores[slot][: len(kept)])

    def write(self, nodes: Tensor, slot: Slot, new: Tensor) -> Tensor:
        if slot not in self._stores:
            self._stores[slot] = new.new_empty(self.capacity, *new.shape[1:])
        return self._stores[slot].index_copy_(0, nodes, new)


class TreeDecoder:
    def __init__(self, model: Any):
        self._model, self._tree, self._cache = model, PrefixTree(), KVCache()
        self._paths: dict[Context, Ints] = {}

    def next_logits(
        self, contexts: Sequence[Context], guesses: Sequence[list[int]]
    ) -> tuple[Tensor, list[list[int]]]:
        cached = len(self._tree)
        inserted = [
            self._tree.insert(context.ids + guess, self._paths.get(context))
            for context, guess in zip(contexts, guesses, strict=True)
        ]
        self._paths |= {c: span.path for c, span in zip(contexts, inserted, strict=True)}
        if len(self._tree) > self._cache.capacity:
            self._make_room(cached)

        spans: list[Span] = []
        offset_of: dict[int, int] = {}  # node -> its row among this call's hidden states
        row_of: dict[int, int] = {}  # node -> its row among the logits
        rows = []
        for context, span in zip(contexts, inserted, strict=True):
            path, tip = self._paths[context], len(context.ids) - 1
            self._paths[context] = path[: tip + 1]
            # The cache holds no logits, so a cached node runs again if its logits are wanted.
            for missing in _without(Span(path, min(span.start, tip)), offset_of):
                spans.append(missing)
                offset_of.update(zip(missing.nodes.tolist(), count(len(offset_of))))
            rows.append([row_of.setdefault(n, len(row_of)) for n in path[tip:].tolist()])

        wanted = self._hidden(spans)[[offset_of[node] for node in row_of]]
        return self._model.get_output_embeddings()(wanted), rows

    def _make_room(self, cached: int) -> None:
        """Forget ended episodes and wrong guesses. The first `cached` nodes are in the cache."""
        self._paths = {context: path for context, path in self._paths.items() if context.in_use}
        kept = np.unique(np.concatenate(list(self._paths.values())))
        self._tree.keep_only(kept)
        self._paths = {c: np.searchsorted(kept, path) for c, path in self._paths.items()}
        stored = torch.from_numpy(kept[kept < cached]).to(self._model.device)
        self._cache.reserve(stored, max(_LEAST_CAPACITY, int(_GROWTH * len(kept))))

    def _hidden(self, spans: Sequence[Span]) -> Tensor:
        body, device, hidden = self._model.base_model, self._model.device, []
        limit = _PREFILL_ON_A_CPU if device.type == "cpu" else _PREFILL_ELSEWHERE
        with taking_trees(body):
            for blocks in _passes(plan(spans, device), limit):
                own = [span for block in blocks for span in block.spans]
                nodes = torch.from_numpy(np.concatenate([span.nodes for span in own])).to(device)
                kernel, cache = BlockAttention(blocks, device), partial(self._cache.write, nodes)
                hidden.append(TreePass(self._tree, own, kernel, cache).run(body, device))
        return torch.cat(hidden)


def _without(span: Span, planned: Container[int]) -> list[Span]:
    """The stretches of `span` whose nodes are not yet planned."""
    stretches, start = [], span.start
    for skip, nodes in groupby(span.nodes.tolist(), key=planned.__contains__):
        end = start + len(list(nodes))
        if not skip:
            stretches.append(Span(span.path[:end], start))
        start = end
    return stretches


def _passes(blocks: Sequence[Block], max_tokens: int) -> Iterator[list[Block]]:
    batch: list[Block] = []
    queries = 0
    for block in blocks:
        if batch and queries + block.queries > max_tokens:
            yield batch
            batch, queries = [], 0
        batch.append(block)
        queries += block.queries
    yield batch
