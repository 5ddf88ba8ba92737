"""How a step's time and memory grow with ten times the turns, and with ten times the batch.

python benchmarks/scaling.py [--json]
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.speed.jobs import SMOLLM2, Figures, Keys, take_step, warmed_up
from benchmarks.speed.summary import markdown, seconds_of

_FOUR_EPISODES = {"tasks_per_step": 1, "group_size": 4}
CASES: dict[str, tuple[str, Keys, Keys]] = {
    "4 to 40 turns": (
        "speed/eight-turn",
        {**_FOUR_EPISODES, "options": {"turns": 4}},
        {**_FOUR_EPISODES, "options": {"turns": 40}},
    ),
    "16 to 160 episodes": (
        "mtrl/search-qa",
        {"tasks_per_step": 2, "group_size": 8},
        {"tasks_per_step": 20, "group_size": 8},
    ),
}


def measures(step: Figures) -> dict[str, float]:
    return {
        "Distinct tokens": step["distinct_tokens"],
        "GFLOP that they and their attention need": (step["rollout_flops"] + step["update_flops"])
        / 1e9,
        "Tokens through the model": step["rollout_model_tokens"] + step["update_model_tokens"],
        "Seconds": seconds_of(step),
        "MB above the loaded model": step["peak_memory_mb"] - step["memory_before_mb"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--model", default=SMOLLM2, help="it is warmed up first")
    arguments = parser.parse_args()
    model, results = warmed_up(arguments.model), {}
    for case, (env, *sizes) in CASES.items():
        print(case, file=sys.stderr)
        small, large = (measures(take_step(env, {"model": model, **keys})) for keys in sizes)
        results[case] = {
            n: {"small": small[n], "large": large[n], "ratio": large[n] / small[n]} for n in small
        }
    cell = "{small:,.0f} to {large:,.0f}: {ratio:.1f}×".format_map
    rows = [[name, *(cell(case[name]) for case in results.values())] for name in small]
    print(json.dumps(results, indent=2) if arguments.json else markdown(["", *results], rows))


if __name__ == "__main__":
    main()
