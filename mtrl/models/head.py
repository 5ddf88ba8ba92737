"""From hidden states to the log-probs of chosen tokens. Logits exist only a chunk at a time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mtrl.models.engine import log_probabilities

LOGITS_PER_CHUNK = 8_000_000  # under 32 MiB, above which malloc would map fresh pages each time
_ON_AN_ACCELERATOR = 16  # times as many


def target_logprobs(head: Any, temperature: float, hidden: Tensor, targets: Tensor) -> Tensor:
    if not hidden.requires_grad:
        chunk = _plain
    elif type(head) is nn.Linear and not any(p.requires_grad for p in head.parameters()):
        chunk = _with_slope
    else:
        chunk = partial(checkpoint, _plain, use_reentrant=False)
    logits = LOGITS_PER_CHUNK * (1 if hidden.is_cpu else _ON_AN_ACCELERATOR)
    count = max(1, -(-len(hidden) * head.out_features // logits))
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    return torch.cat([chunk(head, temperature, *pair) for pair in chunks])


def _plain(head: Any, temperature: float, hidden: Tensor, targets: Tensor) -> Tensor:
    return log_probabilities(head(hidden), temperature).gather(1, targets[:, None])[:, 0]


def _with_slope(head: Any, temperature: float, hidden: Tensor, targets: Tensor) -> Tensor:
    """For a frozen head: take the gradient now, and backward needs no logits at all.

    That of a log-prob, with respect to its hidden state, is (one-hot - probabilities) W / T.
    """
    with torch.no_grad():
        logprobs = log_probabilities(head(hidden), temperature)
        picked = logprobs.gather(1, targets[:, None])
        excess = logprobs.exp_().scatter_(1, targets[:, None], picked.expm1())
        slope = (excess @ head.weight).to(picked.dtype) / -temperature
    tangent = (hidden * slope).sum(1)
    result: Tensor = picked[:, 0] + (tangent - tangent.detach())
    return result
