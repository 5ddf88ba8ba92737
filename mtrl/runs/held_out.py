"""A run's held-out scores over training."""

from collections.abc import Iterable, Mapping
from typing import Any

_Scores = Mapping[str, Any]


def held_out_by_step(
    records: Iterable[_Scores], stages: Mapping[str, _Scores], steps: int
) -> dict[int, _Scores]:
    """From the log's `records`, and the scores of the `stages` before and after so many steps."""
    scores = {record["step"]: record for record in records if record["phase"] == "held_out"}
    for stage, step in (("warmup", 0), ("final", steps)):
        if stage in stages:
            scores[step] = stages[stage]
    return dict(sorted(scores.items()))
