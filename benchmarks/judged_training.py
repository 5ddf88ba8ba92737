"""`mt-grpo` on search-qa with `tiny`: a verifiable turn reward, a judge's, and none."""

from pathlib import Path
from statistics import fmean
from typing import Any

import cyclopts

import mtrl
from mtrl.runs.folder import METRICS, RunFolder

ARMS = {
    "verifiable": ("mtrl/search-qa", {}),
    "judge": ("mtrl/search-qa-judged", {}),
    "none": ("mtrl/search-qa-judged", {"useful": 0}),
}


def main(out: Path, seeds: int = 5, steps: int = 40) -> None:
    print("", "turn reward", "before", "after", "mean over training", "", sep=" | ")
    for name, (env, weights) in ARMS.items():
        keys: Any = {"model": "tiny", "steps": steps, "weights": weights, "eval_episodes": 200}
        rows = []
        for seed in range(seeds):
            run = out / f"{name}-{seed}"
            scores = mtrl.train(env, out=run, resume=True, seed=seed, imitation=0, **keys)["scores"]
            sampled = fmean(record["success"] for _, record in RunFolder(run).read_log(METRICS))
            rows.append((scores["warmup"]["success"], scores["final"]["success"], sampled))
        columns = zip(*rows, strict=True)
        cells = (f"{fmean(own):.1%} ({min(own):.0%} to {max(own):.0%})" for own in columns)
        print("", name, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
