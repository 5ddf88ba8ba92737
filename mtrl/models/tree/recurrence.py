"""Recurrent and convolutional layers over a prefix tree, through the model's own forward.

Such a layer reads tokens in order, and so the tree is cut into *chains* at its branches. A chain
starts from the state after its parent node, which the layer is handed as its cache. States are
ordinary tensors of the graph, so the gradients of a node's branches add up in its state.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from inspect import signature
from math import ceil
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.cache_utils import Cache, LinearAttentionLayer

from mtrl.models.engine import CACHE_NAMES, upload
from mtrl.models.tree.nodes import ROOT, Span

State = dict[tuple[str, int], Tensor]
"""What one layer remembers, by its kind and number in the cache."""
States = dict[int, dict[nn.Module, State]]
"""For some nodes, the state of each layer after that node."""
_CALL_ON_A_CPU, _CALL_ELSEWHERE = 32, 1024  # a call of a layer takes as long as so many tokens
_CHUNK_ON_A_CPU = 32
_STATES_PER_LAYER = 8  # more than any family has


class RecurrentLayer(nn.Module):
    """It is mixed into the model's own class, whose forward still serves all but tree passes."""

    layer_idx: int
    cache_name: str
    passes_on_a_chunk_size: bool
    """To its kernel, as a gated delta net does. Mamba has it as an attribute."""

    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        if tree_pass := keywords.get("tree_pass"):
            return tree_pass.recurrence.run(self, hidden_states.squeeze(0))[None]
        return super().forward(hidden_states, *args, **keywords)

    def advance(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """Read [chains, tokens, width]. This may overwrite `state`, which is empty at the root."""
        carried = _Carried(state)
        given: dict[str, Any] = {self.cache_name: Cache(layers=[carried] * (self.layer_idx + 1))}
        usual = vars(self).get("chunk_size")
        if inputs.is_cpu:  # chains are padded to whole chunks, and there small ones are faster
            chunk = ceil(inputs.shape[1] / ceil(inputs.shape[1] / _CHUNK_ON_A_CPU))
            if usual:
                self.chunk_size = chunk
            elif self.passes_on_a_chunk_size:
                given["chunk_size"] = chunk
        try:
            return super().forward(inputs, **given), carried.state()
        finally:
            if usual:
                self.chunk_size = usual


def adopt_recurrent_layers(model: nn.Module) -> None:
    """Every family builds such a layer around a convolution, and gives it the cache."""
    layer: Any
    for layer in model.modules():
        convolves = any(isinstance(child, nn.Conv1d) for child in layer.children())
        if convolves and hasattr(layer, "layer_idx") and not isinstance(layer, RecurrentLayer):
            taken = signature(layer.forward).parameters
            if names := [name for name in CACHE_NAMES if name in taken]:
                layer.__class__, layer.cache_name = _adopted(layer.__class__), names[0]
                is_a_delta_net = type(layer).__name__.endswith("DeltaNet")
                layer.passes_on_a_chunk_size = is_a_delta_net and "kwargs" in taken


@cache
def _adopted(kind: type) -> type:
    return type(kind.__name__, (RecurrentLayer, kind), {})


def recurrent_layers(model: nn.Module) -> list[RecurrentLayer]:
    return [layer for layer in model.modules() if isinstance(layer, RecurrentLayer)]


class _Carried(LinearAttentionLayer):  # type: ignore[misc]
    """A cache that replaces its tensors. That of transformers copies into them, past autograd."""

    def __init__(self, state: State):
        super().__init__(number_of_states=_STATES_PER_LAYER)
        self.has_previous_state = dict.fromkeys(range(_STATES_PER_LAYER), bool(state))
        for (kind, number), tensor in state.items():
            getattr(self, kind)[number] = tensor

    def update_conv_state(
        self, inputs: Tensor, state_idx: int = 0, *, conv_kernel_size: int, **_: Any
    ) -> Tensor:
        if (before := self.conv_states[state_idx]) is not None:
            inputs = torch.cat([before, inputs], -1)
        # A negative width cuts off the older inputs.
        self.conv_states[state_idx] = pad(inputs, (conv_kernel_size - inputs.shape[-1], 0))
        return inputs

    def update_recurrent_state(self, state: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        self.recurrent_states[state_idx] = state
        return state

    def state(self) -> State:
        return {
            (kind, number): tensor
            for kind in ("conv_states", "recurrent_states")
            for number, tensor in getattr(self, kind).items()
            if tensor is not None
        }


@dataclass(frozen=True)
class Chain:
    parent: int
    nodes: list[int]
    saves: bool
    """Whether the state after it is needed. If not, it may be padded."""


def calls_of(
    parents: dict[int, int],
    known: Collection[int],
    kept: Collection[int],
    call_cost: int,
    in_pieces: bool = False,
) -> list[list[Chain]]:
    """Batches of chains that cover the nodes in `parents`, each after those that it continues.

    The states after the `known` nodes are there already, and those after the `kept` are wanted.
    Where that costs at most `call_cost` tokens, each branch of a stem reads that stem again.
    A pass that needs no backward may go `in_pieces`.
    """
    children, starts = defaultdict[int, list[int]](list), list[tuple[int, list[int]]]()
    for node, parent in parents.items():
        if parent in parents and parent not in known:
            children[parent].append(node)
        else:
            starts.append((parent, [node]))
    calls, leaves = list[list[Chain]](), list[Chain]()
    while starts:
        alike, later = defaultdict[tuple[int, bool], list[Chain]](list), []
        while starts:
            parent, nodes = starts.pop()
            while len(below := children[nodes[-1]]) == 1 and nodes[-1] not in kept:
                nodes += below
            is_worth_a_call = len(nodes) > 1 and len(nodes) * (len(below) - 1) > call_cost
            if nodes[-1] in kept or is_worth_a_call:
                alike[len(nodes), parent == ROOT].append(Chain(parent, nodes, saves=True))
                later += [(nodes[-1], [child]) for child in below]
            elif below:
                starts += [(parent, [*nodes, child]) for child in below]
            else:
                leaves.append(Chain(parent, nodes, saves=False))
        calls += _in_pieces(alike.values()) if in_pieces else alike.values()
        starts = later
    return calls + list(_padded_batches(leaves, call_cost))


def _padded_batches(leaves: Iterable[Chain], call_cost: int) -> Iterator[list[Chain]]:
    batch, padding = list[Chain](), 0
    for leaf in sorted(leaves, key=lambda leaf: (leaf.parent == ROOT, -len(leaf.nodes))):
        padding += len(batch[0].nodes) - len(leaf.nodes) if batch else 0
        if batch and (padding > call_cost or (leaf.parent == ROOT) != (batch[0].parent == ROOT)):
            yield batch
            batch, padding = [], 0
        batch.append(leaf)
    yield from [batch] if batch else []


def _in_pieces(batches: Collection[list[Chain]]) -> list[list[Chain]]:
    """Chains that save cannot be padded. Cut by the powers of two, any lengths take few calls."""
    pieces = defaultdict[tuple[int, bool], list[Chain]](list)
    for whole in (whole for batch in batches for whole in batch):
        parent, nodes = whole.parent, whole.nodes
        while nodes:
            size = 1 << (len(nodes).bit_length() - 1)
            pieces[size, parent == ROOT].append(Chain(parent, nodes[:size], saves=True))
            parent, nodes = nodes[size - 1], nodes[size:]
    return min(list(batches), [pieces[key] for key in sorted(pieces, reverse=True)], key=len)


class Recurrence(Protocol):
    """The recurrent layers' part in one pass."""

    def run(self, layer: RecurrentLayer, inputs: Tensor) -> Tensor:
        """From [nodes, width] to the same."""


class Chains(ABC):
    """A pass as calls on batches of chains. A subclass keeps the states between them."""

    def __init__(
        self,
        spans: Sequence[Span],
        known: Collection[int],
        kept: Collection[int],
        device: torch.device,
        in_pieces: bool = False,
    ):
        parents: dict[int, int] = {}  # in the order of the pass's rows
        for span in spans:
            nodes = span.nodes.tolist()
            first = int(span.path[span.start - 1]) if span.start else ROOT
            parents.update(zip(nodes, [first, *nodes], strict=False))
        cost = _CALL_ON_A_CPU if device.type == "cpu" else _CALL_ELSEWHERE
        self.calls = calls_of(parents, known, kept, cost, in_pieces)
        row_of = {node: row for row, node in enumerate(parents)}
        rows, places, self._sizes = list[int](), np.empty(len(parents), np.int64), list[int]()
        for chains in self.calls:
            # For a single token, layers take a shortcut that has no backward.
            length = len(chains[0].nodes) if chains[0].saves else max(2, len(chains[0].nodes))
            self._sizes.append(length * len(chains))
            for chain in chains:
                its_rows = [row_of[node] for node in chain.nodes]
                places[its_rows] = np.arange(len(rows), len(rows) + len(its_rows))
                rows += its_rows + its_rows[-1:] * (length - len(its_rows))
        self._rows, self._places = upload(np.array(rows), device), upload(places, device)

    def run(self, layer: RecurrentLayer, inputs: Tensor) -> Tensor:
        outputs, after = [], dict[int, State]()
        for number, batch in enumerate(inputs.index_select(0, self._rows).split(self._sizes)):
            by_chain = batch.unflatten(0, (len(self.calls[number]), -1))
            outputs.append(self._call(layer, number, by_chain, after).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._places)

    @abstractmethod
    def _call(
        self, layer: RecurrentLayer, number: int, inputs: Tensor, after: dict[int, State]
    ) -> Tensor:
        """`after` lasts for one run of the layer, and may hold the states of its earlier calls."""


class TrainedChains(Chains):
    """Its states are tensors of the autograd graph. It adds the `kept` nodes' to `states`."""

    def __init__(
        self, spans: Sequence[Span], states: States, kept: Collection[int], device: torch.device
    ):
        super().__init__(spans, states, kept, device)
        self._states, self._kept = states, kept

    def _call(
        self, layer: RecurrentLayer, number: int, inputs: Tensor, after: dict[int, State]
    ) -> Tensor:
        chains = self.calls[number]
        parents = [chain.parent for chain in chains if chain.parent != ROOT]
        before = [after.get(node) or self._states[node][layer] for node in parents]
        state = {name: torch.stack([s[name] for s in before]) for name in (before or [{}])[0]}
        outputs, state = layer.advance(inputs, state)
        if chains[0].saves:
            for chain, *tensors in zip(chains, *map(Tensor.unbind, state.values()), strict=True):
                after[node := chain.nodes[-1]] = dict(zip(state, tensors, strict=True))
                if node in self._kept:  # a checkpointed layer comes by twice
                    self._states.setdefault(node, {}).setdefault(layer, after[node])
        return outputs
