"""From the runs of each trainer to the figures of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, pairwise
from math import inf
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtrl.errors import UsageError
from mtrl.evaluation.stats import seeds_and_tasks_interval
from mtrl.runs.checkpoints import Checkpoints, RunState
from mtrl.runs.folder import METRICS, RunFolder

CURVES = ("success", "tool_use")


@dataclass(frozen=True)
class Trial:
    state: RunState
    scorings: list[tuple[int, dict[str, Any]]]
    """The tokens spent so far, and the score then."""
    clock: Sequence[tuple[int, float]] = ()
    """After each step: the tokens spent so far, and the seconds that the steps have taken."""

    @classmethod
    def read(cls, path: Path) -> "Trial":
        run = RunFolder.existing(path)
        state = Checkpoints(run).latest_state()
        if "final" not in state.scores:
            raise UsageError(f"{path} has lost its last checkpoint; remove that run's folder")
        records = [record for _, record in run.read_log(METRICS)]
        midway = (record for record in records if record["phase"] == "held_out")
        steps = [record for record in records if record["phase"] == "train"]
        seconds = accumulate(step["seconds"] for step in steps)
        clock = list(zip((step["total_tokens"] for step in steps), seconds, strict=True))
        scorings = [
            (0, state.scores["warmup"]),
            *((record["total_tokens"], record) for record in midway),
            (state.tokens, state.scores["final"]),
        ]
        return cls(state, scorings, clock)

    def curve(self, measure: str, at: list[float]) -> list[float]:
        """The last step overshoots the budget, and the curve must still end on the final score."""
        tokens = [min(spent, at[-1]) for spent, _ in self.scorings]
        values = [score.get(measure, 0.0) for _, score in self.scorings]
        return [float(value) for value in np.interp(at, tokens, values)]

    def tokens_to(self, threshold: float) -> float | None:
        """Where the line between scorings first reaches that success; None if it never does."""
        points = [(tokens, score["success"]) for tokens, score in self.scorings]
        if points[0][1] >= threshold:
            return 0.0
        for (start, low), (end, high) in pairwise(points):
            if high >= threshold:
                return float(start + (end - start) * (threshold - low) / (high - low))
        return None

    def seconds_to(self, threshold: float) -> float | None:
        """Those of training alone, without the scorings."""
        if (tokens := self.tokens_to(threshold)) is None:
            return None
        spent, seconds = np.transpose([(0, 0.0), *self.clock])
        return float(np.interp(tokens, spent, seconds))


@dataclass(frozen=True)
class Entrant:
    title: str
    rate: float
    search: dict[float, float | None]
    trials: Sequence[Trial]
    """One for each seed."""


def summarise(entrants: Sequence[Entrant], tokens: list[float], threshold: float) -> dict[str, Any]:
    listed = [[trial.state.solved["final"] for trial in entrant.trials] for entrant in entrants]
    # By trainer, seed and task. An unscored episode counts as unsolved.
    solved = np.nan_to_num(np.array(listed, dtype=float))
    by_title = {entrant.title: table for entrant, table in zip(entrants, solved, strict=True)}
    return {
        "tasks": solved.shape[2],
        "trainers": {e.title: _figures(e, by_title[e.title], tokens, threshold) for e in entrants},
        "differences": [
            _difference(later, earlier, by_title[later] - by_title[earlier])
            for earlier, later in combinations(by_title, 2)
        ],
    }


def _figures(
    entrant: Entrant, solved: NDArray[np.float64], tokens: list[float], threshold: float
) -> dict[str, Any]:
    trials = entrant.trials
    reached = [trial.tokens_to(threshold) for trial in trials]
    seconds = [trial.seconds_to(threshold) for trial in trials]
    return {
        "learning_rate": entrant.rate,
        "search": [{"learning_rate": rate, "success": s} for rate, s in entrant.search.items()],
        "rate_at_edge": _edge(entrant),
        "success": float(solved.mean()),
        "interval": _within(seeds_and_tasks_interval(solved), 0, 1),
        "success_by_seed": solved.mean(axis=1).tolist(),
        "tool_use": fmean(trial.state.scores["final"].get("tool_use", 0.0) for trial in trials),
        "tokens_to_threshold": _median(reached),
        "tokens_to_threshold_by_seed": reached,
        "seconds_to_threshold": _median(seconds),
        "seconds_to_threshold_by_seed": seconds,
        "seconds": fmean(trial.state.seconds["train"] for trial in trials),
        "peak_memory_mb": max(trial.state.peak_memory_mb for trial in trials),
        "curves": {"tokens": tokens} | {name: _band(trials, name, tokens) for name in CURVES},
    }


def _median(spent: Sequence[float | None]) -> float | None:
    """A run that never got there counts as the slowest."""
    middle = median(inf if cost is None else cost for cost in spent)
    return None if middle == inf else middle


def _edge(entrant: Entrant) -> str | None:
    """Whether the best rate was the lowest or highest tried, so that a better may lie beyond."""
    edges = {min(entrant.search): "lowest", max(entrant.search): "highest"}
    return edges.get(entrant.rate) if len(edges) > 1 else None


def _band(trials: Sequence[Trial], measure: str, tokens: list[float]) -> dict[str, list[float]]:
    curves = np.array([trial.curve(measure, tokens) for trial in trials])
    band = {"mean": curves.mean(axis=0), "low": curves.min(axis=0), "high": curves.max(axis=0)}
    return {name: values.tolist() for name, values in band.items()}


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
