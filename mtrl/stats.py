"""95% intervals and tests, over tasks and over seeds."""

from collections.abc import Sequence
from math import comb, hypot, sqrt

import numpy as np
from numpy.typing import NDArray

_Z = 1.959964
_RESAMPLES = 10_000
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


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


def pass_at(k: int, samples: int, successes: int) -> float:
    """The chance that k of the samples hold a success (Chen et al., 2021)."""
    return 1 - comb(samples - successes, k) / comb(samples, k)


def sign_flip_test(differences: Sequence[float]) -> float:
    """Two-sided. Where every difference is 0 or ±1, it is McNemar's exact test."""
    sizes, counts = np.unique(np.abs([d for d in differences if d]), return_counts=True)
    seen, total = abs(sum(differences)) - 1e-9, int(counts.sum())
    if len(sizes) <= 1:
        far = (up for up in range(total + 1) if abs(2 * up - total) * sizes.sum() >= seen)
        return float(sum(comb(total, up) for up in far) / 2**total)
    ups = np.random.default_rng(0).binomial(counts, 0.5, (_RESAMPLES, len(counts)))
    return float((1 + (np.abs((2 * ups - counts) @ sizes) >= seen).sum()) / (1 + _RESAMPLES))


def seeds_and_tasks_interval(scores: NDArray[np.float64]) -> tuple[float, float] | None:
    """For the mean of [seed, task] scores, or of paired differences. None for one seed or task.

    Seeds are few, and a bootstrap of few values is far too narrow. So each source of noise gets
    Student's interval, and the two add in quadrature.
    """
    if min(scores.shape) < 2:
        return None
    means = scores.mean(axis=1), scores.mean(axis=0)
    spread = hypot(*(_student(len(m) - 1) * m.std(ddof=1) / sqrt(len(m)) for m in means))
    return float(scores.mean() - spread), float(scores.mean() + spread)


def _student(degrees: int) -> float:
    """The 97.5th percentile of Student's t; past the table, to within 0.001."""
    if degrees <= len(_STUDENT):
        return _STUDENT[degrees - 1]
    return _Z + 2.372 / degrees + 3.05 / degrees**2
