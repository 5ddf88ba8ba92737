"""A prefix tree of tokens, and its division into passes of bounded size.

Inserting [1,2,3,4], [1,2,3,5] and [1,2,6] makes six nodes, numbered as they arrive. The third
sequence's path is [0,1,5], and its span is that path's one new node. A node attends to the path
that leads to it, and its position is its depth.

A subtree that fits the size is one pass. If it does not fit, the prefix that all its rows share
becomes a *trunk*: a pass whose graph stays in memory while the passes that continue it are run.
So no prefix is computed twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np
from numpy.typing import NDArray

from mtrl.rows import Row

Ints = NDArray[np.int64]
ROOT = -1
_SLACK = 1.2  # for subtrees that do not pack evenly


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
class Trunk:
    length: int
    """From the start of its rows, so with any trunks before it."""
    rows: list[Row]
    parts: "list[Trunk | list[Row]]"


def divide(rows: Sequence[Row], max_tokens: int, pass_cost: int) -> list[Trunk | list[Row]]:
    """Each row is in one list of rows. A row that is too long for any pass goes alone.

    A pass of its own takes as long as `pass_cost` tokens, so fewer are computed again instead.
    """
    tree = _SortedRows(rows)
    if (nodes := sum(tree.new)) > max_tokens:  # as many passes, but of one size, take less memory
        max_tokens = min(max_tokens, int(_SLACK * nodes / ceil(nodes / max_tokens)))
    return tree.divide(range(len(rows)), 0, max_tokens, pass_cost) if rows else []


def plain_batches(rows: Sequence[Row], max_tokens: int) -> list[list[Row]]:
    """Passes with no trunks, which therefore can run in any order and anywhere."""
    tree, batches, nodes = _SortedRows(rows), list[list[Row]](), 0
    for row, length, new in zip(tree.rows, tree.lengths, tree.new, strict=True):
        if not batches or (new and nodes + new > max_tokens):
            batches.append([])
            nodes = length - new
        batches[-1].append(row)
        nodes += new
    return batches


def even_share(rows: Sequence[Row], number: int, shares: int) -> list[Row]:
    """One of `shares` parts of about equally many nodes, which keep related rows together."""
    tree, share, before = _SortedRows(rows), [], 0
    total = sum(tree.new)
    for row, new in zip(tree.rows, tree.new, strict=True):
        if min((2 * before + new) * shares // (2 * total), shares - 1) == number:
            share.append(row)
        before += new
    return share


class _SortedRows:
    """In sorted order a subtree is a range, and a row shares the most with the one before it."""

    def __init__(self, rows: Sequence[Row]):
        self.rows = sorted(rows, key=lambda row: row.ids[:-1])
        inputs = [row.ids[:-1] for row in self.rows]  # a last token predicts nothing
        self.lengths = list(map(len, inputs))
        self._shared = [shared_length(*pair) for pair in pairwise([[], *inputs])]
        self.new = [n - shared for n, shared in zip(self.lengths, self._shared, strict=True)]

    def divide(
        self, subtree: range, start: int, max_tokens: int, pass_cost: int
    ) -> list[Trunk | list[Row]]:
        """The first `start` tokens of its rows are in trunks already."""
        if self._is_one_pass(subtree, start, max_tokens):
            return [self._take([subtree])]
        fork = min(self._shared[row] for row in subtree[1:])
        repeats = self._nodes(subtree, fork) // max(_room(start, max_tokens) - (fork - start), 1)
        if (fork - start) * max(repeats, 1) >= pass_cost:
            below = self.divide(subtree, fork, max_tokens, pass_cost)
            return [Trunk(fork, self._take([subtree]), below)]

        edges = [subtree.start, *(n for n in subtree[1:] if self._shared[n] == fork), subtree.stop]
        parts, bins, free = list[Trunk | list[Row]](), list[list[range]](), list[int]()
        for child in (range(*pair) for pair in pairwise(edges)):
            if not self._is_one_pass(child, start, max_tokens):
                parts += self.divide(child, start, max_tokens, pass_cost)
                continue
            nodes = self._nodes(child, fork)
            at = next((n for n, room in enumerate(free) if nodes <= max(room, 0)), len(bins))
            if at == len(bins):
                bins.append([])
                free.append(_room(start, max_tokens) - (fork - start))
            bins[at].append(child)
            free[at] -= nodes
        return parts + [self._take(children) for children in bins]

    def _is_one_pass(self, subtree: range, start: int, max_tokens: int) -> bool:
        longest = max(self.lengths[row] for row in subtree) - start
        return self._nodes(subtree, start) <= max(longest, _room(start, max_tokens))

    def _nodes(self, subtree: range, start: int) -> int:
        return self.lengths[subtree[0]] - start + sum(self.new[row] for row in subtree[1:])

    def _take(self, subtrees: Sequence[range]) -> list[Row]:
        return [self.rows[row] for subtree in subtrees for row in subtree]


def _room(held: int, max_tokens: int) -> int:
    """Trunks count against the limit, but leave enough for a pass to be worth its while."""
    return max(max_tokens - held, max_tokens // 3)


def in_pieces(lengths: Ints, size: int) -> tuple[Ints, Ints, Ints]:
    """Cut runs of those lengths to a size: each piece's run, its offset there, and its length."""
    counts = -(-lengths // size)
    runs = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]) * size
    return runs, offsets, np.minimum(lengths[runs] - offsets, size)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
