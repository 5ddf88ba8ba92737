"""What a run's metrics show over time: its held-out scores, and signs of a collapse."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

_Scores = Mapping[str, Any]
_LEAST_PEAK = {"tool_use": 0.2, "success": 0.3}  # below that there was none to lose
_SHARE_OF_PEAK = {"tool_use": 0.25, "reward_std": 0.05, "success": 0.25}
_AVERAGED = ("success", "reward_std")
RECENT_STEPS = 3
NEAR_PERFECT = 0.95
COLLAPSE_LOG = logging.getLogger("mtrl.collapse")


def held_out_by_step(
    records: Iterable[_Scores], stages: Mapping[str, _Scores], steps: int
) -> dict[int, _Scores]:
    """From the log's `records`, and the scores of the `stages` before and after so many steps."""
    scores = {record["step"]: record for record in records if record["phase"] == "held_out"}
    for stage, step in (("warmup", 0), ("final", steps)):
        if stage in stages:
            scores[step] = stages[stage]
    return dict(sorted(scores.items()))


class Collapse:
    """Each collapse is told once, and again only after a recovery to half of the peak."""

    def __init__(self, tool_use: float = 0.0):
        self._peaks = {"tool_use": tool_use, "reward_std": 0.0, "success": 0.0}
        # One batch's is too noisy: with sparse rewards, all its groups may well score alike.
        self._recent = {name: deque[float](maxlen=RECENT_STEPS) for name in _AVERAGED}
        self._down: set[str] = set()

    def warnings(self, metrics: Mapping[str, Any]) -> list[str]:
        warnings = []
        for name, share in _SHARE_OF_PEAK.items():
            if metrics.get("phase") != "train" or (now := metrics.get(name)) is None:
                continue
            if name in _AVERAGED:
                self._recent[name].append(now)
                now = fmean(self._recent[name])
            peak = self._peaks[name] = max(self._peaks[name], now)
            if peak < _LEAST_PEAK.get(name, 0):
                continue
            if now > peak / 2 + 1e-9:
                self._down.discard(name)
            elif now <= share * peak + 1e-9 and name not in self._down:
                self._down.add(name)
                warnings.append(f"step {metrics['step']}: {_describe(name, metrics, peak)}")
        return warnings


def _describe(name: str, metrics: Mapping[str, Any], peak: float) -> str:
    if name == "tool_use":
        return f"tool use has collapsed, from {peak:.0%} of episodes to {metrics[name]:.0%}"
    if name == "success":
        return f"success has collapsed, from {peak:.0%}; the learning rate may be too high"
    solved = metrics.get("success", 0) >= NEAR_PERFECT
    return "reward variance has collapsed: " + (
        "nearly every task is solved, so little is left to learn"
        if solved
        else "a group's episodes score alike, so there is nothing to learn from"
    )
