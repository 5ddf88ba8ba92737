"""Charts as data: a line for each run, or in a comparison one for each trainer."""

from collections.abc import Mapping, Sequence
from math import ceil, isfinite
from typing import Any

import numpy as np

from mtrl.view.metrics import TOKENS, WARM_UP, Series

MAX_POINTS = 1000
_POINTS_OF_A_MEAN = 200
Chart = dict[str, Any]
RunSeries = Mapping[str, Series]


def colour(number: int) -> str:
    """Those that matplotlib gives its lines, so that a page and curves.png agree."""
    from matplotlib import colors, rcParams  # it is slow to import

    cycle = rcParams["axes.prop_cycle"].by_key()["color"]
    return colors.to_hex(cycle[number % len(cycle)])


def _thinned(points: Any, most: int = MAX_POINTS) -> Any:
    """At most so many points, evenly spaced, and ending with the last."""
    return points[::-1][:: max(1, ceil(len(points) / most))][::-1]


def by_step(runs: Mapping[str, RunSeries], metric: str) -> Chart:
    """A point is its step and value, and then the ends of its band."""
    lines = [
        {"name": name, "colour": colour(number), "points": _thinned(_finite(run.get(metric, {})))}
        for number, (name, run) in enumerate(runs.items())
    ]
    has_bands = any(len(point) > 2 for line in lines for point in line["points"][:1])
    return {
        "x": "warm-up step" if metric.startswith(WARM_UP) else "step",
        "band": "95% interval" if has_bands else "",
        "lines": lines,
    }


def by_tokens(trainers: Mapping[str, Sequence[RunSeries]], metric: str, budget: int) -> Chart:
    """Each trainer's mean over the seeds that have got so far, in a band from least to most."""
    lines = [
        {"name": name, "colour": colour(number), "points": _mean(seeds, metric, budget)}
        for number, (name, seeds) in enumerate(trainers.items())
    ]
    return {"x": "sampled tokens", "band": "range over seeds", "end": budget, "lines": lines}


def _mean(seeds: Sequence[RunSeries], metric: str, budget: int) -> list[list[float]]:
    curves = [curve for series in seeds if len(curve := _over_tokens(series, metric))]
    if not curves:
        return []
    for curve in curves if budget else ():  # each seed overshoots it by another amount
        curve[:, 0] = np.minimum(curve[:, 0], budget)
    # The seeds' steps end at slightly different counts, so each is read at the longest one's.
    grid = _thinned(max(curves, key=lambda curve: curve[-1, 0])[:, 0], _POINTS_OF_A_MEAN)
    slack = grid[-1] / len(grid)
    values = np.array(
        [
            np.where(grid <= x[-1] + slack, np.interp(grid, x, y), np.nan)
            for x, y in map(np.transpose, curves)
        ]
    )
    columns = grid, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0)
    return np.transpose(columns).tolist()  # type: ignore[no-any-return]


def _over_tokens(series: RunSeries, metric: str) -> Any:
    spent = {0: (0,), **series.get(TOKENS, {})}
    points = _finite(series.get(metric, {}))
    return np.array([(spent[step][0], value) for step, value, *_ in points if step in spent])


def _finite(series: Series) -> list[tuple[Any, ...]]:
    return [(step, *point) for step, point in sorted(series.items()) if isfinite(point[0])]
