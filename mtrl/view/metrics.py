"""A run's metrics, as a series by step for each name."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from math import isfinite
from typing import Any

from mtrl.view.logs import Log, parse_line

WARM_UP, HELD_OUT = "warm-up ", "held-out "
TOKENS = "total_tokens"
_PREFIXES = {"train": "", "warmup": WARM_UP, "held_out": HELD_OUT, "validation": "validation "}
Series = dict[int, tuple[float, ...]]
"""For each step: its value, and then the ends of its 95% interval if it has one."""


class Metrics(Log):
    def _clear(self) -> None:
        super()._clear()
        self.series: dict[str, Series] = defaultdict(dict)
        self.last_step: dict[str, int] = {}
        """For each phase."""
        self.scored_episodes = Counter[str]()

    def _add(self, line: bytes, offset: int) -> None:
        record = parse_line(line)
        phase, step = record.get("phase"), record.pop("step", None)
        if not isinstance(phase, str) or not isinstance(step, int):
            raise ValueError("it needs a phase and a whole step")
        prefix = _PREFIXES.get(phase, f"{phase} ")
        if phase in ("held_out", "validation"):
            points = points_of_score(record, prefix)
            counts = _numbers(record)
            episodes = counts.get("episodes", 0) + counts.get("failed_episodes", 0)
            self.scored_episodes[phase] += int(episodes) if isfinite(episodes) else 0
        else:
            points = {prefix + name: (value,) for name, value in _numbers(record).items()}
        for name, point in points.items():
            self.series[name][step] = point
        self.last_step[phase] = step


def points_of_score(score: Mapping[str, Any], prefix: str) -> dict[str, tuple[float, ...]]:
    """Its means, and in a mixture the success on each environment."""
    try:
        points = {
            prefix + name: (float(score[name]), *map(float, interval))
            for name, interval in score["intervals"].items()
        }
        for env, member in score.get("by_env", {}).items():
            points[f"{env}/{prefix}success"] = points_of_score(member, "")["success"]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it is no score: {error!r}") from None
    return points


def _numbers(record: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in record.items() if isinstance(value, int | float)}
