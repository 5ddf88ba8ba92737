"""`mt-grpo` with `tiny`: tasks in shuffled passes, against the sampler `disagreement`."""

from pathlib import Path
from statistics import fmean

import cyclopts

import mtrl
from mtrl.runs.folder import METRICS, RunFolder

ENVS = ("mtrl/search-qa", "mtrl/sql", "mtrl/support")


def main(out: Path, seeds: int = 3, steps: int = 30) -> None:
    titles = "environment", "tasks", "groups without signal", "before", "after", "tokens"
    print("", *titles, "", sep=" | ")
    for env, sampler in ((env, own) for env in ENVS for own in (None, "disagreement")):
        results, silent = [], list[float]()
        for seed in range(seeds):
            run = out / f"{env.rpartition('/')[2]}-{sampler or 'shuffled'}-{seed}"
            results.append(
                mtrl.train(
                    env,
                    model="tiny",
                    steps=steps,
                    task_sampler=sampler,
                    imitation=0,
                    seed=seed,
                    eval_episodes=240,
                    out=run,
                    resume=True,
                    progress=False,
                )
            )
            silent += (
                step["groups_without_signal"] for _, step in RunFolder(run).read_log(METRICS)
            )
        before = results[0]["scores"]["warmup"]["success"]
        after = [100 * result["scores"]["final"]["success"] for result in results]
        cells = [f"{fmean(silent):.0%}", f"{before:.1%}"]
        cells.append(f"{fmean(after):.1f}% ({', '.join(f'{own:.1f}' for own in after)})")
        cells.append(f"{fmean(result['tokens'] for result in results):,.0f}")
        print("", env, sampler or "shuffled", *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
