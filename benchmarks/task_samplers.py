"""Ways of choosing tasks, in the same processor time: python -m benchmarks.task_samplers OUT

`mt-grpo` trains `tiny` on Taxi from the rewards alone, for several passes over its 240 starts.
Each seed makes its own `tiny` from 16 demonstrations, and is scored on the 60 held-out starts.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import cyclopts

import mtrl
from mtrl.rollouts.task_samplers import SAMPLERS

_KEYS = {"model": "tiny", "max_demos": 16, "imitation": 0, "steps": 10**6, "eval_episodes": 60}


def train(sampler: str, seed: int, seconds: float) -> dict[str, float]:
    clock, idle = list[float](), list[float]()

    def has_time(metrics: dict[str, Any]) -> bool:
        clock.append(process_time())
        idle.append(metrics["tokens_without_signal"])
        return clock[-1] - clock[0] < seconds

    keys: dict[str, Any] = _KEYS | {"task_sampler": sampler, "seed": seed, "start_seed": seed}
    with TemporaryDirectory() as out:
        result = mtrl.train("mtrl/gymnasium", out=out, callbacks=[has_time], progress=False, **keys)
    before, after = (100 * result["scores"][stage]["success"] for stage in ("warmup", "final"))
    return {"before": before, "after": after, "steps": len(clock), "idle": 100 * fmean(idle)}


def main(
    out: Path, samplers: Sequence[str] = tuple(SAMPLERS), seeds: int = 5, seconds: float = 100
) -> None:
    """A run that `out` already holds is not taken again."""
    out.mkdir(parents=True, exist_ok=True)
    runs: dict[str, list[dict[str, float]]] = {sampler: [] for sampler in samplers}
    for seed in range(seeds):  # seed by seed, so that a busy spell slows every sampler alike
        for sampler, own in runs.items():
            if not (path := out / f"{sampler}-{seed}.json").exists():
                path.write_text(json.dumps(train(sampler, seed, seconds)), encoding="utf-8")
            own.append(json.loads(path.read_text(encoding="utf-8")))
    print("tasks", "before, %", "after, %", "steps", "without signal, %", "by seed", sep=" | ")
    for sampler, own in runs.items():
        means = (f"{fmean(run[name] for run in own):.1f}" for name in own[0])
        print(sampler, *means, ", ".join(f"{run['after']:.0f}" for run in own), sep=" | ")


if __name__ == "__main__":
    cyclopts.run(main)
