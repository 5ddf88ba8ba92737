"""The processor time that each trainer needs to reach a score, on episodes of 4 to 64 turns.

python -m benchmarks.horizons OUT

The protocol, which was fixed before any reported seed ran:

- All trainers get one `tiny`, one rubric, the same tasks for a seed, and the same size of step.
  On 16-turn quests with seeds from 100 up, each did best with the larger of two sizes.
- None of them imitates the expert where a group fails.
- The score is that of the last three batches, whose tasks the model meets for the first time.
- A run ends at the threshold, or at `steps`. In that case its time is only a lower bound.
- Ratios are geometric means over seeds, with Student's 95% interval on their logarithms.
- `Horizon` deserves to be the default if, over all the quests together, the interval of its ratio
  to `mt-grpo` lies under 1.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any, NamedTuple

import cyclopts
import numpy as np
from scipy.stats import t as student

import mtrl
from mtrl.comparison.config import Variant
from mtrl.config.commands import with_defaults

WINDOW = 3
TRAINERS = ("benchmarks.credit_study.horizon:Horizon", "mt-grpo", "grpo", "grpo-merged")
_KEYS = with_defaults(
    {}, {"model": "tiny", "learning_rate": 1e-3, "max_kl": 0.16, "eval_episodes": 1}
)


class Task(NamedTuple):
    env: str
    measure: str
    threshold: float
    keys: dict[str, Any]


def _quest(length: int, threshold: float, steps: int) -> Task:
    keys = {"options": {"length": length}, "max_context_tokens": 256, "steps": steps}
    return Task("mtrl/long-quest", "milestones", threshold, keys)


TASKS = {
    "search-4": Task("mtrl/search-qa", "success", 0.6, {"steps": 30}),
    "quest-16": _quest(16, threshold=0.8, steps=30),
    "quest-64": _quest(64, threshold=0.6, steps=20),
}


def warm_start(task: Task, out: Path) -> Path:
    """`tiny` as a folder, which spares each run the demonstrations that find it in the cache."""
    if not (out / "model").exists():
        keys: dict[str, Any] = _KEYS | task.keys | {"steps": 0}
        mtrl.train(task.env, out=out, resume=True, progress=False, **keys)
    return out / "model"


def race(task: Task, model: Path, trainer: str, seed: int) -> dict[str, Any]:
    scores, clock = list[float](), list[float]()

    def is_short_of_it(metrics: dict[str, Any]) -> bool:
        scores.append(metrics[task.measure])
        clock.append(process_time())
        return len(scores) < WINDOW or fmean(scores[-WINDOW:]) < task.threshold

    keys: dict[str, Any] = _KEYS | task.keys | Variant.parse(trainer).keys()
    keys |= {"model": str(model), "seed": seed, "imitation": 0}
    with TemporaryDirectory() as out:
        mtrl.train(task.env, out=out, callbacks=[is_short_of_it], progress=False, **keys)
    # No callback marks the start of the first step, so it counts as an average one.
    seconds = (clock[-1] - clock[0]) * len(clock) / (len(clock) - 1)
    reached = fmean(scores[-WINDOW:]) >= task.threshold
    return {"seconds": seconds, "reached": reached, "scores": scores}


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    logs = np.log(np.divide(ours, theirs))
    if len(logs) < 2:
        return f"{np.exp(logs.mean()):.2f}"
    margin = student.ppf(0.975, len(logs) - 1) * logs.std(ddof=1) / np.sqrt(len(logs))
    return "{:.2f} [{:.2f}, {:.2f}]".format(*np.exp(logs.mean() + np.array([0, -margin, margin])))


def main(
    out: Path,
    tasks: Sequence[str] = tuple(TASKS),
    trainers: Sequence[str] = TRAINERS,
    seeds: int = 5,
) -> None:
    """A run that `out` already holds is not taken again. A `+` marks one that fell short."""
    titles = {trainer: Variant.parse(trainer).folder_name for trainer in trainers}
    print("task", "trainer", "seconds by seed", "median", "the first's over it", sep=" | ")
    for name in tasks:
        model = warm_start(TASKS[name], out / name)
        runs: dict[str, list[dict[str, Any]]] = {trainer: [] for trainer in trainers}
        for seed in range(seeds):  # seed by seed, so that a busy spell slows every trainer alike
            for trainer in trainers:
                if not (path := out / f"{name}-{titles[trainer]}-{seed}.json").exists():
                    run = race(TASKS[name], model, trainer, seed)
                    path.write_text(json.dumps(run), encoding="utf-8")
                runs[trainer].append(json.loads(path.read_text(encoding="utf-8")))
        seconds = {trainer: [run["seconds"] for run in runs[trainer]] for trainer in trainers}
        for trainer in trainers:
            cells = (f"{run['seconds']:.1f}{'+' * (not run['reached'])}" for run in runs[trainer])
            # A run that collapses is cheap, so its time would flatter the first trainer.
            is_known = all(run["reached"] for run in runs[trainers[0]])
            share = ratio(seconds[trainers[0]], seconds[trainer]) if is_known else "none"
            middle = f"{median(seconds[trainer]):.1f}"
            print(name, titles[trainer], ", ".join(cells), middle, share, sep=" | ", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
