"""`mt-grpo` on search-qa with `tiny`: a verifiable turn reward, a judge's, and none."""

from pathlib import Path
from statistics import fmean

import cyclopts

import mtrl

ARMS = {
    "verifiable": ("mtrl/search-qa", {}),
    "judge": ("mtrl/search-qa-judged", {}),
    "none": ("mtrl/search-qa-judged", {"useful": 0}),
}


def main(out: Path, seeds: int = 5, steps: int = 40) -> None:
    print("", "turn reward", "success before", "success after", "evidence after", "", sep=" | ")
    for name, (env, weights) in ARMS.items():
        keys = {"model": "tiny", "steps": steps, "weights": weights, "eval_episodes": 200}
        runs = [
            mtrl.train(env, out=out / f"{name}-{seed}", resume=True, seed=seed, **keys)["scores"]
            for seed in range(seeds)
        ]
        columns = (("warmup", "success"), ("final", "success"), ("final", "evidence"))
        rates = ([100 * scores[stage][measure] for scores in runs] for stage, measure in columns)
        cells = (f"{fmean(own):.1f}% ({min(own):.0f} to {max(own):.0f})" for own in rates)
        print("", name, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
