"""Default RL steps of this checkout beside those of another, such as an earlier release.

    git worktree add ../mtrl-before b7a76ed
    python benchmarks/versus_checkout.py ../mtrl-before

Given `.` and `--own-keys`, it shows what a setting costs.

A shared machine's speed drifts by a third within seconds. So both run at once, and take turns on
the processor four times a second; each is charged for its own turns. It needs POSIX signals.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.speed.jobs import SMOLLM2, warmed_up  # noqa: E402

_TURN_SECONDS = 0.25
_RUN = """
import json, sys, time
import mtrl

def clock(metrics):
    print(json.dumps({**metrics, "ended": time.monotonic()}), flush=True)

keys = json.loads(sys.argv[1]) | {"out": sys.argv[2], "callbacks": [clock], "progress": False}
print(json.dumps(mtrl.train(keys.pop("env"), **keys)))
"""


class Side:
    def __init__(self, checkout: Path, keys: dict[str, Any], scratch: Path):
        scratch.mkdir()
        self._log, self._turns = scratch / "steps.jsonl", list[tuple[float, float]]()
        command = [sys.executable, "-c", _RUN, json.dumps(keys), str(scratch / "run")]
        env = os.environ | {"PYTHONPATH": str(checkout), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=checkout, env=env, stdout=log)
        self.process.send_signal(signal.SIGSTOP)

    def take_a_turn(self) -> None:
        started = time.monotonic()
        self.process.send_signal(signal.SIGCONT)
        time.sleep(_TURN_SECONDS)
        self.process.send_signal(signal.SIGSTOP)
        self._turns.append((started, time.monotonic()))

    def figures(self) -> dict[str, float]:
        if self.process.returncode:
            sys.exit(f"a run ended with status {self.process.returncode}")
        *steps, result = map(json.loads, self._log.read_text().splitlines())
        rollouts = updates = 0.0
        for step in steps:
            sampled = step["ended"] - step["update_seconds"]
            rollouts += self._own_seconds(sampled - step["rollout_seconds"], sampled)
            updates += self._own_seconds(sampled, step["ended"])
        return {
            "seconds": (rollouts + updates) / len(steps),
            "rollout_seconds": rollouts / len(steps),
            "update_seconds": updates / len(steps),
            "sampled_tokens": result["tokens"],
            "malformed_turns": [step.get("malformed_turns") for step in steps],
            "ratio_gap": max(step["ratio_gap"] for step in steps),
            "peak_memory_mb": result["peak_memory_mb"],
        }

    def _own_seconds(self, start: float, end: float) -> float:
        return sum(max(0, min(end, last) - max(start, first)) for first, last in self._turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--keys", type=json.loads, default={}, help="env and settings, as JSON")
    parser.add_argument("--own-keys", type=json.loads, default={}, help="for this checkout alone")
    arguments = parser.parse_args()
    if not (arguments.checkout / "mtrl" / "__init__.py").is_file():
        parser.error(f"{arguments.checkout} is not a checkout of mtrl")
    keys = {"env": "mtrl/search-qa", "warmup": 0, "eval_episodes": 1, "steps": arguments.steps}
    keys |= {"model": arguments.keys.get("model") or warmed_up(SMOLLM2), **arguments.keys}

    with TemporaryDirectory() as scratch:
        sides = {
            "this": Side(ROOT, keys | arguments.own_keys, Path(scratch, "this")),
            "other": Side(arguments.checkout.resolve(), keys, Path(scratch, "other")),
        }
        try:
            while running := [side for side in sides.values() if side.process.poll() is None]:
                for side in running:
                    side.take_a_turn()
        finally:
            for side in sides.values():
                side.process.kill()
        figures = {name: side.figures() for name, side in sides.items()}
    speedup = figures["other"]["seconds"] / figures["this"]["seconds"]
    print(json.dumps({"speedup": speedup, **figures}, indent=2))


if __name__ == "__main__":
    main()
