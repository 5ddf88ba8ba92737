"""The fast engine: each distinct prefix goes through the model once, forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtrl.models.engine import Outputs, mask_bits, upload
from mtrl.models.head import scale_and_cap, target_logprobs
from mtrl.models.tree.attention import (
    BlockAttention,
    Slot,
    TreePass,
    taking_trees,
    tokens_and_depths,
)
from mtrl.models.tree.chains import Chains
from mtrl.models.tree.decoder import Capacities, Decoding, TreeDecoder
from mtrl.models.tree.mixers import AlongChains
from mtrl.models.tree.nodes import PrefixTree, Span, Trunk, divide, plain_batches
from mtrl.models.tree.recurrence import recurrent_layers
from mtrl.models.tree.short_passes import ShortPasses
from mtrl.models.tree.sparse_attention import SparseAttention
from mtrl.rows import Row
from mtrl.types import Mask

_PASS_COST_ON_A_CPU = 96  # tokens
_Readout = Callable[[Tensor, Tensor, list[Mask]], Tensor]
"""From hidden states, and the token that follows each and its mask, to an output for each."""


@dataclass
class _Computed:
    """What passes have made of a tree so far. A trunk's nodes are numbered by their depth."""

    nodes: int = 0
    states: dict[Slot, Tensor] = field(default_factory=dict)
    outputs: Tensor | None = None
    output_of: dict[tuple[int, int, Mask], int] = field(default_factory=dict)
    """From a node, the token after it and that token's mask, to its row of `outputs`."""
    recurrent: dict[nn.Module, Tensor] = field(default_factory=dict)
    """The recurrent layers' states after a trunk's last node."""

    def tensors(self) -> list[Tensor]:
        outputs = [] if self.outputs is None else [self.outputs]
        return [*self.states.values(), *self.recurrent.values(), *outputs]

    def as_leaves(self) -> "_Computed":
        """Detached copies, at which the backward passes of a trunk's parts stop and accumulate."""
        states = {slot: _leaf(tensor) for slot, tensor in self.states.items()}
        outputs = None if self.outputs is None else _leaf(self.outputs)
        recurrent = {owner: _leaf(tensor) for owner, tensor in self.recurrent.items()}
        return _Computed(self.nodes, states, outputs, self.output_of, recurrent)


class TreeEngine:
    def __init__(self, model: Any):
        self._model, self.sparse, self.decoding = model, False, Decoding()
        self._is_recurrent, self._reached = bool(recurrent_layers(model)), Capacities()
        self.short_passes: ShortPasses | None = None

    def decoder(self) -> TreeDecoder:
        return TreeDecoder(self._model, self.decoding, self._reached)

    def single_passes(self, rows: Sequence[Row], max_tokens: int) -> list[list[Row]]:
        return plain_batches(rows, max_tokens)

    def score(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs:
        head, (scale, cap) = self._model.get_output_embeddings(), scale_and_cap(self._model)
        readout = partial(target_logprobs, head, cap, temperature / scale)
        under_masks = partial(_under_masks, readout, head.out_features)
        return self._outputs(rows, under_masks, max_tokens)

    def states(self, rows: Sequence[Row], max_tokens: int) -> Outputs:
        return self._outputs(rows, lambda hidden, *_: hidden, max_tokens)

    def _outputs(self, rows: Sequence[Row], readout: _Readout, max_tokens: int) -> Outputs:
        # A GPU gets through a quarter of a pass while the host launches another's kernels.
        pass_cost = max_tokens // 4 if self._model.device.type == "cuda" else _PASS_COST_ON_A_CPU
        if self.short_passes:
            self.short_passes.keep_within(max_tokens)
        with taking_trees(self._model.base_model):  # checkpointed layers run in backward too
            yield from self._walk(divide(rows, max_tokens, pass_cost), _Computed(), readout, 0)

    def _walk(
        self, parts: list[Trunk | list[Row]], past: _Computed, readout: _Readout, uncounted: int
    ) -> Outputs:
        """`uncounted` are the trunks' tokens, which are reported with the first rows after them."""
        for part in parts:
            if isinstance(part, Trunk):
                yield from self._through(part, past, readout, uncounted)
            else:
                yield self._finish(part, past, readout, uncounted)
            uncounted = 0

    def _through(self, trunk: Trunk, past: _Computed, readout: _Readout, uncounted: int) -> Outputs:
        computed, _ = self._extend(past, trunk.rows, trunk.length, readout)
        leaves = computed.as_leaves()
        yield from self._walk(trunk.parts, leaves, readout, uncounted + computed.nodes - past.nodes)
        pairs = zip(computed.tensors(), leaves.tensors(), strict=True)
        if gradients := {tensor: leaf.grad for tensor, leaf in pairs if leaf.grad is not None}:
            with torch.autocast(self._model.device.type, enabled=False):
                torch.autograd.backward(list(gradients), list(gradients.values()))

    def _finish(
        self, rows: list[Row], past: _Computed, readout: _Readout, uncounted: int
    ) -> tuple[list[Row], Tensor, int]:
        computed, wanted = self._extend(past, rows, None, readout)
        assert computed.outputs is not None
        # Each row keeps its own entry for a shared token: clipping depends on its advantage.
        by_row = computed.outputs.index_select(0, self._indices(wanted))
        return rows, by_row, uncounted + computed.nodes - past.nodes

    def _extend(
        self, past: _Computed, rows: list[Row], length: int | None, readout: _Readout
    ) -> tuple[_Computed, list[int]]:
        """One pass over the rows, or over the `length` tokens that they share.

        It also gives, for each trained token that it reaches, its row of the outputs.
        """
        tree, output_of = PrefixTree(), dict(past.output_of)
        known = tree.insert(rows[0].ids[: past.nodes]).path
        # A last token predicts nothing.
        spans = [tree.insert(row.ids[: length or -1], known) for row in rows]
        wanted = [
            output_of.setdefault((int(span.path[at - 1]), row.ids[at], mask), len(output_of))
            for row, span in zip(rows, spans, strict=True)
            for at, mask in zip_longest(row.positions, row.masks)
            if at <= len(span.path)
        ]
        computed = _Computed(len(tree), {}, past.outputs, output_of)
        if not (spans := [span for span in spans if len(span.nodes)]):
            return computed, wanted

        new = list(output_of)[len(past.output_of) :]
        parents, targets = self._indices([key[:2] for key in new]).view(-1, 2).T
        inputs = tokens_and_depths(tree, spans, self._model.device)
        if (every := None if past.nodes or length else self._replayed(spans, inputs)) is None:
            tree_pass = self._pass_after(past, spans, computed if length else None)
            hidden = tree_pass.run(
                self._model.base_model, inputs[0], inputs[1], parents - past.nodes
            )
        else:
            hidden = every.index_select(0, parents)
        if new:
            added = readout(hidden, targets, [mask for *_, mask in new])
            computed.outputs = added if past.outputs is None else torch.cat([past.outputs, added])
        return computed, wanted

    def _replayed(self, spans: list[Span], inputs: Tensor) -> Tensor | None:
        graphs = self.short_passes if torch.is_grad_enabled() else None
        return graphs.hidden(spans, inputs) if graphs else None

    def _pass_after(self, past: _Computed, spans: list[Span], trunk: _Computed | None) -> TreePass:
        """A trunk's pass leaves its states there. A checkpointed layer comes by twice."""

        def with_past(slot: Slot, added: Tensor) -> Tensor:
            whole = torch.cat([past.states[slot], added]) if past.nodes else added
            if trunk:
                trunk.states.setdefault(slot, whole)
            return whole

        device = self._model.device
        kernel = (SparseAttention if self.sparse else BlockAttention)(spans, device)
        tree_pass = TreePass(kernel, with_past)
        if self._is_recurrent:
            ends, kept = ([trunk.nodes - 1], trunk.recurrent) if trunk else ([], {})
            chains = Chains(spans, ends, device)
            tree_pass.recurrence = AlongChains(chains, past.recurrent.get, kept.setdefault)
        return tree_pass

    def _indices(self, values: Sequence[Any]) -> Tensor:
        return upload(np.array(values, np.int64), self._model.device)


def _under_masks(
    logprobs: Callable[..., Tensor], width: int, hidden: Tensor, targets: Tensor, masks: list[Mask]
) -> Tensor:
    """A forced token has a log-prob of 0, whatever the weights, and so it needs no logits."""
    if all(mask is None for mask in masks):
        return logprobs(hidden, targets)
    free = [n for n, mask in enumerate(masks) if not isinstance(mask, int)] or [0]
    allowed = mask_bits([masks[n] for n in free], width, hidden.device)
    found = logprobs(hidden[free], targets[free], allowed)
    return found.new_zeros(len(masks)).index_put((targets.new_tensor(free),), found)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
