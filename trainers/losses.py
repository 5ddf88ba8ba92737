"""Per-token losses. The learner sums them and divides by the tokens of the whole step."""

from torch import Tensor, minimum

_MAX_LOG_RATIO = 20.0


def importance_ratio(logprobs: Tensor, sampled_logprobs: Tensor) -> Tensor:
    """Bounded before `exp`: an overflow would turn into NaN gradients even under a later clip."""
    return (logprobs - sampled_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's surrogate: -min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A)."""
    return -minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
