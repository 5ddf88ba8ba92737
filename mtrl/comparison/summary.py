"""From the runs of each trainer to the figures of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import inf
from statistics import fmean, median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtrl.comparison.trials import Trial
from mtrl.stats import bootstrap_interval, seeds_and_tasks_interval

CURVES = ("success", "tool_use")


@dataclass(frozen=True)
class Entrant:
    title: str
    rate: float
    search: dict[float, float | None]
    trials: Sequence[Trial]
    """One for each seed."""


def summarise(entrants: Sequence[Entrant], tokens: list[float], threshold: float) -> dict[str, Any]:
    solved = _solved(entrants)
    return {
        "tasks": solved.shape[2],
        "trainers": {
            entrant.title: _figures(entrant, own, tokens, threshold)
            for entrant, own in zip(entrants, solved, strict=True)
        },
        "differences": [
            _difference(
                entrants[later].title, entrants[earlier].title, solved[later] - solved[earlier]
            )
            for earlier, later in combinations(range(len(entrants)), 2)
        ],
    }


def _solved(entrants: Sequence[Entrant]) -> NDArray[np.float64]:
    """[trainer, seed, task], without the tasks whose episode failed in any run."""
    listed = [[trial.state.solved["final"] for trial in entrant.trials] for entrant in entrants]
    solved = np.array(listed, dtype=float)  # None becomes NaN
    kept: NDArray[np.float64] = solved[:, :, ~np.isnan(solved).any(axis=(0, 1))]
    return kept


def _figures(
    entrant: Entrant, solved: NDArray[np.float64], tokens: list[float], threshold: float
) -> dict[str, Any]:
    trials = entrant.trials
    reached = [trial.tokens_to(threshold) for trial in trials]
    middle = median(inf if spent is None else spent for spent in reached)
    return {
        "learning_rate": entrant.rate,
        "search": [{"learning_rate": rate, "success": s} for rate, s in entrant.search.items()],
        "success": float(solved.mean()),
        "interval": _within(seeds_and_tasks_interval(solved), 0, 1),
        "success_by_seed": solved.mean(axis=1).tolist(),
        "tool_use": fmean(trial.state.scores["final"].get("tool_use", 0.0) for trial in trials),
        "tokens_to_threshold": None if middle == inf else middle,
        "tokens_to_threshold_by_seed": reached,
        "seconds": fmean(trial.state.seconds["train"] for trial in trials),
        "peak_memory_mb": max(trial.state.peak_memory_mb for trial in trials),
        "curves": {"tokens": tokens} | {name: _band(trials, name, tokens) for name in CURVES},
    }


def _band(trials: Sequence[Trial], measure: str, tokens: list[float]) -> dict[str, list[float]]:
    by_point = list(zip(*(trial.curve(measure, tokens) for trial in trials), strict=True))
    low, high = zip(*map(bootstrap_interval, by_point), strict=True)
    return {"mean": list(map(fmean, by_point)), "low": list(low), "high": list(high)}


def _difference(trainer: str, other: str, gaps: NDArray[np.float64]) -> dict[str, Any]:
    interval = _within(seeds_and_tasks_interval(gaps), -1, 1)
    return {
        "trainer": trainer,
        "minus": other,
        "success": float(gaps.mean()),
        "interval": interval,
        "within_noise": interval is None or interval[0] <= 0 <= interval[1],
    }


def _within(interval: tuple[float, float] | None, low: float, high: float) -> list[float] | None:
    return None if interval is None else [max(low, interval[0]), min(high, interval[1])]
