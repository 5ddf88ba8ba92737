"""Pictures of a run's learning curve, and of success against thinking budgets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mtrl.files.atomic import atomic_file
from mtrl.runs.checkpoints import RunState
from mtrl.runs.folder import CURVE, METRICS, RunFolder
from mtrl.runs.trends import held_out_by_step

_RATES = ("success", "evidence", "milestones", "tool_use")


def draw_curve(run: RunFolder, state: RunState) -> None:
    """Supervised loss on the left; training rates and held-out success on the right.

    A game has a second row, with each role's drift and reward.
    """
    records = [record for _, record in run.read_log(METRICS)]
    roles = list(
        dict.fromkeys(k[:-6] for record in records for k in record if k.endswith("/drift"))
    )
    figure = Figure(figsize=(10, 7.2 if roles else 3.6), layout="constrained")
    (left, right), *below = figure.subplots(1 + bool(roles), 2, width_ratios=(1, 2), squeeze=False)
    for axes, name in zip(below[0] if roles else (), ("drift", "reward"), strict=False):
        for role in roles:
            axes.plot(*_series(records, "step", f"{role}/{name}"), label=role)
        axes.set(title=f"{name.capitalize()} by role", xlabel="step")
        axes.legend(frameon=False)

    left.plot(*_series([r for r in records if "demonstrations" in r], "demonstrations", "loss"))
    left.set(title="Supervised loss", xlabel="demonstrations")
    left.set_ylim(bottom=0)

    steps = [record for record in records if record["phase"] == "train"]
    for name in _RATES:
        if any(name in record for record in steps):
            label = f"{name.replace('_', ' ')}, sampled"
            right.plot(*_series(steps, "step", name), label=label, lw=2 if name == "success" else 1)
    held_out = held_out_by_step(records, state.scores, state.steps_of_the_model)
    for number, (step, score) in enumerate(held_out.items()):
        (low, high), mean = score["intervals"]["success"], score["success"]
        label = "_unlisted" if number else "success, held out (95%)"
        right.errorbar(step, mean, [[mean - low], [high - mean]], fmt="ko", capsize=3, label=label)
    right.set(title="After the warm-up", xlabel="step", ylim=(-0.02, 1.02))
    right.xaxis.set_major_locator(MaxNLocator(integer=True))
    if right.get_legend_handles_labels()[0]:
        right.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    save_figure(figure, run.path / CURVE)


def _series(
    records: Sequence[Mapping[str, Any]], x: str, y: str
) -> tuple[list[float], list[float]]:
    present = [record for record in records if record.get(y) is not None]
    return [record[x] for record in present], [record[y] for record in present]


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
    save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
