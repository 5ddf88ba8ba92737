"""The processor time that each trainer needs to reach a score, on episodes of 4 to 64 turns.

python -m benchmarks.horizons OUT

The protocol, which was fixed before the reported runs. Their seeds had also served earlier ones.

- Each seed makes a `tiny` of its own, since how much is left to learn differs a lot between them.
- For a seed, all trainers get that `tiny`, one rubric, and the same tasks.
- On the quests, each tried two sizes of step with seeds from 100 up, and takes the better one.
  On `search-4` they all take the size of `quest-16`, and on Taxi the default size.
- None of them imitates the expert where a group fails, or skips the tasks that it has solved.
- The score is that of the last three batches. On Taxi, whose batches vary more, it is of eight.
- A run ends at the threshold, or at `steps`. In that case its time is only a lower bound.
- Ratios are geometric means over seeds, with Student's 95% interval on their logarithms.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any, NamedTuple

import cyclopts
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import t as student

import mtrl
from mtrl.comparison.config import Variant
from mtrl.config.commands import with_defaults
from mtrl.runs.plots import save_figure

TRAINERS = ("mt-grpo", "grpo", "grpo-merged")
_KEYS = with_defaults({}, {"model": "tiny", "eval_episodes": 1})
_LARGE_STEPS = {"learning_rate": 1e-3, "max_kl": 0.16}


class Task(NamedTuple):
    title: str
    env: str
    measure: str
    threshold: float
    keys: dict[str, Any]
    window: int = 3
    keys_by_trainer: Mapping[str, dict[str, Any]] = {}


def _quest(length: int, threshold: float) -> Task:
    keys = {"options": {"length": length}, "max_context_tokens": 256, "steps": 30, **_LARGE_STEPS}
    return Task(f"long-quest, {length} turns", "mtrl/long-quest", "milestones", threshold, keys)


TASKS = {
    "search-4": Task(
        "search-qa, 4 turns", "mtrl/search-qa", "success", 0.6, {"steps": 30, **_LARGE_STEPS}
    ),
    "taxi": Task(
        "Taxi, about 13 turns", "mtrl/gymnasium", "success", 0.85, {"max_demos": 16, "steps": 60}, 8
    ),
    "quest-16": _quest(16, threshold=0.8),
    "quest-64": _quest(64, threshold=0.6)._replace(
        keys_by_trainer={"grpo": {"max_kl": 0.04}, "grpo-merged": {"max_kl": 0.04}}
    ),
}
Runs = dict[str, list[dict[str, Any]]]
"""For each trainer, by seed."""


def warm_start(task: Task, seed: int, out: Path) -> Path:
    """`tiny` as a folder, which spares each run the demonstrations that find it in the cache."""
    if not (out / "model").exists():
        keys: dict[str, Any] = _KEYS | task.keys | {"steps": 0, "start_seed": seed}
        mtrl.train(task.env, out=out, resume=True, progress=False, **keys)
    return out / "model"


def race(task: Task, model: Path, trainer: str, seed: int) -> dict[str, Any]:
    scores, clock = list[float](), list[float]()

    def is_short_of_it(metrics: dict[str, Any]) -> bool:
        scores.append(metrics[task.measure])
        clock.append(process_time())
        return len(scores) < task.window or fmean(scores[-task.window :]) < task.threshold

    keys: dict[str, Any] = _KEYS | task.keys | Variant.parse(trainer).keys()
    keys |= task.keys_by_trainer.get(trainer, {})
    keys |= {"model": str(model), "seed": seed, "imitation": 0, "task_sampler": "shuffled"}
    with TemporaryDirectory() as out:
        mtrl.train(task.env, out=out, callbacks=[is_short_of_it], progress=False, **keys)
    # No callback marks the start of the first step, so it counts as an average one.
    seconds = (clock[-1] - clock[0]) * len(clock) / (len(clock) - 1)
    reached = fmean(scores[-task.window :]) >= task.threshold
    return {"seconds": seconds, "reached": reached, "scores": scores}


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    logs = np.log(np.divide(ours, theirs))
    if len(logs) < 2:
        return f"{np.exp(logs.mean()):.2f}"
    margin = student.ppf(0.975, len(logs) - 1) * logs.std(ddof=1) / np.sqrt(len(logs))
    return "{:.2f} [{:.2f}, {:.2f}]".format(*np.exp(logs.mean() + np.array([0, -margin, margin])))


def draw(by_task: Mapping[str, Runs], path: Path) -> None:
    figure = Figure(figsize=(2.6 * len(by_task) + 0.8, 2.5), layout="constrained")
    panels = figure.subplots(1, len(by_task), sharey=True, squeeze=False)[0]
    for axes, (title, runs) in zip(panels, by_task.items(), strict=True):
        for row, of_trainer in enumerate(runs.values()):
            colour = "tab:gray" if row else "tab:blue"
            axes.barh(row, median(run["seconds"] for run in of_trainer), color=colour, alpha=0.35)
            for run in of_trainer:
                axes.plot(run["seconds"], row, "o" if run["reached"] else ">", color=colour, ms=5)
        axes.set_title(title, fontsize="medium")
        axes.set_yticks(range(len(runs)), runs)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    legend = "Processor seconds to a fixed score. Bars are medians, dots seeds, and ▶ fell short."
    figure.supxlabel(legend, fontsize="medium")
    save_figure(figure, path)


def main(
    out: Path,
    tasks: Sequence[str] = tuple(TASKS),
    trainers: Sequence[str] = TRAINERS,
    seeds: int = 5,
) -> None:
    """A run that `out` already holds is not taken again. A `+` marks one that fell short."""
    titles = {trainer: Variant.parse(trainer).folder_name for trainer in trainers}
    print("task", "trainer", "seconds by seed", "median", "the first's over it", sep=" | ")
    by_task: dict[str, Runs] = {}
    for name in tasks:
        runs = by_task[TASKS[name].title] = {title: [] for title in titles.values()}
        for seed in range(seeds):  # seed by seed, so that a busy spell slows every trainer alike
            model = warm_start(TASKS[name], seed, out / f"{name}-tiny-{seed}")
            for trainer, title in titles.items():
                if not (path := out / f"{name}-{title}-{seed}.json").exists():
                    run = race(TASKS[name], model, trainer, seed)
                    path.write_text(json.dumps(run), encoding="utf-8")
                runs[title].append(json.loads(path.read_text(encoding="utf-8")))
        for row in _rows(runs):
            print(name, *row, sep=" | ", flush=True)
    draw(by_task, out / "horizons.png")


def _rows(runs: Runs) -> Iterator[tuple[str, ...]]:
    first = next(iter(runs.values()))
    # A run that collapses is cheap, so its time would flatter the first trainer.
    is_known = all(run["reached"] for run in first)
    for title, of_trainer in runs.items():
        seconds = [run["seconds"] for run in of_trainer]
        cells = (f"{run['seconds']:.1f}{'+' * (not run['reached'])}" for run in of_trainer)
        share = ratio([run["seconds"] for run in first], seconds) if is_known else "none"
        yield title, ", ".join(cells), f"{median(seconds):.1f}", share


if __name__ == "__main__":
    cyclopts.run(main)
