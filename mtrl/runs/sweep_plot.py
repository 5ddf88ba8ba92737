"""The picture of success against tokens, over thinking budgets."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mtrl.files.atomic import write_atomically


def draw_sweep(sweep: Sequence[Mapping[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    tokens, success = ([point[name] for point in sweep] for name in ("tokens", "success"))
    lows, highs = zip(*(point["intervals"]["success"] for point in sweep), strict=True)
    axes.plot(tokens, success, "o-")
    axes.vlines(tokens, lows, highs, alpha=0.5)
    budgets: dict[tuple[float, float], list[str]] = {}  # budgets that were never reached coincide
    for point in sweep:
        at = point["tokens"], point["success"]
        budgets.setdefault(at, []).append(str(point["thinking_budget"]))
    for at, names in budgets.items():
        axes.annotate(", ".join(names), at, xytext=(5, 5), textcoords="offset points")
    axes.set(xlabel="tokens sampled in an episode", ylabel="success (95%)", ylim=(-0.02, 1.08))
    axes.set_title("By thinking budget")
    axes.margins(x=0.1)
    picture = BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, picture.getvalue())
