"""A comparison as tables and curves."""

import csv
import re
from collections.abc import Mapping
from io import StringIO
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from mtrl.comparison.summary import CURVES
from mtrl.files.atomic import write_atomically
from mtrl.runs.folder import to_json
from mtrl.runs.plots import save_figure

TABLE, CSV, JSON, PICTURE = "results.md", "results.csv", "results.json", "curves.png"
_CSV_FIGURES = (
    *("learning_rate", "tool_use", "tokens_to_threshold", "seconds", "peak_memory_mb"),
    *("seconds_to_threshold", "rate_at_edge"),
)

Result = Mapping[str, Any]


def write_report(folder: Path, result: Result) -> None:
    write_atomically(folder / JSON, to_json(result, indent=2))
    write_atomically(folder / TABLE, _markdown(result).encode())
    write_atomically(folder / CSV, _csv(result).encode())
    save_figure(_curves(result), folder / PICTURE)


def table(result: Result) -> list[list[str]]:
    """A row of titles, and a row for each trainer."""
    first = next(iter(result["trainers"]))
    reach = [f"{unit} to {result['threshold']:.0%}" for unit in ("Tokens", "Seconds")]
    titles = ["Trainer", "Success, %", f"Minus {first}", "Rate", "Tool use", *reach]
    rows = [[*titles, "Seconds", "Peak MB"]]
    for name, figures in result["trainers"].items():
        seconds = figures.get("seconds_to_threshold")
        rows.append(
            [
                name,
                _points(figures, ""),
                _verdict(_against_first(result, name)),
                f"{figures['learning_rate']:g}",
                f"{figures['tool_use']:.0%}",
                _reach(figures),
                "" if seconds is None else f"{seconds:,.1f}",
                f"{figures['seconds']:,.0f}",
                f"{figures['peak_memory_mb']:,.0f}",
            ]
        )
    return rows


def notes(result: Result) -> list[str]:
    seeds = len(result["seeds"])
    starts = result.get("warm_start_success_by_seed")
    start = (
        f"from its seed's own warm start ({min(starts):.1%} to {max(starts):.1%})"
        if starts
        else f"at {result['warm_start']['success']:.1%}"
    )
    lines = [
        f"Each run starts {start} and samples {result['token_budget']:,} tokens.",
        f"Success is greedy, on {result['tasks']} held-out tasks.",
        f"Intervals (95%) cover the tasks and the {seeds} seeds; differences are paired in both."
        if seeds > 1
        else "One seed says nothing of how runs vary, so no difference is known to be real.",
    ]
    trainers = result["trainers"]
    for edge, remedy in (("lowest", "lower"), ("highest", "higher")):
        if names := [name for name in trainers if trainers[name].get("rate_at_edge") == edge]:
            lines.append(
                f"The best learning rate was at the edge of the search for "
                f"{', '.join(names)}: it was the {edge} one tried, so a {remedy} one may do better."
            )
    if all(len(figures["search"]) == 1 for figures in trainers.values()):
        lines.append("Learning rates were not searched.")
    if result.get("misleading"):
        lines.append("So many episodes went unscored that these figures mislead; see results.json.")
    return lines


def _against_first(result: Result, name: str) -> Result | None:
    pair = name, next(iter(result["trainers"]))
    return next((d for d in result["differences"] if (d["trainer"], d["minus"]) == pair), None)


def _points(figures: Result, sign: str) -> str:
    text = f"{100 * figures['success']:{sign}.1f}"
    if figures["interval"] is None:
        return text
    low, high = (f"{100 * bound:{sign}.1f}" for bound in figures["interval"])
    return f"{text} [{low}, {high}]"


def _verdict(difference: Result | None) -> str:
    if difference is None:
        return ""
    return _points(difference, "+") + (", within noise" if difference["within_noise"] else "")


def _reach(figures: Result) -> str:
    by_seed, middle = figures["tokens_to_threshold_by_seed"], figures["tokens_to_threshold"]
    reached = sum(tokens is not None for tokens in by_seed)
    return f"{'not reached' if middle is None else f'{middle:,.0f}'} ({reached}/{len(by_seed)})"


def _markdown(result: Result) -> str:
    titles, *rows = (
        [re.sub(r"([\\|*`<\[](?![+\-\d]))", r"\\\1", c) for c in r] for r in table(result)
    )
    lines = [f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows)]
    return "\n".join(
        [f"# {result['env']}", "", *lines, "", *notes(result), "", f"![]({PICTURE})", ""]
    )


def _csv(result: Result) -> str:
    rows = []
    for name, figures in result["trainers"].items():
        difference = _against_first(result, name) or {}
        # A spreadsheet would run a cell that begins like a formula.
        row = {"trainer": "'" * name.lstrip().startswith(tuple("=+-@")) + name}
        for column, source in (("success", figures), ("difference", difference)):
            low, high = source.get("interval") or (None, None)
            row |= {column: source.get("success"), f"{column}_low": low, f"{column}_high": high}
        row["within_noise"] = difference.get("within_noise")
        rows.append(row | {column: figures[column] for column in _CSV_FIGURES})
    text = StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _curves(result: Result) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2, width_ratios=(3, 2)), CURVES, strict=True):
        for name, figures in result["trainers"].items():
            tokens, band = figures["curves"]["tokens"], figures["curves"][measure]
            label = name.replace("$", r"\$").lstrip("_") if measure == "success" else None
            [line] = axes.plot(tokens, band["mean"], marker=".", label=label)
            axes.fill_between(
                tokens, band["low"], band["high"], color=line.get_color(), alpha=0.15, lw=0
            )
        title = f"Held-out {measure.replace('_', ' ')}"
        axes.set(title=title, xlabel="sampled tokens", ylim=(-0.02, 1.02))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.axes[0].axhline(result["threshold"], color="grey", ls=":", lw=1)
    figure.legend(loc="outside right upper", frameon=False, title="mean and range over seeds")
    return figure
