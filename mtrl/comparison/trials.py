"""What a finished run has to say in a comparison."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from mtrl.errors import UsageError
from mtrl.runs.checkpoints import Checkpoints, RunState
from mtrl.runs.folder import METRICS, RunFolder


@dataclass(frozen=True)
class Trial:
    state: RunState
    scorings: list[tuple[int, dict[str, Any]]]
    """The tokens spent so far, and the score then."""

    @classmethod
    def read(cls, path: Path) -> "Trial":
        run = RunFolder.existing(path)
        state = Checkpoints(run).latest_state()
        if "final" not in state.scores:
            raise UsageError(f"{path} has lost its last checkpoint; remove that run's folder")
        midway = (record for _, record in run.read_log(METRICS) if record["phase"] == "held_out")
        scorings = [
            (0, state.scores["warmup"]),
            *((record["total_tokens"], record) for record in midway),
            (state.tokens, state.scores["final"]),
        ]
        return cls(state, scorings)

    def curve(self, measure: str, at: list[float]) -> list[float]:
        tokens = [spent for spent, _ in self.scorings]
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
