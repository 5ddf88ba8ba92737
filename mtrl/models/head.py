"""A model's head: its logits, and chosen tokens' log-probs.

Logits are in float32, and exist only a chunk at a time. A model may scale them, or put them under
a soft cap as Gemma 2 does.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mtrl.models.engine import log_probabilities, masked, scaled
from mtrl.models.products import add_product, product

_LOGITS_PER_CHUNK = 8_000_000  # under 32 MiB, above which malloc would map fresh pages each time
_ON_AN_ACCELERATOR = 16  # times as many
_SLICE_ON_A_CPU = 1_000_000  # logits that stay in the cache
_ALIGNMENT = 128
_LEAST_CAPPED_ROWS = 128
_SCALES = WeakKeyDictionary[Any, float]()


def scale_and_cap(model: Any) -> tuple[float, float | None]:
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return (1, cap) if cap else (_logit_scale(model), None)


def finished(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap:
        return (logits / cap).tanh_() * cap
    return logits if scale == 1 else logits.mul_(scale)


def logits_of(head: Any, hidden: Tensor) -> Tensor:
    """In at least float32: bf16 would round a logit of 20 by up to 0.06."""
    if not _is_narrow(hidden, head.weight):
        exact: Tensor = head(hidden)
        return exact
    logits = wide_product(hidden, head.weight)
    return logits if head.bias is None else logits + head.bias


def wide_product(x: Tensor, w: Tensor) -> Tensor:
    """x w', in float32 even where its factors are in bf16."""
    if not _is_narrow(x, w):
        return product(x, w)
    with torch.autocast(x.device.type, enabled=False):
        if not x.is_cuda:
            return x.float() @ w.float().T
        result: Tensor = _WideProduct.apply(x.bfloat16(), w.bfloat16())
        return result


def _is_narrow(x: Tensor, w: Tensor) -> bool:
    return w.dtype == torch.bfloat16 or torch.is_autocast_enabled(x.device.type)


class _WideProduct(torch.autograd.Function):
    """x w' from bf16, with the float32 sums kept as they are. PyTorch gives this no backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.save_for_backward(x, w)
        return torch.mm(x, w.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, w), by_row = ctx.saved_tensors, gradients[0].bfloat16()
        return by_row @ w, by_row.T @ x if ctx.needs_input_grad[1] else None


def _logit_scale(model: Any) -> float:
    """What the model multiplies its head's output by, as Granite and Cohere do.

    Each family has another name for it, so the model is shown known logits, once.
    """
    if model not in _SCALES:
        known = torch.tensor([1.0, 64.0], device=model.device)
        head, ids = model.get_output_embeddings(), known.long()[None]

        def instead(_: Any, __: Any, logits: Tensor) -> Tensor:
            return known[:, None].expand(logits.shape).clone()

        with torch.no_grad(), head.register_forward_hook(instead):
            scale, at_64 = (
                model(ids.clamp(max=1), use_cache=False).logits[0, :, 0] / known
            ).tolist()
        if scale != at_64:
            raise NotImplementedError("it caps its logits")
        _SCALES[model] = scale
    return _SCALES[model]


def target_logprobs(
    head: Any,
    cap: float | None,
    temperature: float,
    hidden: Tensor,
    targets: Tensor,
    allowed: Tensor | None = None,
) -> Tensor:
    """`allowed` is a grammar's masks, as `mask_bits` gives them."""
    learns = torch.is_grad_enabled() and any(p.requires_grad for p in head.parameters())
    if type(head) is nn.Linear and not (learns or cap):
        return _by_slices(head, temperature, hidden, targets, allowed)

    def of_chunk(states: Tensor, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        logits = finished(logits_of(head, states), 1, cap)
        return log_probabilities(logits, temperature, mask).gather(1, tokens[:, None])[:, 0]

    run = partial(checkpoint, of_chunk, use_reentrant=False) if hidden.requires_grad else of_chunk
    logits = _LOGITS_PER_CHUNK * (1 if hidden.is_cpu else _ON_AN_ACCELERATOR)
    count = max(1, -(-len(hidden) * head.out_features // logits))
    if cap:  # these vocabularies are so large that a chunk would cost more to read than to multiply
        count = min(count, max(1, -(-len(hidden) // _LEAST_CAPPED_ROWS)))
    given = (part.tensor_split(count) for part in (hidden, targets, allowed) if part is not None)
    return torch.cat([run(*chunk) for chunk in zip(*given, strict=True)])


def _by_slices(
    head: Any, temperature: float, hidden: Tensor, targets: Tensor, allowed: Tensor | None
) -> Tensor:
    """For a frozen head: take the gradient now, and backward needs no logits at all.

    That of a log-prob, with respect to its hidden state, is (one-hot - probabilities) W / T. The
    chunks are slices of the vocabulary, so that W is read once, and the softmax is a running one.
    """
    size = _SLICE_ON_A_CPU if hidden.is_cpu else _ON_AN_ACCELERATOR * _LOGITS_PER_CHUNK
    width = max(1, size // len(hidden) // _ALIGNMENT) * _ALIGNMENT
    with torch.no_grad():
        mixed = scaled(torch.zeros_like(hidden), 1)
        chosen, others, largest = mixed.new_zeros(3, len(hidden), 1)
        largest -= torch.inf
        for start in range(0, head.out_features, width):
            weight = head.weight[start : start + width]
            logits = wide_product(hidden, weight)
            if head.bias is not None:
                logits += head.bias[start : start + width]
            logits = scaled(logits, temperature)
            logits = logits if allowed is None else masked(logits, allowed[:, start // 8 :])
            column = (targets[:, None] - start).clamp(0, len(weight) - 1)
            is_here = column == targets[:, None] - start
            chosen = torch.where(is_here, logits.gather(1, column), chosen)

            before, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            odds, shrink = logits.sub_(largest).exp_(), (before - largest).exp_()
            # Without the target's own share, a near-certain token keeps its small gradient exact.
            odds.scatter_(1, column, odds.gather(1, column) * ~is_here)
            others = others * shrink + odds.sum(1, keepdim=True)
            if hidden.requires_grad:
                add_product(mixed.mul_(shrink), odds, weight.T)
        total = others + (chosen - largest).exp()
        logprobs: Tensor = (chosen - largest - total.log())[:, 0]
        if not hidden.requires_grad:
            return logprobs
        slope = (others * head.weight[targets] - mixed) / (total * temperature)
    tangent: Tensor = (hidden * slope).sum(1)
    return logprobs + (tangent - tangent.detach())
