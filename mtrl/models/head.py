"""From hidden states to the log-probs of chosen tokens. Logits exist only a chunk at a time."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mtrl.models.engine import log_probabilities, scaled
from mtrl.models.products import add_product, logits_of, wide_product

LOGITS_PER_CHUNK = 8_000_000  # under 32 MiB, above which malloc would map fresh pages each time
_ON_AN_ACCELERATOR = 16  # times as many
_SLICE_ON_A_CPU = 1_000_000  # logits that stay in the cache
_ALIGNMENT = 128
_SCALES = WeakKeyDictionary[Any, float]()


def logit_scale(model: Any) -> float:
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


def target_logprobs(head: Any, temperature: float, hidden: Tensor, targets: Tensor) -> Tensor:
    is_frozen = type(head) is nn.Linear and not any(p.requires_grad for p in head.parameters())
    if is_frozen and hidden.requires_grad:
        return _with_slope(head, temperature, hidden, targets)
    chunk = partial(checkpoint, _plain, use_reentrant=False) if hidden.requires_grad else _plain
    logits = LOGITS_PER_CHUNK * (1 if hidden.is_cpu else _ON_AN_ACCELERATOR)
    count = max(1, -(-len(hidden) * head.out_features // logits))
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    return torch.cat([chunk(head, temperature, *pair) for pair in chunks])


def _plain(head: Any, temperature: float, hidden: Tensor, targets: Tensor) -> Tensor:
    return log_probabilities(logits_of(head, hidden), temperature).gather(1, targets[:, None])[:, 0]


def _with_slope(head: Any, temperature: float, hidden: Tensor, targets: Tensor) -> Tensor:
    """For a frozen head: take the gradient now, and backward needs no logits at all.

    That of a log-prob, with respect to its hidden state, is (one-hot - probabilities) W / T. The
    chunks are slices of the vocabulary, so that W is read once, and the softmax is a running one.
    """
    size = _SLICE_ON_A_CPU if hidden.is_cpu else _ON_AN_ACCELERATOR * LOGITS_PER_CHUNK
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
            column = (targets[:, None] - start).clamp(0, len(weight) - 1)
            is_here = column == targets[:, None] - start
            chosen = torch.where(is_here, logits.gather(1, column), chosen)

            before, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            odds, shrink = logits.sub_(largest).exp_(), (before - largest).exp_()
            # Without the target's own share, a near-certain token keeps its small gradient exact.
            odds.scatter_(1, column, odds.gather(1, column) * ~is_here)
            others = others * shrink + odds.sum(1, keepdim=True)
            add_product(mixed.mul_(shrink), odds, weight.T)
        total = others + (chosen - largest).exp()
        slope = (others * head.weight[targets] - mixed) / (total * temperature)
    tangent = (hidden * slope).sum(1)
    result: Tensor = (chosen - largest - total.log())[:, 0] + (tangent - tangent.detach())
    return result
