"""Per-token losses. The learner sums them and divides by the size of the whole update."""

from torch import Tensor, maximum, minimum

_MAX_LOG_RATIO = 20.0


def importance_ratio(logprobs: Tensor, sampled_logprobs: Tensor) -> Tensor:
    return _log_ratio(logprobs, sampled_logprobs).exp()


def truncated_weights(old_logprobs: Tensor, sampled_logprobs: Tensor, cap: float) -> Tensor:
    """min(old / sampled, cap): it corrects for tokens that other weights or kernels drew."""
    return importance_ratio(old_logprobs, sampled_logprobs).clamp(max=cap)


def clipped_policy_loss(
    ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    """PPO's surrogate: -min(ratio * A, clip(ratio, 1 - clip, 1 + clip_high) * A)."""
    clipped = ratio.clamp(1 - clip, 1 + (clip_high or clip))
    return -minimum(ratio * advantages, clipped * advantages)


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """e^d - d - 1, with d = log reference - log policy. Its mean is KL(policy, reference)."""
    difference = _log_ratio(reference_logprobs, logprobs)
    return difference.expm1() - difference


def k2(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """Half the squared log-ratio. Near k3 on average, but one rare token cannot outweigh all."""
    return _log_ratio(logprobs, old_logprobs).square() / 2


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """Half the larger squared error: of the value, or of the value held within old ± clip."""
    held = values.clamp(old_values - clip, old_values + clip)
    return maximum((values - targets).square(), (held - targets).square()) / 2


def _log_ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Bounded before `exp`: an overflow would turn into NaN gradients even under a later clip."""
    return (top - bottom).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def supervised_loss(rows: object, logprobs: Tensor) -> Tensor:
    return -logprobs
