"""Running a transformers model over nodes of a prefix tree, through its attention hook."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from mtrl.models.tree import PrefixTree, Span

_TREE_ATTENTION = "mtrl_tree"

Slot = tuple[nn.Module, str]
"""A layer, and "keys" or "values"."""
WithPast = Callable[[Slot, Tensor], Tensor]
"""From a pass's own [nodes, heads, dim] to those of the whole tree, indexed by node."""


class Kernel(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """All are [nodes, heads, dim]: q and the result for the pass, k and v for the tree."""


class TreePass:
    """One trip of `spans` through a model that is inside `taking_trees`."""

    def __init__(
        self,
        tree: PrefixTree,
        spans: Sequence[Span],
        kernel: Kernel,
        with_past: WithPast = lambda _, own: own,
    ):
        self._kernel, self._with_past = kernel, with_past
        self._tokens = [tree.tokens[node] for span in spans for node in span.nodes.tolist()]
        self._depths = np.concatenate([span.depths for span in spans])
        self.windows: set[int | None] = set()
        """The sliding windows that the model's layers asked for."""

    def run(self, body: Any, device: torch.device) -> Tensor:
        """The final hidden states, one row per node in the spans' order."""
        output = body(
            input_ids=torch.tensor([self._tokens], device=device),
            position_ids=torch.from_numpy(self._depths).to(device)[None],
            use_cache=False,
            tree_pass=self,
        )
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        self.windows.add(window)
        # Under autocast, rotary embeddings can leave q and k in float32.
        q, k, v = (states.squeeze(0).transpose(0, 1).to(v.dtype) for states in (q, k, v))
        k, v = self._with_past((layer, "keys"), k), self._with_past((layer, "values"), v)
        return self._kernel.attend(q, k, v, scale, window)[None]


@contextmanager
def taking_trees(body: Any) -> Iterator[None]:
    """Outside the block the model keeps its own attention, for whoever else calls it."""
    own_attention = body.config._attn_implementation
    body.config._attn_implementation = _TREE_ATTENTION
    try:
        yield
    finally:
        body.config._attn_implementation = own_attention


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_pass: TreePass,
    scaling: float,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if any(kwargs.get(extra) is not None for extra in ("softcap", "s_aux")):
        raise NotImplementedError("its attention has soft caps or sinks")
    return tree_pass.attend(module, query, key, value, scaling, sliding_window), None


AttentionInterface.register(_TREE_ATTENTION, _tree_attention)
