"""A comparison's page: who won, in the words of the terminal, and the curves of curves.png."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mtrl.comparison.config import Variant
from mtrl.runs.folder import COMPARE_CONFIG, is_in_use, read_record
from mtrl.view.curves import Chart, by_tokens, colour
from mtrl.view.folders import Folder, RunView
from mtrl.view.logs import counted
from mtrl.view.metrics import HELD_OUT

_Result = Mapping[str, Any]


class Comparison(Folder):
    def __init__(self, path: Path):
        super().__init__(path, COMPARE_CONFIG)
        self.runs: list[RunView] = []

    def trainers(self) -> dict[str, list[RunView]]:
        """In the order of its config, which is that of its table and its colours."""
        by_folder: dict[str, list[RunView]] = {}
        for run in self.runs:
            if run.competes:
                by_folder.setdefault(re.sub(r"-seed-\d+$", "", run.path.name), []).append(run)
        variants = (Variant.parse(str(text)) for text in self.config.get("trainers", ()))
        return {variant.title: by_folder.get(variant.folder_name, []) for variant in variants}

    def chart(self, metric: str) -> Chart:
        trainers = self.trainers()
        budgets = (run.config.get("token_budget") for runs in trainers.values() for run in runs)
        series = {name: [run.series() for run in runs] for name, runs in trainers.items()}
        return by_tokens(series, metric, next(budgets, None) or 0)

    def summary(self) -> dict[str, Any]:
        """One that is resumed with more trainers or seeds keeps its old result meanwhile."""
        from mtrl.comparison import report  # matplotlib is slow to import

        trainers, seeds = self.trainers(), self.config.get("seeds", 1)
        is_running = is_in_use(self.path)
        result = None if is_running else self.read(self.path / report.JSON, read_record)
        shown = {
            "name": self.name,
            "about": str(self.config.get("env", "")),
            "colours": {name: colour(number) for number, name in enumerate(trainers)},
            "problems": self.problems,
        }
        try:
            if result and [*result["trainers"]] == [*trainers] and len(result["seeds"]) == seeds:
                return shown | {
                    "state": "finished",
                    "verdict": _verdict(result),
                    "table": report.table(result),
                    "notes": [*report.notes(result), *result.get("warnings", ())],
                    "charts": _charts(result),
                }
        except (LookupError, TypeError, ValueError) as error:
            shown["problems"] = [f"{self.path / report.JSON} cannot be read: {error!r}."]
        done = sum(run.state == "finished" for seeded in trainers.values() for run in seeded)
        runs = counted(len(trainers) * seeds, "run")
        measures = {"Held-out success so far": "success", "Held-out tool use so far": "tool_use"}
        return shown | {
            "state": "running" if is_running else "stopped",
            "verdict": f"There is no verdict yet: {done:,} of {runs} finished.",
            "table": [],
            "notes": [] if is_running else ["Run its command again with --resume to go on."],
            "charts": [self.chart(HELD_OUT + m) | {"title": t} for t, m in measures.items()],
        }


def _verdict(result: _Result) -> str:
    """A trainer wins only if none of its paired differences from the others is within noise."""
    success = {name: figures["success"] for name, figures in result["trainers"].items()}
    best = max(success, key=success.__getitem__)
    lead = f"{success[best]:.1%}"
    if result.get("misleading"):
        return "There is no winner: so many episodes went unscored that these figures mislead."
    if len(success) == 1:
        return f"{best} reaches {lead}, with no other trainer to compare it with."
    close = [
        difference["minus"] if difference["trainer"] == best else difference["trainer"]
        for difference in result["differences"]
        if difference["within_noise"] and best in (difference["trainer"], difference["minus"])
    ]
    if not close:
        return f"{best} wins with {lead}. None of its leads is within noise."
    return f"There is no clear winner: {best}, at {lead}, is within noise of {_listed(close)}."


def _charts(result: _Result) -> list[Chart]:
    charts = []
    for measure in ("success", "tool_use"):
        lines = []
        for number, (name, figures) in enumerate(result["trainers"].items()):
            tokens, band = figures["curves"]["tokens"], figures["curves"][measure]
            points = list(zip(tokens, band["mean"], band["low"], band["high"], strict=True))
            lines.append({"name": name, "colour": colour(number), "points": points})
        charts.append(
            {
                "title": f"Held-out {measure.replace('_', ' ')}",
                "x": "sampled tokens",
                "end": result["token_budget"],
                "band": "range over seeds",
                "threshold": result["threshold"] if measure == "success" else None,
                "lines": lines,
            }
        )
    return charts


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
