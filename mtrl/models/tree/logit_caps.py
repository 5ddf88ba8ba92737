"""The head's logits as the model finishes them: scaled, or under a soft cap as in Gemma 2."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mtrl.models.engine import log_probabilities
from mtrl.models.products import LOGITS_PER_CHUNK, logit_scale, logits_of


def scale_and_cap(model: Any) -> tuple[float, float | None]:
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return (1, cap) if cap else (logit_scale(model), None)


def finished(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap:
        return (logits / cap).tanh_() * cap
    return logits if scale == 1 else logits.mul_(scale)


def capped_logprobs(
    head: Any,
    cap: float,
    temperature: float,
    hidden: Tensor,
    targets: Tensor,
    allowed: Tensor | None = None,
) -> Tensor:
    """The targets' log-probs. Logits exist only a chunk at a time, in backward too."""

    def of_chunk(states: Tensor, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        logits = finished(logits_of(head, states), 1, cap)
        return log_probabilities(logits, temperature, mask).gather(1, tokens[:, None])[:, 0]

    # With fewer rows, reading the head would take longer than multiplying by it.
    rows = max(128 if hidden.is_cpu else 512, LOGITS_PER_CHUNK // head.out_features)
    given = (tensor.split(rows) for tensor in (hidden, targets, allowed) if tensor is not None)
    chunks = zip(*given, strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
