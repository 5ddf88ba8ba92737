"""The paper's comparison and more, with `tiny`: seven trainers, five seeds, one and three hops.

Started again, it goes on where it stopped.
"""

import argparse
from pathlib import Path

from mtrl.cli import main as mtrl

MODEL = "tiny"
TRAINERS = "mt-grpo-paper,mt-grpo,grpo,grpo-merged,mt-grpo+branching,mt-ppo,ppo"
TOKENS_BY_HOPS = {1: 25_000, 3: 50_000}  # about 40 steps of either
FLAGS = "--seeds 5 --tasks-per-step 6 --group-size 8 --scorings 10 --eval-episodes 200 --resume"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/paper-comparison"))
    out = parser.parse_args().out
    for hops, tokens in TOKENS_BY_HOPS.items():
        line = f"compare mtrl/search-qa --model {MODEL} --trainers {TRAINERS} {FLAGS}"
        line += f" --options.hops {hops} --token-budget {tokens}"
        mtrl([*line.split(), "--out", str(out / f"{hops}-hop")])


if __name__ == "__main__":
    main()
