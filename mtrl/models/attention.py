"""Running a transformers model over nodes of a prefix tree, through its attention hook."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from mtrl.models.tree import Block, Ints, PrefixTree, Span, blocks_of

TREE_ATTENTION = "mtrl_tree"
_MIN_CACHE_NODES = 4096


class KVCache:
    """The keys and values of every layer, by node: a shared prefix is stored once."""

    def __init__(self) -> None:
        self._stores: dict[tuple[nn.Module, str], Tensor] = {}

    def write(self, slot: tuple[nn.Module, str], nodes: Tensor, new: Tensor, size: int) -> Tensor:
        store = self._stores.get(slot)
        if store is None or len(store) < size:
            grown = new.new_empty(max(2 * size, _MIN_CACHE_NODES), *new.shape[1:])
            if store is not None:
                grown[: len(store)] = store
            store = self._stores[slot] = grown
        return store.index_copy_(0, nodes, new)


class TreePass:
    """One trip through the model. Without a cache, `blocks` must cover the whole tree."""

    def __init__(
        self,
        tree: PrefixTree,
        blocks: Sequence[Block],
        device: torch.device,
        cache: KVCache | None = None,
    ):
        self._blocks, self._device, self._cache, self._size = blocks, device, cache, len(tree)
        spans = [span for block in blocks for span in block.spans]
        nodes = np.concatenate([span.nodes for span in spans])
        self._nodes = self._tensor(nodes)
        self._tokens = self._tensor(np.array([tree.tokens[node] for node in nodes]))
        self._depths = self._tensor(np.concatenate([span.depths for span in spans]))
        self._keys = self._tensor(np.concatenate([block.keys for block in blocks]))
        self._masks: dict[int | None, list[Tensor]] = {}

    @property
    def windows(self) -> set[int | None]:
        """The sliding windows that the model's layers asked for."""
        return set(self._masks)

    def run(self, body: Any) -> Tensor:
        """The final hidden states, one row per node in the blocks' order."""
        # The model keeps its own attention between passes, for whoever else calls it.
        own_attention = body.config._attn_implementation
        body.config._attn_implementation = TREE_ATTENTION
        try:
            output = body(
                input_ids=self._tokens[None],
                position_ids=self._depths[None],
                use_cache=False,
                tree_pass=self,
            )
        finally:
            body.config._attn_implementation = own_attention
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Inputs are [1, heads, nodes, dim]; the result is [1, nodes, heads, dim]."""
        if window not in self._masks:
            self._masks[window] = [self._mask(block, window, v.dtype) for block in self._blocks]
        pieces = zip(
            q.split([block.queries for block in self._blocks], dim=2),
            self._by_block((layer, "keys"), k),
            self._by_block((layer, "values"), v),
            self._masks[window],
            strict=True,
        )
        outputs = [
            scaled_dot_product_attention(*piece, scale=scale, enable_gqa=True).transpose(1, 2)
            for piece in pieces
        ]
        return torch.cat(outputs, dim=1)

    def _by_block(self, slot: tuple[nn.Module, str], states: Tensor) -> Sequence[Tensor]:
        by_node = states[0].transpose(0, 1)
        if self._cache is not None:
            by_node = self._cache.write(slot, self._nodes, by_node, self._size)
        gathered = by_node.index_select(0, self._keys).transpose(0, 1)[None]
        return torch.split(gathered, [len(block.keys) for block in self._blocks], dim=2)

    def _mask(self, block: Block, window: int | None, dtype: torch.dtype) -> Tensor:
        additive = np.where(block.visible(window), np.float32(0), np.float32("-inf"))
        return torch.from_numpy(additive).to(self._device, dtype)

    def _tensor(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def plan(spans: Sequence[Span], device: torch.device) -> list[Block]:
    # An accelerator scores pairs so fast that few large calls beat many tight ones.
    return blocks_of(spans, call_cost=6_000 if device.type == "cpu" else 1_000_000)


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


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
