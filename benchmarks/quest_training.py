"""`tiny` on 50-turn quests that do not fit its context: credit by turn beside the outcome alone."""

from pathlib import Path
from statistics import fmean
from typing import Any

import cyclopts

import mtrl

KEYS: dict[str, Any] = {"model": "tiny", "max_context_tokens": 256, "eval_episodes": 40}
WHOLE_EPISODES: dict[str, Any] = {"steps": 36}
SEGMENTS: dict[str, Any] = {"steps": 180, "segment_turns": 10}  # as many turns in all
ARMS = {
    "mt-grpo": {"trainer": "mt-grpo", **WHOLE_EPISODES},
    "grpo": {"trainer": "grpo", **WHOLE_EPISODES},
    "mt-grpo in segments": {"trainer": "mt-grpo", **SEGMENTS},
}


def main(out: Path, seeds: int = 3) -> None:
    print("", "trainer", "milestones before", "after", "success before", "after", "", sep=" | ")
    for name, own in ARMS.items():
        folders = (out / f"{name.replace(' ', '-')}-{seed}" for seed in range(seeds))
        runs = [
            mtrl.train("mtrl/long-quest", out=folder, seed=seed, resume=True, **KEYS, **own)
            for seed, folder in enumerate(folders)
        ]
        columns = (
            [100 * run["scores"][stage][measure] for run in runs]
            for measure in ("milestones", "success")
            for stage in ("warmup", "final")
        )
        cells = (f"{fmean(own):.1f}% ({', '.join(f'{v:.0f}' for v in own)})" for own in columns)
        print("", name, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
