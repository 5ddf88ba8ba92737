"""Running a transformers model over nodes of a prefix tree, through its attention hook.

The kernel here suits any device: it calls PyTorch's attention once for each block of related nodes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from mtrl.models.engine import upload
from mtrl.models.products import onednn_takes_any_float32, through_onednn
from mtrl.models.tree.nodes import Ints, PrefixTree, Span
from mtrl.models.tree.recurrence import Recurrence

_TREE_ATTENTION = "mtrl_tree"
_BEYOND_THE_KERNELS = "position_bias", "sinks", "indices"
_GATHER_COST = 2  # fetching a key costs about as much as scoring it against this many queries
_CALL_ON_A_CPU = 500_000  # and a call as much as scoring this many features
# What scaled_dot_product_attention calls on a CPU. Its own backward would keep every block's keys.
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_WORK_FOR_PRODUCTS = range(1 << 23, 1 << 28)  # less is not worth their calls, and more is memory
_Blocks = list[tuple[Tensor | slice, Tensor]]
"""Each block's keys, and its mask."""
Slot = tuple[nn.Module, str]
"""A layer, and "keys" or "values"."""
WithPast = Callable[[Slot, Tensor], Tensor]
"""From the pass's keys or values [nodes, heads, dim] to the whole tree's, indexed by node."""


@dataclass(frozen=True, slots=True)
class Scoring:
    """How a layer weighs its keys."""

    scale: float
    window: int | None = None
    cap: float | None = None
    """A score s becomes cap tanh(s / cap), as in Gemma 2."""
    sinks: Tensor | None = None
    """For each head, the score of one more key, whose value is zero, as in gpt-oss."""


class Kernel(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """All are [nodes, heads, dim]: q and the result for the pass, k and v for the tree."""


class TreePass:
    """One trip of a tree's nodes through a model that is inside `taking_trees`."""

    def __init__(self, kernel: Kernel, with_past: WithPast = lambda _, states: states):
        self._kernel, self._with_past = kernel, with_past
        self.recurrence: Recurrence | None = None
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

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """All are [nodes, heads, dim], of the pass's own nodes."""
        self.windows.add(scoring.window)
        # Under autocast, rotary embeddings can leave q and k in float32.
        q, k = q.to(v.dtype), k.to(v.dtype)
        k, v = self._with_past((layer, "keys"), k), self._with_past((layer, "values"), v)
        return self._kernel.attend(q, k, v, scoring)


def tokens_and_depths(tree: PrefixTree, spans: Sequence[Span], device: torch.device) -> Tensor:
    """[2, nodes], in the spans' order."""
    tokens = [tree.tokens[node] for span in spans for node in span.nodes.tolist()]
    return upload(np.stack([tokens, np.concatenate([span.depths for span in spans])]), device)


def head_sizes(config: Any) -> tuple[int, int, int]:
    """A model's query heads, its key-value heads, and the width of each."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return heads, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


@contextmanager
def taking_trees(body: Any) -> Iterator[None]:
    """Outside the block the model keeps its own attention, for whoever else calls it."""
    usual = body.config._attn_implementation
    body.config._attn_implementation = _TREE_ATTENTION
    try:
        yield
    finally:
        body.config._attn_implementation = usual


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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if extras := [name for name in _BEYOND_THE_KERNELS if kwargs.get(name) is not None]:
        raise NotImplementedError(f"its attention takes {extras[0]}")
    scoring = Scoring(scaling, sliding_window, softcap, s_aux)
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return tree_pass.attend(module, q, k, v, scoring)[None], None


AttentionInterface.register(_TREE_ATTENTION, _tree_attention)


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


class BlockAttention:
    """On a CPU, backward fetches a block's keys again, so that no copy of them is kept."""

    def __init__(self, spans: Sequence[Span], device: torch.device):
        self._spans, self._device = spans, device
        self._blocks: list[Block] = []
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        window, sinks = scoring.window, scoring.sinks
        if not self._blocks:
            self._divide(features=q.shape[1] * q.shape[2])
        # PyTorch's public attention has neither caps nor sinks.
        folds = _has_own_backward(k, v) or bool(scoring.cap) or sinks is not None
        group = q.shape[1] // k.shape[1] if folds else 1
        if window not in self._masks:
            self._masks[window] = [self._mask(b, window, group, v.dtype) for b in self._blocks]
        blocks = list(zip(self._keys, self._masks[window], strict=True))
        if folds:
            output: Tensor = _Refetching.apply(q, k, v, sinks, blocks, scoring)
            return output
        outputs = [
            scaled_dot_product_attention(
                _fetch(queries),
                _fetch(k, keys),
                _fetch(v, keys),
                mask,
                scale=scoring.scale,
                enable_gqa=True,
            )
            for queries, (keys, mask) in zip(q.split(_heights(blocks)), blocks, strict=True)
        ]
        return torch.cat([output[0].transpose(0, 1) for output in outputs])

    def _divide(self, features: int) -> None:
        if self._device.type == "cpu":
            self._blocks = blocks_of(self._spans, call_cost=_CALL_ON_A_CPU // features)
        else:  # an accelerator scores pairs so fast that few large calls beat many tight ones
            self._blocks = blocks_of(self._spans, call_cost=1_000_000, max_queries=512)
        self._keys = [self._index(block) for block in self._blocks]

    def _index(self, block: Block) -> Tensor | slice:
        if (np.diff(block.keys) == 1).all():
            return slice(block.keys[0], block.keys[-1] + 1)
        return upload(block.keys, self._device)

    def _mask(self, block: Block, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        additive = np.where(block.visible(window), np.float32(0), np.float32("-inf"))
        return upload(additive.repeat(group, 0), self._device).to(dtype)


def _has_own_backward(k: Tensor, v: Tensor) -> bool:
    return k.is_cpu and k.shape == v.shape


class _Refetching(torch.autograd.Function):
    """The query heads of one key-value head go as further rows, which makes for larger products.

    A sink only adds to its softmax's sum. Given that sum, backward is the usual one.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, blocks: _Blocks, scoring: Scoring
    ) -> Tensor:
        group, outputs, sums = q.shape[1] // k.shape[1], [], []
        for queries, (keys, mask) in zip(_fold(q, group, blocks), blocks, strict=True):
            output, logsumexp = _attend(queries, _fetch(k, keys), _fetch(v, keys), mask, scoring)
            if sinks is not None:
                by_row = sinks.view(-1, group).repeat(1, len(mask) // group)
                output = output.mul_((logsumexp - by_row).sigmoid()[..., None])
                logsumexp = logsumexp.logaddexp(by_row)
            outputs.append(output)
            sums.append(logsumexp)
        result = _unfold(outputs, group)
        ctx.save_for_backward(q, k, v, sinks, result, *sums)
        ctx.blocks, ctx.scoring = blocks, scoring
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, result, *sums = ctx.saved_tensors
        group, blocks, of_qs = q.shape[1] // k.shape[1], ctx.blocks, []
        of_k, of_v, of_sinks = k.new_zeros(k.shape), v.new_zeros(v.shape), None
        folded = (_fold(states, group, blocks) for states in (gradients[0], q, result))
        for of_output, queries, output, logsumexp, (keys, mask) in zip(
            *folded, sums, blocks, strict=True
        ):
            inputs = of_output, queries, _fetch(k, keys), _fetch(v, keys), output, logsumexp
            of_q, *parts = _attend_backward(*inputs, mask, ctx.scoring)
            of_qs.append(of_q)
            for total, part in zip((of_k, of_v), parts, strict=True):
                if isinstance(keys, slice):
                    total[keys].add_(part[0].transpose(0, 1))
                else:
                    total.index_add_(0, keys, part[0].transpose(0, 1))
        if ctx.needs_input_grad[3]:
            shares = (sinks[:, None] - _unfold([s[..., None] for s in sums], group)).exp()
            of_sinks = -(shares * gradients[0] * result).sum((0, 2))
        return _unfold(of_qs, group), of_k, of_v, of_sinks, None, None


def _takes_products(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
    """PyTorch's kernel multiplies through MKL, and on a Zen plain products overtake it."""
    if scoring.cap or not _has_own_backward(k, v):
        return True
    is_fast = q.dtype == torch.float32 and onednn_takes_any_float32()
    return is_fast and q.numel() * k.shape[2] in _WORK_FOR_PRODUCTS


def _scores(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    scores = (q * scoring.scale) @ k.mT
    return scores.div_(scoring.cap).tanh_().mul_(scoring.cap) if scoring.cap else scores


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Any:
    """The output, and the log of the softmax's sums if backward or the sinks will need it."""
    if not _takes_products(q, k, v, scoring):
        return _FLASH(q, k, v, attn_mask=mask, scale=scoring.scale)
    with through_onednn(), torch.autocast(q.device.type, enabled=False):
        scores = _scores(_wide(q), _wide(k), scoring).add_(mask)
        sums = None if scoring.sinks is None else scores.logsumexp(-1)
        return (scores.softmax(-1) @ _wide(v)).to(v.dtype), sums


def _attend_backward(
    of_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Any, mask: Any, how: Scoring
) -> Any:
    scale, dtype = how.scale, v.dtype
    if not _takes_products(q, k, v, how):
        return _FLASH_BACKWARD(of_out, q, k, v, out, sums, 0.0, False, attn_mask=mask, scale=scale)
    of_out, q, k, v = map(_wide, (of_out, q, k, v))
    with through_onednn():
        scores = _scores(q, k, how)
        slope = 1 - (scores / how.cap).square_() if how.cap else None
        scores += mask
        weights = scores.softmax(-1) if sums is None else scores.sub_(sums[..., None]).exp_()
        of_scores = (of_out @ v.mT).sub_((of_out * out).sum(-1, keepdim=True)).mul_(weights)
        of_scores = of_scores if slope is None else of_scores.mul_(slope)
        parts = (of_scores @ k).mul_(scale), (of_scores.mT @ q).mul_(scale), weights.mT @ of_out
    return [part.to(dtype) for part in parts]


def _wide(states: Tensor) -> Tensor:
    """In bf16, a score of 40 would be off by up to an eighth."""
    return states.to(torch.promote_types(states.dtype, torch.float32)).contiguous()


def _heights(blocks: _Blocks) -> list[int]:
    return [len(mask) for _, mask in blocks]


def _fetch(by_node: Tensor, nodes: Tensor | slice = slice(None)) -> Tensor:
    """Those nodes, as [1, heads, nodes, dim]."""
    picked = by_node[nodes] if isinstance(nodes, slice) else by_node.index_select(0, nodes)
    return picked.transpose(0, 1)[None]


def _fold(states: Tensor, group: int, blocks: _Blocks) -> tuple[Tensor, ...]:
    """From [nodes, heads, dim] to a [1, key-value heads, nodes * group, dim] for each block."""
    by_head = states.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
    return torch.split(by_head.contiguous()[None], _heights(blocks), 2)


def _unfold(outputs: list[Tensor], group: int) -> Tensor:
    return torch.unflatten(torch.cat(outputs, 2)[0], 1, (-1, group)).transpose(0, 1).flatten(1, 2)
