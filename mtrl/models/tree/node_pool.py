"""Which tree node has which slot of the KV cache, and what each decoding step must compute.

A node is a token after a prefix, and its number is its slot. A step's work here follows the tokens
that are new, and not the length of the episodes.

The slots have a ceiling. There, idle episodes give theirs up first, and then the youngest. Those
wait, and are computed again once there is room. The oldest is always served.

Recurrent layers can go on only from a node whose state was kept: the tip of a path, or the fork at
which its prompt left the others. Any cached nodes after that are computed again.
"""

import logging
from array import array
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from mtrl.models.engine import Context
from mtrl.models.tree.nodes import Ints

_log = logging.getLogger("mtrl")
ROOT = 0
"""Its slot holds no token, and so padding may write there. Row 0 of the table is padding's too."""
_TOKEN_BITS = 24
_FREE = -1
_LEAST_CAPACITY = 2048
_HEADROOM = 16  # slots that a newcomer must leave for each running episode


@dataclass(slots=True, eq=False)
class Path:
    """A context's nodes from the root on, and after them those of its latest guess."""

    row: int
    """Its row in the device's table of nodes."""
    nodes: "array[int]" = field(default_factory=lambda: array("q"))
    known: int = 0
    """The nodes that are the context's own."""
    fork: int = ROOT
    """With recurrent layers: the last node of its prompt that was there before it."""


@dataclass(slots=True)
class Plan:
    """One step. Its queries are the nodes that go through the model, parents first.

    A stretch is three numbers in a flat list: a path's row, a first depth, and an end.
    """

    stretches: list[int] = field(default_factory=list)
    """The queries, in order."""
    query_of: dict[int, int] = field(default_factory=dict)
    """From a node to its place among the queries."""
    logits_of: dict[int, int] = field(default_factory=dict)
    """From a query whose logits are wanted, to its row among the logits."""
    rows: dict[Context, list[int]] = field(default_factory=dict)
    """Each served context's rows among the logits."""
    changed: list[int] = field(default_factory=list)
    """The stretches of the table that have new entries, which are `changed_nodes`."""
    changed_nodes: list[int] = field(default_factory=list)

    def add_single_queries(
        self, contexts: list[Context], stretches: list[int], nodes: list[int]
    ) -> None:
        """One new node for each context, whose logits are wanted. It empties the lists."""
        query, row = len(self.query_of), len(self.logits_of)
        self.query_of.update(zip(nodes, count(query)))
        self.logits_of.update(zip(range(query, query + len(nodes)), count(row)))
        self.rows.update(zip(contexts, map(list, zip(count(row))), strict=False))
        self.stretches += stretches
        self.changed += stretches
        self.changed_nodes += nodes
        del contexts[:], stretches[:], nodes[:]


class NodePool:
    """`ceiling` takes the present number of slots, and gives the most that there may be."""

    def __init__(
        self,
        ceiling: Callable[[int], int],
        growth: float,
        is_recurrent: bool = False,
        least: int = 0,
    ):
        self._least = max(least, _LEAST_CAPACITY)
        self._ceiling, self._growth, self._is_recurrent = ceiling, growth, is_recurrent
        self.states: dict[int, int] = {}
        """From a node to the slot of the recurrent layers' states after it."""
        self._child: dict[int, int] = {}
        self._keys = array("q", [_FREE])  # for each node, its parent and token as one number
        self._free: list[int] = []
        self._paths: dict[Context, Path] = {}  # the oldest first
        self._free_rows: list[int] = []
        self._crowd: int | None = None  # with so many running, a newcomer last found no room
        self.table_rows, self.evictions = 1, 0

    @property
    def capacity(self) -> int:
        return len(self._keys)

    def tokens(self, nodes: Ints) -> Ints:
        return np.frombuffer(self._keys, np.int64)[nodes] & ((1 << _TOKEN_BITS) - 1)

    def parents(self, nodes: Ints) -> Ints:
        return np.frombuffer(self._keys, np.int64)[nodes] >> _TOKEN_BITS

    def paths_by_row(self) -> dict[int, Path]:
        return {path.row: path for path in self._paths.values()}

    def resting_nodes(self) -> set[int]:
        """Those whose recurrent states a later step may go on from."""
        return {node for path in self._paths.values() for node in (path.nodes[-1], path.fork)}

    def keep_states(self, kept: Set[int]) -> None:
        self.states = {node: slot for node, slot in self.states.items() if node in kept}

    def needs_one_token(self, context: Context) -> bool:
        path = self._paths.get(context)
        return path is not None and path.known == len(context.ids) - 1

    def plan(self, contexts: Sequence[Context], guesses: Sequence[list[int]]) -> Plan:
        plan, asking = Plan(), dict(zip(contexts, guesses, strict=True))
        for context in [c for c in self._paths if not c.in_use and c not in asking]:
            self._drop(context)
        self._serve_the_running(asking, plan)
        if len(plan.rows) == len(asking):
            self._crowd = None
        elif len(plan.rows) < (self._crowd or len(asking)):
            for context in asking:
                if context not in plan.rows:
                    path = self._paths[context] = Path(self._take_a_row())
                    if not self._serve(context, path, asking, plan, newcomer=True):
                        break
            self._crowd = len(plan.rows) if len(plan.rows) < len(asking) else None
        return plan

    def _serve_the_running(self, asking: dict[Context, list[int]], plan: Plan) -> None:
        """A GPU waits for this loop, so it does the usual case itself: one token, one new node."""
        paths, child, keys, free = self._paths, self._child, self._keys, self._free
        usual: list[Context] = []
        stretches: list[int] = []
        new: list[int] = []
        for context, path in list(paths.items()):
            if (guess := asking.get(context)) is None:
                continue
            nodes, ids = path.nodes, context.ids
            depth, key = len(nodes), nodes[-1] << _TOKEN_BITS | ids[-1]
            if free and not guess and depth == path.known == len(ids) - 1 and key not in child:
                child[key] = node = free.pop()
                nodes.append(node)
                keys[node], path.known = key, depth + 1
                usual.append(context)
                new.append(node)
                stretches += (path.row, depth, depth + 1)
            elif context in paths:  # an older one may have evicted it
                plan.add_single_queries(usual, stretches, new)
                self._serve(context, path, asking, plan, newcomer=False)
        plan.add_single_queries(usual, stretches, new)

    def _serve(
        self,
        context: Context,
        path: Path,
        asking: dict[Context, list[int]],
        plan: Plan,
        newcomer: bool,
    ) -> bool:
        child, nodes, query_of, ids = self._child, path.nodes, plan.query_of, context.ids
        tip = len(ids) - 1
        known = path.known if path.known < tip else tip
        del nodes[known:]
        tokens, node = ids[known:] + asking[context], nodes[-1] if known else ROOT
        for token in tokens:
            if not (found := child.get(node << _TOKEN_BITS | token)):
                break
            nodes.append(node := found)
        cached, end, free = len(nodes), known + len(tokens), self._free
        if end - cached > len(free) or (newcomer and self.evictions):
            needed = end - cached + newcomer * _HEADROOM * len(plan.rows)
            if not self._make_room(needed, context, asking, plan, newcomer):
                self._evict(context)
                return False
        path.known = tip + 1

        if self._is_recurrent:
            self._catch_up(path, min(cached, tip), plan, newcomer)
        # The cache holds no logits, so a cached node runs again if its logits are wanted.
        for depth in range(tip, cached):
            if nodes[depth] not in query_of:
                query_of[nodes[depth]] = len(query_of)
                plan.stretches += (path.row, depth, depth + 1)
        if cached < end:
            plan.stretches += (path.row, cached, end)
            for token in tokens[cached - known :]:
                key = node << _TOKEN_BITS | token
                child[key] = node = free.pop()
                self._keys[node], query_of[node] = key, len(query_of)
                nodes.append(node)
        logits_of, rows = plan.logits_of, plan.rows.setdefault(context, [])
        for node in nodes[tip:]:
            rows.append(logits_of.setdefault(query_of[node], len(logits_of)))
        plan.changed += (path.row, known, end)
        plan.changed_nodes += nodes[known:]
        return True

    def _catch_up(self, path: Path, end: int, plan: Plan, newcomer: bool) -> None:
        """Bring the recurrent layers from the nearest state to the depth `end`."""
        nodes, query_of, start = path.nodes, plan.query_of, end
        while start and not (nodes[start - 1] in self.states or nodes[start - 1] in query_of):
            start -= 1
        if start < end:
            plan.stretches += (path.row, start, end)
            query_of.update(zip(nodes[start:end], count(len(query_of))))
        if newcomer and end:
            path.fork = nodes[end - 1]

    def _make_room(
        self,
        needed: int,
        context: Context,
        asking: dict[Context, list[int]],
        plan: Plan,
        newcomer: bool,
    ) -> bool:
        if needed <= len(self._free):
            return True
        self._sweep()
        in_use = self.capacity - len(self._free)
        wish = max(self._least, int(self._growth * (in_use + needed)))
        if len(self._free) < needed + self.capacity // 8:
            self._grow_to(min(wish, self._ceiling(self.capacity)))
        others = [c for c in self._paths if c is not context and c not in plan.rows]
        younger = [] if newcomer else [c for c in others if c in asking]
        victims = younger + [c for c in others if c not in asking]
        while needed > len(self._free) and victims:
            self._evict(victims.pop())
            self._sweep()
        if needed > len(self._free) and not plan.rows:
            self._stretch(needed, len(context.ids))
        return needed <= len(self._free)

    def _stretch(self, needed: int, length: int) -> None:
        if self.capacity <= self._ceiling(self.capacity):
            _log.warning(
                "One episode of %d tokens does not fit the KV cache, which grows past its limit. "
                "Raise kv_cache_gb, or lower max_context_tokens.",
                length,
            )
        self._grow_to(self.capacity + needed - len(self._free) + self.capacity // 8)

    def _sweep(self) -> None:
        """Free the nodes that are on no path: those of ended episodes and of wrong guesses."""
        unused = np.frombuffer(self._keys, np.int64) != _FREE
        for path in self._paths.values():
            unused[np.frombuffer(path.nodes, np.int64)] = False
        for node in np.flatnonzero(unused)[::-1].tolist():
            del self._child[self._keys[node]]
            self._keys[node] = _FREE
            self.states.pop(node, None)
            self._free.append(node)

    def _grow_to(self, capacity: int) -> None:
        self._free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self._keys += array("q", [_FREE]) * (capacity - self.capacity)

    def _take_a_row(self) -> int:
        if self._free_rows:
            return self._free_rows.pop()
        self.table_rows += 1
        return self.table_rows - 1

    def _evict(self, context: Context) -> None:
        self._drop(context)
        self.evictions += 1

    def _drop(self, context: Context) -> None:
        path = self._paths.pop(context)
        path.known = 0  # so that a loop which still holds it does not extend it
        self._free_rows.append(path.row)
