"""One part of benchmarks/gpu.py. It prints a line of JSON for each result or failure."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # it counts only before Triton is imported


def jobs_of(part: str) -> dict[str, Callable[[], Any]]:
    from benchmarks.gpu_parts import host, runs, speeds, twins
    from benchmarks.gpu_parts.models import machine, random_policy

    if part == "host":
        return {"machine": machine, "host_ms_per_step": host.ms_per_step}
    if part in ("trl", "hybrid", "mamba"):
        return {"step": partial(runs.step_beside_trl, "0.5B" if part == "trl" else part)}
    if part == "tiny":
        return {"learning": runs.tiny_learns}
    policy = random_policy(part)
    jobs = (*twins.CHECKS, speeds.decoding, speeds.training, speeds.short_update)
    return {job.__name__: partial(job, policy) for job in jobs}


def main(part: str) -> None:
    results = sys.stdout
    with redirect_stdout(sys.stderr):
        for name, job in jobs_of(part).items():
            try:
                figures = job()
            except Exception as error:
                traceback.print_exc()
                figures = {"error": f"{type(error).__name__}: {error}"[:300]}
            print(json.dumps({name: figures}), file=results, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
