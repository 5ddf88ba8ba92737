"""`mtrl/ask-and-tell` with `tiny`: both roles learning, and each beside a frozen partner."""

from pathlib import Path
from statistics import fmean
from typing import Any

import cyclopts
import numpy as np

import mtrl
from mtrl.comparison.config import CrossplayConfig
from mtrl.comparison.crossplay import run_crossplay
from mtrl.runs.folder import METRICS, RunFolder
from mtrl.runtime.progress import Progress

ENV, ROLES, TASKS = "mtrl/ask-and-tell", ("asker", "teller"), 200
ARMS = {"both": ROLES, "asker": ROLES[:1], "teller": ROLES[1:]}


def main(out: Path, seeds: int = 3, steps: int = 30) -> None:
    print("", "learning", "before", "after", *(f"{role}'s drift" for role in ROLES), "", sep=" | ")
    for name, learners in ARMS.items():
        keys: Any = {"model": "tiny", "learners": learners, "steps": steps, "eval_episodes": TASKS}
        runs = [out / f"{name}-{seed}" for seed in range(seeds)]
        scores = [
            mtrl.train(ENV, out=run, resume=True, seed=seed, **keys)["scores"]
            for seed, run in enumerate(runs)
        ]
        success = ([100 * own[stage]["success"] for own in scores] for stage in ("warmup", "final"))
        cells = [f"{fmean(own):.1f}% ({', '.join(f'{v:.0f}' for v in own)})" for own in success]
        lasts = [list(RunFolder(run).read_log(METRICS))[-1][1] for run in runs]
        drifts = [[last[f"{role}/drift"] for role in ROLES] for last in lasts]  # None if silent
        cells += (f"{drift:.2f}" for drift in np.array(drifts, dtype=float).mean(0))
        print("", name, *cells, "", sep=" | ", flush=True)

    together = [str(out / f"both-{seed}") for seed in range(seeds)]
    config = CrossplayConfig(runs=[*together, "tiny"], episodes=TASKS)
    result = run_crossplay(ENV, config, Progress())
    for player, row in zip(result["players"], result["success"], strict=True):
        print("", Path(player).name, *(f"{rate:.1%}" for rate in row), "", sep=" | ")


if __name__ == "__main__":
    cyclopts.run(main)
