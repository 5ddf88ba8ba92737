"""Each trainer with its defaults, on search-qa and tiny: python benchmarks/trainers_on_tiny.py OUT

With --tune it scores training tasks under other seeds, which is how defaults are chosen.
"""

import argparse
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any

import mtrl

ENV = "mtrl/search-qa"
RL_ALONE = {"imitation": 0}
NO_LABELS = RL_ALONE | {"weights": {"evidence": 0, "wasted_search": 0}}
RUNS: dict[str, dict[str, Any]] = {
    "grpo": {"trainer": "grpo"},
    "grpo-merged": {"trainer": "grpo-merged"},
    "mt-grpo, as by default": {},
    "mt-grpo, without imitation": RL_ALONE,
    "mt-grpo, branching": RL_ALONE | {"branching": True},
    "mt-grpo, solved prefixes": RL_ALONE | {"solved_prefixes": True},
    "mt-grpo, no evidence labels": NO_LABELS,
    "mt-grpo, information gain in their place": NO_LABELS | {"information_gain": 0.5},
    "gigpo": {"trainer": "gigpo"},
    "mt-ppo, by token": {"trainer": "mt-ppo", "gae": "token"},
    "mt-ppo, by turn": {"trainer": "mt-ppo", "gae": "turn"},
    "dagger": {"trainer": "dagger"},
    "distill": {"trainer": "distill"},
    "sft": {"trainer": "sft"},
}
_TEACHER_STEPS, _TUNING_SEED = 100, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="the runs whose title holds this")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    shared: dict[str, Any] = {"model": "tiny", "progress": False}
    teacher = arguments.out / "teacher"
    taught = mtrl.train(
        ENV, trainer="sft", steps=_TEACHER_STEPS, out=teacher, resume=True, **shared
    )
    print("tiny", "the teacher", *(taught["scores"][s]["success"] for s in ("base", "final")))
    shared |= {"eval_split": "train"} if arguments.tune else {}
    first = _TUNING_SEED * arguments.tune
    for title, keys in ((title, keys) for title, keys in RUNS.items() if arguments.only in title):
        keys = shared | keys | ({"teacher": teacher} if title == "distill" else {})
        started, folder = process_time(), arguments.out / title.replace(" ", "-")
        results = [
            mtrl.train(ENV, seed=seed, out=folder / str(seed), **keys)
            for seed in range(first, first + arguments.seeds)
        ]
        solved = [100 * result["scores"]["final"]["success"] for result in results]
        by_seed = ", ".join(f"{own:.0f}" for own in solved)
        tokens = f"{fmean(result['tokens'] for result in results):,.0f} tokens"
        seconds = f"{(process_time() - started) / len(results):.0f} s"
        print(title, f"{fmean(solved):.1f}", by_seed, tokens, seconds, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
