"""Running a transformers model over nodes of a prefix tree, through its attention hook."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

from mtrl.models.tree.nodes import PrefixTree, Span

_TREE_ATTENTION = "mtrl_tree"

Slot = tuple[nn.Module, str]
"""A layer, and "keys" or "values"."""
WithPast = Callable[[Slot, Tensor], Tensor]
"""From a pass's own [nodes, heads, dim] to those of the whole tree, indexed by node."""


class Kernel(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """All are [nodes, heads, dim]: q and the result for the pass, k and v for the tree."""


class TreePass:
    """One trip of a tree's nodes through a model that is inside `taking_trees`."""

    def __init__(self, kernel: Kernel, with_past: WithPast = lambda _, own: own):
        self._kernel, self._with_past = kernel, with_past
        self.windows: set[int | None] = set()
        """The sliding windows that the model's layers asked for."""
        self.wanted: Tensor | None = None
        self.picked = False
        """Whether the last layer has kept only the `wanted` rows."""
        self.rotation: tuple[Tensor, Tensor] | None = None
        """The rotary embedding, as the fused layers use it."""

    def run(
        self, body: Any, tokens: Tensor, depths: Tensor, wanted: Tensor | None = None
    ) -> Tensor:
        """The final hidden states: of the `wanted` rows, or else of all."""
        self.wanted = wanted
        output = body(
            input_ids=tokens[None], position_ids=depths[None], use_cache=False, tree_pass=self
        )
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden if wanted is None or self.picked else hidden.index_select(0, wanted)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """All are [nodes, heads, dim], of the pass's own nodes."""
        self.windows.add(window)
        # Under autocast, rotary embeddings can leave q and k in float32.
        q, k = q.to(v.dtype), k.to(v.dtype)
        k, v = self._with_past((layer, "keys"), k), self._with_past((layer, "values"), v)
        return self._kernel.attend(q, k, v, scale, window)


def tokens_and_depths(tree: PrefixTree, spans: Sequence[Span], device: torch.device) -> Tensor:
    """[2, nodes], in the spans' order."""
    tokens = [tree.tokens[node] for span in spans for node in span.nodes.tolist()]
    return upload(np.stack([tokens, np.concatenate([span.depths for span in spans])]), device)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """CUDA stages the copy at once, so the host need not wait for the work that is queued."""
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


def head_sizes(config: Any) -> tuple[int, int, int]:
    """A model's query heads, its key-value heads, and the width of each."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return heads, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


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
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return tree_pass.attend(module, q, k, v, scaling, sliding_window)[None], None


AttentionInterface.register(_TREE_ATTENTION, _tree_attention)
