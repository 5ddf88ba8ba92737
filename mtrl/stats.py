"""95% intervals over tasks."""

from collections.abc import Sequence
from math import sqrt

import numpy as np

_Z = 1.959964
_RESAMPLES = 10_000


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """For a rate. Unlike the bootstrap, it stays honest at 0% and 100%."""
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    spread = _Z * sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(0.0, round(centre - spread, 12)), min(1.0, round(centre + spread, 12))


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """The percentile bootstrap of a mean. Given per-task differences, it is the paired one."""
    # Drawing counts of the distinct values is the same resampling, and is cheap for many tasks.
    distinct, counts = np.unique(values, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(values), counts / len(values), _RESAMPLES)
    low, high = np.percentile(draws @ distinct / len(values), [2.5, 97.5])
    return float(low), float(high)
