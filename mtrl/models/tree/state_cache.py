"""Recurrent layers' states while sampling. Each lies in a slot, as keys do in the KV cache.

A pass reads and writes slots by their numbers, so its Python work does not grow with the episodes,
and a CUDA graph can replay it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from mtrl.models.engine import Context, upload
from mtrl.models.tree.node_pool import NodePool, Plan
from mtrl.models.tree.nodes import ROOT, Ints, Span
from mtrl.models.tree.recurrence import Chains, RecurrentLayer, State

BLANK, SCRATCH = 0, 1
"""The slots that padding reads and writes."""
_GROWTH = 1.25
_STEPS_FOR_NEW_MESSAGES = 30


class StateCache:
    def __init__(self, capacity: int):
        self._stores: dict[nn.Module, State] = {}
        self.capacity = max(capacity, SCRATCH + 1)

    def free_slots(self, count: int, taken: Iterable[int]) -> list[int]:
        """The cache moves if it must grow for them."""
        free = sorted(set(range(SCRATCH + 1, self.capacity)).difference(taken))
        if (missing := count - len(free)) > 0:
            before, self.capacity = self.capacity, int(_GROWTH * (self.capacity + missing))
            free += range(before, self.capacity)
            for state in self._stores.values():
                for name, store in state.items():
                    state[name] = self._store_like(store)
                    state[name][:before] = store
        return free[:count]

    def read(self, layer: nn.Module, slots: Tensor) -> State:
        return {name: store.index_select(0, slots) for name, store in self._stores[layer].items()}

    def write(self, layer: nn.Module, slots: Tensor, state: State) -> None:
        if layer not in self._stores:
            self._stores[layer] = {name: self._store_like(rows) for name, rows in state.items()}
        for name, store in self._stores[layer].items():
            store.index_copy_(0, slots, state[name].to(store.dtype))

    def _store_like(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(self.capacity, *rows.shape[1:])


class SingleSteps:
    """A pass in which every token goes on from a stored state. `slots` are [(from, to), tokens]."""

    def __init__(self, cache: StateCache, slots: Tensor):
        self._cache, self._slots = cache, slots

    def run(self, layer: RecurrentLayer, inputs: Tensor) -> Tensor:
        outputs, state = layer.advance(inputs[:, None], self._cache.read(layer, self._slots[0]))
        self._cache.write(layer, self._slots[1], state)
        return outputs[:, 0]


class StoredChains(Chains):
    """Any other pass. It adds the `kept` nodes to `slots`, which are those of nodes' states."""

    def __init__(
        self,
        spans: Sequence[Span],
        cache: StateCache,
        slots: dict[int, int],
        kept: Collection[int],
        device: torch.device,
        in_pieces: bool,
    ):
        super().__init__(spans, slots, kept, device, in_pieces)
        uses = Counter(own.parent for own in chain(*self.calls))
        owner: dict[int, int] = {}  # a state that only one chain needs gives that chain its slot
        for own in (own for own in chain(*self.calls) if own.saves):
            passes_by = uses[own.parent] == 1 and own.parent not in kept and own.parent not in slots
            owner[own.nodes[-1]] = (
                owner.get(own.parent, own.nodes[-1]) if passes_by else own.nodes[-1]
            )
        owners = set(owner.values())
        fresh = dict(zip(owners, cache.free_slots(len(owners), slots.values()), strict=True))
        written = {node: fresh[first] for node, first in owner.items()}
        readable = written | slots

        def sent(numbers: list[int]) -> Tensor | None:
            return upload(np.array(numbers), device) if numbers else None

        self._cache = cache
        self._from = [
            sent([readable[c.parent] for c in cs if c.parent != ROOT]) for cs in self.calls
        ]
        self._to = [sent([written[c.nodes[-1]] for c in cs if c.saves]) for cs in self.calls]
        slots |= {node: slot for node, slot in written.items() if node in kept}

    def _call(self, layer: RecurrentLayer, number: int, inputs: Tensor, _: object) -> Tensor:
        before, after = self._from[number], self._to[number]
        state = {} if before is None else self._cache.read(layer, before)
        outputs, state = layer.advance(inputs, state)
        if after is not None:
            self._cache.write(layer, after, state)
        return outputs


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
        before = [pool.states.get(parent) for parent in pool.parents(nodes).tolist()]
        if None in before:
            return None
        pool.keep_states(self.kept)  # a layer reads all its slots before it writes any
        after = self.cache.free_slots(len(nodes), pool.states.values())
        pool.states.update(zip(nodes.tolist(), after, strict=True))
        return np.array([before, after])

    def steps(self, slots: Tensor) -> SingleSteps:
        return SingleSteps(self.cache, slots)

    def chains(self, spans: Sequence[Span]) -> StoredChains:
        slots, in_pieces = self._pool.states, self._calls_are_dear
        return StoredChains(spans, self.cache, slots, self.kept, self._device, in_pieces)
