"""The fast engine: each distinct prefix goes through the model once."""

from collections.abc import Container, Iterator, Sequence
from itertools import count, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mtrl.models.attention import KVCache, TreePass, plan
from mtrl.models.engine import log_probabilities
from mtrl.models.tree import Block, Ints, PrefixTree, Span, shared_length
from mtrl.rollouts.sampler import Context
from mtrl.types import Row

LOGITS_PER_CHUNK = 1 << 23
_PREFILL_TOKENS = 1024


class TreeEngine:
    def __init__(self, model: Any):
        self._model = model

    def decoder(self) -> "TreeDecoder":
        return TreeDecoder(self._model)

    def score(
        self, rows: Sequence[Row], temperature: float, max_tokens: int
    ) -> Iterator[tuple[list[Row], Tensor, int]]:
        for batch in _micro_batches(rows, max_tokens):
            hidden, nodes = self._run(batch)
            # Each row keeps its own entry for a shared token: clipping depends on its advantage.
            tokens = [row.ids[position] for row in batch for position in row.positions]
            distinct, inverse = np.unique(np.stack([nodes, tokens], 1), axis=0, return_inverse=True)
            parents, targets = torch.from_numpy(distinct).to(hidden.device).T
            logprobs = self._pick(hidden.index_select(0, parents), targets, temperature)
            by_row = torch.from_numpy(inverse).to(hidden.device)
            yield batch, logprobs.index_select(0, by_row), len(hidden)

    def states(
        self, rows: Sequence[Row], max_tokens: int
    ) -> Iterator[tuple[list[Row], Tensor, int]]:
        for batch in _micro_batches(rows, max_tokens):
            hidden, nodes = self._run(batch)
            parents = torch.from_numpy(nodes).to(hidden.device)
            yield batch, hidden.index_select(0, parents), len(hidden)

    def _run(self, rows: Sequence[Row]) -> tuple[Tensor, Ints]:
        """The hidden state of every node, and the parent node of each trained token."""
        tree, device = PrefixTree(), self._model.device
        spans = [tree.insert(row.ids[:-1]) for row in rows]  # a last token predicts nothing
        hidden = TreePass(tree, plan(spans, device), device).run(self._model.base_model)
        pairs = zip(rows, spans, strict=True)
        return hidden, np.concatenate([s.path[np.array(row.positions) - 1] for row, s in pairs])

    def _pick(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """The targets' log-probs. Logits exist a chunk at a time, in the backward pass too."""
        head = self._model.get_output_embeddings()

        def chunk(states: Tensor, tokens: Tensor) -> Tensor:
            return log_probabilities(head(states), temperature).gather(1, tokens[:, None])[:, 0]

        size = max(1, LOGITS_PER_CHUNK // head.out_features)
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(chunk, *pair, use_reentrant=False) for pair in chunks])


class TreeDecoder:
    def __init__(self, model: Any):
        self._model, self._tree, self._cache = model, PrefixTree(), KVCache()
        self._paths: dict[Context, Ints] = {}

    def next_logits(
        self, contexts: Sequence[Context], guesses: Sequence[list[int]]
    ) -> tuple[Tensor, list[list[int]]]:
        spans: list[Span] = []
        offset_of: dict[int, int] = {}  # node -> its row among this call's hidden states
        row_of: dict[int, int] = {}  # node -> its row among the logits
        rows = []
        for context, guess in zip(contexts, guesses, strict=True):
            span = self._tree.insert(context.ids + guess, self._paths.get(context))
            self._paths[context] = span.path[: len(context.ids)]
            # The cache holds no logits, so a cached node runs again if its logits are wanted.
            tip = len(context.ids) - 1
            for missing in _without(Span(span.path, min(span.start, tip)), offset_of):
                spans.append(missing)
                offset_of.update(zip(missing.nodes.tolist(), count(len(offset_of))))
            rows.append([row_of.setdefault(n, len(row_of)) for n in span.path[tip:].tolist()])

        device = self._model.device
        hidden = [
            TreePass(self._tree, blocks, device, self._cache).run(self._model.base_model)
            for blocks in _passes(plan(spans, device))
        ]
        wanted = torch.cat(hidden)[[offset_of[node] for node in row_of]]
        return self._model.get_output_embeddings()(wanted), rows


def _without(span: Span, planned: Container[int]) -> list[Span]:
    """The stretches of `span` whose nodes are not yet planned."""
    stretches, start = [], span.start
    for skip, nodes in groupby(span.nodes.tolist(), key=planned.__contains__):
        end = start + len(list(nodes))
        if not skip:
            stretches.append(Span(span.path[:end], start))
        start = end
    return stretches


def _passes(blocks: Sequence[Block]) -> Iterator[list[Block]]:
    batch: list[Block] = []
    queries = 0
    for block in blocks:
        if batch and queries + block.queries > _PREFILL_TOKENS:
            yield batch
            batch, queries = [], 0
        batch.append(block)
        queries += block.queries
    yield batch


def _micro_batches(rows: Sequence[Row], max_tokens: int) -> Iterator[list[Row]]:
    """Runs of rows whose tree has at most `max_tokens` nodes. A longer row goes alone."""
    batch: list[Row] = []
    nodes = 0
    # In sorted order, a row shares its longest prefix with the row before it.
    for row in sorted(rows, key=lambda row: row.ids):
        new = len(row.ids) - (shared_length(batch[-1].ids, row.ids) if batch else 0)
        if batch and new and nodes + new > max_tokens:
            yield batch
            batch, nodes, new = [], 0, len(row.ids)
        batch.append(row)
        nodes += new
    if batch:
        yield batch
