"""Recurrent layers' states while sampling. Each lies in a slot, as keys do in the KV cache.

A pass reads and writes slots by their numbers, so its Python work does not grow with the episodes,
and a CUDA graph can replay it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from mtrl.models.engine import Context, upload
from mtrl.models.tree.chains import Chains
from mtrl.models.tree.mixers import AlongChains, Mixers, Scan
from mtrl.models.tree.node_pool import NodePool, Plan
from mtrl.models.tree.nodes import ROOT, Ints, Span

BLANK, SCRATCH = 0, 1
"""The slots that padding reads and writes. The first also holds the root's states."""
_GROWTH = 1.25
_STEPS_FOR_NEW_MESSAGES = 8


class StateCache:
    def __init__(self, capacity: int):
        self.stores: dict[nn.Module, Tensor] = {}
        self.capacity = max(capacity, SCRATCH + 1)

    def free_slots(self, count: int, taken: Iterable[int]) -> list[int]:
        """The cache moves if it must grow for them."""
        free = sorted(set(range(SCRATCH + 1, self.capacity)).difference(taken))
        if (missing := count - len(free)) > 0:
            before, self.capacity = self.capacity, int(_GROWTH * (self.capacity + missing))
            free += range(before, self.capacity)
            for owner, store in self.stores.items():
                self.stores[owner] = self._store_like(store)
                self.stores[owner][:before] = store
        return free[:count]

    def read(self, slots: Tensor, owner: nn.Module) -> Tensor | None:
        return self.stores[owner].index_select(0, slots) if owner in self.stores else None

    def write(self, slots: Tensor, owner: nn.Module, states: Tensor) -> None:
        if owner not in self.stores:
            self.stores[owner] = self._store_like(states)
        self.stores[owner].index_copy_(0, slots, states)

    def _store_like(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(self.capacity, *rows.shape[1:])


class SingleSteps:
    """A `Recurrence` in which every token goes on from a stored state.

    `slots` are [(from, to), tokens]. No token writes to a slot that another one reads.
    """

    def __init__(self, cache: StateCache, slots: Tensor):
        self._stores, self._slots = cache.stores, slots

    def convolve(self, owner: nn.Module, mixers: Mixers, x: Tensor, weight: Tensor) -> Tensor:
        store = self._stores[owner]
        window = torch.cat([store.index_select(0, self._slots[0]), x[:, None]], 1)
        store.index_copy_(0, self._slots[1], window[:, 1:])
        return (window * weight.float().contiguous()).sum(1).to(x.dtype)

    def scan(self, owner: nn.Module, mixers: Mixers, inputs: Scan) -> Tensor:
        return mixers.step(inputs, self._stores[owner], self._slots)


class HybridStates:
    """The recurrent side of a decoder."""

    def __init__(
        self, pool: NodePool, cache: StateCache, device: torch.device, calls_are_dear: bool
    ):
        """On a GPU calls are dear: one that reads new messages costs as much as many steps."""
        self._pool, self._device, self._calls_are_dear = pool, device, calls_are_dear
        self.cache, self._waited = cache, 0.0
        self.kept: set[int] = set()
        """The nodes whose states must outlast the current pass."""

    def plan(self, contexts: Sequence[Context]) -> Plan:
        """It takes no guesses, since a state cannot go back to before a wrong one."""
        served = self._due(contexts) if self._calls_are_dear else contexts
        step, self.kept = self._pool.plan(served, [[]] * len(served)), self._pool.resting_nodes()
        return step

    def _due(self, contexts: Sequence[Context]) -> Sequence[Context]:
        """New messages are read together, once their waiting has cost as much as that will."""
        decoding = [context for context in contexts if self._pool.needs_one_token(context)]
        self._waited += 1 - len(decoding) / len(contexts)
        if decoding and self._waited < _STEPS_FOR_NEW_MESSAGES:
            return decoding
        self._waited = 0.0
        return contexts

    def slots_for_single_steps(self, nodes: Ints) -> Ints | None:
        """If every node's parent has a state: [(that state's slot, one for the node), nodes]."""
        pool = self._pool
        before = [pool.states.get(parent, BLANK) for parent in pool.parents(nodes).tolist()]
        if BLANK in before:
            return None
        readers = Counter(before)
        pool.keep_states(self.kept)
        taken = {*pool.states.values()}
        stays = [readers[slot] == 1 and slot not in taken for slot in before]
        fresh = iter(self.cache.free_slots(stays.count(False), [*taken, *before]))
        after = [slot if stay else next(fresh) for slot, stay in zip(before, stays, strict=True)]
        pool.states.update(zip(nodes.tolist(), after, strict=True))
        return np.array([before, after])

    def steps(self, slots: Tensor) -> SingleSteps:
        return SingleSteps(self.cache, slots)

    def chains(self, spans: Sequence[Span]) -> AlongChains:
        """A layer reads all its slots before it writes any, so it may write over them."""
        pool, cache, chains = self._pool, self.cache, Chains(spans, self.kept, self._device)
        before = [BLANK if node == ROOT else pool.states[node] for node in chains.starts]
        pool.keep_states(self.kept.difference(chains.ends))
        after = cache.free_slots(len(chains.ends), pool.states.values())
        pool.states.update(zip(chains.ends, after, strict=True))
        read, written = (upload(np.array(s, np.int64), self._device) for s in (before, after))
        return AlongChains(chains, partial(cache.read, read), partial(cache.write, written))
