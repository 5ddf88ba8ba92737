"""Take one step in this process: the argument is a job as JSON, and so is the last line printed."""

import json
import sys
from pathlib import Path
from typing import Any

import mtrl
from mtrl.config.commands import TrainConfig


def run(env: str, keys: dict[str, Any], trl: dict[str, Any] | None = None) -> dict[str, Any]:
    """With `trl`, its settings, the step is TRL's. Neither side imports the other's libraries."""
    mtrl.register(Path(__file__).with_name("bundles.yaml"))
    config = TrainConfig.parse(
        {"updates_per_step": 1, "max_turn_tokens": 96} | keys, "the benchmark"
    )
    if trl is None:
        from benchmarks.speed import ours

        return ours.step(env, config)
    from benchmarks.speed import theirs

    return theirs.step(env, config, trl)


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))))
