"""Check and time every fast path on this machine's GPU. It needs no network and no download.

Without a GPU, the same code runs at toy sizes, and its speeds mean little. Each part has a process
of its own, so one that fails or hangs costs only its own figures; the exit status is then 1.
Results go to stdout, and progress to stderr. docs/gpus.md explains them.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.speed.jobs import QUIET, Figures  # noqa: E402

SHARES = {"host": 1, "0.5B": 2, "1.5B": 2, "7B": 3, "trl": 3, "hybrid": 6, "mamba": 6, "tiny": 3}
"""The parts in order. Each may take twice its share of the time that is left."""


def run_part(name: str, seconds: float, scratch: str) -> Figures:
    """A part prints a line of JSON for each result, so those before a crash are kept."""
    env = os.environ | QUIET | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "TMPDIR": scratch}
    command = [sys.executable, "-m", "benchmarks.gpu_parts", name]
    pipe, problem = subprocess.PIPE, None
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=pipe, start_new_session=True) as part:
        try:
            lines, _ = part.communicate(timeout=seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(part.pid, signal.SIGKILL) if os.name == "posix" else part.kill()
            if isinstance(stop, KeyboardInterrupt):
                raise
            lines, problem = part.communicate()[0], f"it was stopped after {seconds:.0f} s"
    figures: Figures = {}
    for line in lines.splitlines():
        figures |= json.loads(line)
    if problem or part.returncode:
        figures["error"] = problem or f"its process ended with status {part.returncode}"
    return figures


def flattened(figures: Figures, path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in figures.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{path}{name}/")
        else:
            yield path + name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the results as one object")
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--minutes", type=float, default=15, help="the most that it may take")
    arguments = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no part outlives it
    started, results = monotonic(), Figures()
    waiting = [name for name in SHARES if name in arguments.parts]
    with TemporaryDirectory() as scratch:
        while waiting:
            share = min(1, 2 * SHARES[waiting[0]] / sum(SHARES[name] for name in waiting))
            name, left = waiting.pop(0), 60 * arguments.minutes - (monotonic() - started)
            print(f"{name}, at {monotonic() - started:.0f} s", file=sys.stderr)
            results[name] = run_part(name, max(1, share * left), scratch)
    results = results.pop("host", {}) | results
    failed = [name for name, _ in flattened(results) if name.rpartition("/")[2] == "error"]
    results |= {"seconds": monotonic() - started, "failed": failed}
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        for name, value in flattened(results):
            print(f"{name:56} {value:.4g}" if isinstance(value, float) else f"{name:56} {value}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
