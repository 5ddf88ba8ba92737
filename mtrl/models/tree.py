"""A prefix tree of tokens, and its division into blocks of attention.

Inserting [1,2,3,4], [1,2,3,5] and [1,2,6] makes six nodes, numbered as they arrive. The third
sequence's path is [0,1,5], and its span is that path's one new node. A node attends to the path
that leads to it, and its position is its depth.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
ROOT = -1
_MAX_BLOCK_QUERIES = 96
_GATHER_COST = 10  # fetching a key costs about as much as scoring it against this many queries


@dataclass(frozen=True)
class Span:
    """The nodes `path[start:]`, which go through the model; the rest of `path` is their past."""

    path: Ints
    start: int

    @property
    def nodes(self) -> Ints:
        return self.path[self.start :]

    @property
    def depths(self) -> Ints:
        return np.arange(self.start, len(self.path))


class PrefixTree:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._child: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def insert(self, ids: Sequence[int], known: Ints | None = None) -> Span:
        """Add `ids`, whose first tokens may be known to follow a path. Return the new nodes."""
        known = np.empty(0, np.int64) if known is None else known
        size_before = len(self)
        node = int(known[-1]) if len(known) else ROOT
        added = []
        for token in ids[len(known) :]:
            node = self._child.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
            added.append(node)
        path = np.concatenate([known, np.array(added, np.int64)])
        return Span(path, start=len(path) - (len(self) - size_before))

    def keep_only(self, nodes: Ints) -> None:
        """`nodes` are whole paths, in ascending order. They are numbered anew from 0."""
        number = {old: new for new, old in enumerate(nodes.tolist())}
        self.tokens = [self.tokens[old] for old in number]
        self._child = {
            (number.get(parent, ROOT), token): number[child]
            for (parent, token), child in self._child.items()
            if child in number
        }


@dataclass(frozen=True)
class Block:
    """Spans that share one attention call, over the union of their paths."""

    spans: tuple[Span, ...]
    keys: Ints
    queries: int

    @property
    def cost(self) -> int:
        return (self.queries + _GATHER_COST) * len(self.keys)

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        """[queries, keys]: whether the key is the query or its ancestor, within the window."""
        rows = []
        for span in self.spans:
            key_depths = np.full(len(self.keys), len(span.path))  # off the path: too deep to see
            key_depths[np.searchsorted(self.keys, span.path)] = np.arange(len(span.path))
            distance = span.depths[:, None] - key_depths
            rows.append((distance >= 0) & (distance < (window or len(span.path))))
        return np.concatenate(rows)


def blocks_of(spans: Iterable[Span], call_cost: int) -> list[Block]:
    """Group spans, in order. A merge must waste fewer query-key pairs than `call_cost`."""
    blocks: list[Block] = []
    for span in spans:
        for start in range(span.start, len(span.path), _MAX_BLOCK_QUERIES):
            piece = Span(span.path[: start + _MAX_BLOCK_QUERIES], start)
            block = Block((piece,), piece.path, len(piece.nodes))
            if blocks and (queries := blocks[-1].queries + block.queries) <= _MAX_BLOCK_QUERIES:
                last = blocks[-1]
                merged = Block((*last.spans, piece), np.union1d(last.keys, block.keys), queries)
                if merged.cost <= last.cost + block.cost + call_cost:
                    blocks[-1] = merged
                    continue
            blocks.append(block)
    return blocks


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
