"""Starting the processes that the benchmarks measure. This one never loads torch."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from mtrl.files.cache import cache_folder
from mtrl.runs.folder import MODEL, RESULT

Keys = dict[str, Any]
Figures = dict[str, Any]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROOT = Path(__file__).resolve().parents[2]
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}


class StepFailed(RuntimeError):
    pass


def warmed_up(model: str) -> str:
    """The model after a warm-up on search-qa, which is made once and kept in the cache."""
    run = cache_folder() / "warmed-up" / hashlib.sha256(model.encode()).hexdigest()[:16]
    if not (run / RESULT).exists():
        train = ["train", "mtrl/search-qa", "--model", model, "--out", str(run), "--resume"]
        command = [sys.executable, "-m", "mtrl", *train, "--steps=0", "--eval-episodes=1"]
        command += ["--warmup=96", "--max-turn-tokens=96"]
        if status := subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit(status)
    return str((run / MODEL).resolve())


def take_step(env: str, keys: Keys, trl: Keys | None = None) -> Figures:
    """One step in a new process: TRL's if its settings are given, else ours."""
    job = json.dumps({"env": env, "keys": keys, "trl": trl})
    command = [sys.executable, "-m", "benchmarks.speed.side", job]
    done = subprocess.run(
        command, cwd=_ROOT, env=os.environ | QUIET, capture_output=True, text=True
    )
    if done.returncode:
        raise StepFailed(f"{job} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures
