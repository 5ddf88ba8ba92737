"""95% intervals and tests, over tasks and over seeds. SciPy is slow to load, so it loads late."""

from collections.abc import Sequence
from math import comb, hypot

import numpy as np
from numpy.typing import NDArray

_RESAMPLES = 10_000


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """For a rate. Unlike the bootstrap, it stays honest at 0% and 100%."""
    from scipy.stats import binomtest

    low, high = binomtest(round(successes), trials).proportion_ci(method="wilson")
    return float(low), float(high)


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """The percentile bootstrap of a mean. Given per-task differences, it is the paired one."""
    # Drawing counts of the distinct values is the same resampling, and is cheap for many tasks.
    distinct, counts = np.unique(values, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(values), counts / len(values), _RESAMPLES)
    low, high = np.percentile(draws @ distinct / len(values), [2.5, 97.5])
    return float(low), float(high)


def gain_interval(changes: Sequence[float]) -> tuple[float, float]:
    """For the mean of tasks' changes in success, each from -1 to 1.

    Where all agree, the bootstrap has no width. But a share of tasks up to Wilson's bound may not
    have been drawn, and those could have changed in any way.
    """
    if len(set(changes)) > 1:
        return bootstrap_interval(changes)
    change, unseen = changes[0], wilson_interval(0, len(changes))[1]
    return change - unseen * (1 + change), change + unseen * (1 - change)


def pass_at(k: int, samples: int, successes: int) -> float:
    """The chance that k of the samples hold a success (Chen et al., 2021)."""
    return 1 - comb(samples - successes, k) / comb(samples, k)


def sign_flip_test(differences: Sequence[float]) -> float:
    """Two-sided. Where every difference is 0 or ±1, it is McNemar's exact test."""
    from scipy.stats import binomtest

    if not (changes := [d for d in differences if d]):
        return 1.0
    sizes, counts = np.unique(np.abs(changes), return_counts=True)
    if len(sizes) == 1:
        return float(binomtest(sum(d > 0 for d in changes), len(changes)).pvalue)
    seen = abs(sum(changes)) - 1e-9
    ups = np.random.default_rng(0).binomial(counts, 0.5, (_RESAMPLES, len(counts)))
    return float((1 + (np.abs((2 * ups - counts) @ sizes) >= seen).sum()) / (1 + _RESAMPLES))


def seeds_and_tasks_interval(scores: NDArray[np.float64]) -> tuple[float, float] | None:
    """For the mean of [seed, task] scores, or of paired differences. None for one seed or task.

    Seeds are few, and a bootstrap of few values is far too narrow. So each source of noise gets
    Student's interval, and the two add in quadrature. Scores that all agree have no spread, though
    a rare task may differ, so it is at least as wide as Wilson's for an event that was never seen.
    """
    from scipy.stats import sem, t

    if min(scores.shape) < 2:
        return None
    means = scores.mean(axis=1), scores.mean(axis=0)
    spread = hypot(*(t.ppf(0.975, len(m) - 1) * sem(m) for m in means))
    spread = max(spread, wilson_interval(0, scores.shape[1])[1])
    return float(scores.mean() - spread), float(scores.mean() + spread)
