"""A prefix tree of tokens, and its division into blocks of attention.

Inserting [1,2,3,4], [1,2,3,5] and [1,2,6] makes six nodes, numbered as they arrive. The third
sequence's path is [0,1,5], and its span is that path's one new node. A node attends to the path
that leads to it, and its position is its depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
ROOT = -1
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


@dataclass(frozen=True)
class Block:
    """Spans that share one attention call, over the union of their paths."""

    spans: tuple[Span, ...]
    keys: Ints
    queries: int

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        """[queries, keys]: whether the key is the query or its ancestor, within the window."""
        column_of = np.empty(self.keys.max() + 1, np.int64)
        column_of[self.keys] = np.arange(len(self.keys))
        rows = []
        for span in self.spans:
            key_depths = np.full(len(self.keys), len(span.path))  # off the path: too deep to see
            key_depths[column_of[span.path]] = np.arange(len(span.path))
            distance = span.depths[:, None] - key_depths
            rows.append((distance >= 0) & (distance < (window or len(span.path))))
        return np.concatenate(rows)


def blocks_of(spans: Sequence[Span], call_cost: int, max_queries: int = 96) -> list[Block]:
    """Group spans, in order. A merge must waste fewer query-key pairs than `call_cost`."""
    blocks: list[Block] = []
    block_of = np.full(max(span.path.max() for span in spans) + 1, -1)  # the last that has the key
    for span in spans:
        for start in range(span.start, len(span.path), max_queries):
            piece = Span(span.path[: start + max_queries], start)
            block = Block((piece,), piece.path, len(piece.nodes))
            if blocks and (queries := blocks[-1].queries + block.queries) <= max_queries:
                last, more = blocks[-1], piece.path[block_of[piece.path] != len(blocks) - 1]
                merged = Block((*last.spans, piece), np.concatenate([last.keys, more]), queries)
                if _cost(merged) <= _cost(last) + _cost(block) + call_cost:
                    block = merged
                    blocks.pop()
            block_of[piece.path] = len(blocks)
            blocks.append(block)
    return blocks


def _cost(block: Block) -> int:
    return (block.queries + _GATHER_COST) * len(block.keys)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
