"""One training step of mt-grpo beside one of TRL's GRPOTrainer.

Both sides get the same model, tasks, group size, token limits, precision and LoRA, and
take as many optimiser steps. Each step runs in a process of its own, the sides in turn.
Results go to stdout, and progress to stderr; docs/speed.md explains them.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.speed.jobs import SMOLLM2, Figures, Keys, StepFailed, take_step, warmed_up
from benchmarks.speed.summary import seconds_of, summarise, table
from benchmarks.speed.trl_settings import ROWS, fastest, generations
from mtrl import registry
from mtrl.config.commands import TrainConfig
from mtrl.runs.folder import ADAPTER


@dataclass(frozen=True)
class Workload:
    env: str
    episode_tokens: int
    """Room enough for an episode, on average."""
    trl_on_a_cpu: tuple[str, int]
    """Its fastest generation and micro-batch on an AMD EPYC with AVX2."""
    keys: Keys = field(default_factory=dict)


_BATCH_KEYS = {"tasks_per_step", "group_size", "updates_per_step"}
_DEFAULT_RUN = (
    TrainConfig().model_dump(include=_BATCH_KEYS) | registry.require("mtrl/search-qa").train
)
_TUNED_ON = "cpu AVX2"
_DATA = {"hotpotqa": "hotpotqa/hotpot_dev_distractor_v1.json", "spider": "spider"}
"""Where MTRL_TEST_DATA holds each."""
_SPIDER_RUN = {
    "temperature": registry.require("mtrl/sql").train["temperature"],
    "max_turn_tokens": 128,
    "learning_rate": 2e-5,  # about where max_kl holds a run after its first step
}
WORKLOADS = {
    "default": Workload("mtrl/search-qa", 512, ("continuous-128", 2), _DEFAULT_RUN),
    "built-in": Workload("mtrl/search-qa", 512, ("continuous-128", 2)),
    "hotpotqa": Workload("mtrl/search-qa", 1536, ("continuous-256", 1)),
    "spider": Workload("mtrl/sql", 1024, ("continuous-256", 1), _SPIDER_RUN),
    "eight-turn": Workload("speed/eight-turn", 640, ("static", 1)),
    # At this temperature no two episodes agree for long, and no token can be guessed.
    "single-turn": Workload("speed/single-turn", 160, ("generate", 2), {"temperature": 2}),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print an object keyed by workload")
    add("--hotpotqa", type=Path, help="a HotpotQA file; by default the one in MTRL_TEST_DATA")
    add("--spider", type=Path, help="a Spider folder; by default the one in MTRL_TEST_DATA")
    add("--workloads", nargs="+", choices=WORKLOADS, help="by default all that have their data")
    add("--repeats", type=_at_least_one, default=3, help="steps of each side, on other tasks each")
    add("--tasks", type=_at_least_one, default=2, help="in a step, but for the workload default")
    add("--group-size", type=int, choices=range(2, 65, 2), default=8, metavar="EVEN")
    add("--model", default=SMOLLM2, help="it is warmed up first")
    add("--spider-model", default=TrainConfig().model, help="it gets no warm-up")
    tune = "find TRL's fastest settings first; by default unless the CPU has only AVX2"
    add("--tune", action=argparse.BooleanOptionalAction, help=tune)
    arguments = parser.parse_args()

    named, arguments.workloads = arguments.workloads, arguments.workloads or list(WORKLOADS)
    for name in [name for name in arguments.workloads if name in _DATA]:
        if getattr(arguments, name) is None and (data := os.environ.get("MTRL_TEST_DATA")):
            setattr(arguments, name, Path(data, _DATA[name]))
        if (path := getattr(arguments, name)) is None and not named:
            print(f"No {name}: give --{name} PATH, or set MTRL_TEST_DATA.", file=sys.stderr)
            arguments.workloads.remove(name)
        elif path is None or not path.exists():
            parser.error(f"--{name}: no such file or folder: {path}")
    return arguments


def measure(name: str, arguments: argparse.Namespace, machine: str) -> Figures:
    workload, on_cpu = WORKLOADS[name], machine.startswith("cpu")
    batch = {"tasks_per_step": arguments.tasks, "group_size": arguments.group_size}
    model = arguments.spider_model if name == "spider" else warmed_up(arguments.model)
    keys = {"model": model, **batch, **workload.keys}
    if name in _DATA:
        keys["data"] = str(getattr(arguments, name).resolve())
    ways = generations(
        workload.episode_tokens * keys["tasks_per_step"] * keys["group_size"], on_cpu
    )
    tunes = machine != _TUNED_ON if arguments.tune is None else arguments.tune
    if tunes or not on_cpu:
        settings = fastest(workload.env, keys | {"seed": arguments.repeats}, ways, on_cpu)
    else:
        way, rows = workload.trl_on_a_cpu
        settings = ways[way] | {ROWS: rows}

    # After its warm-up, a run holds the published weights and a LoRA. TRL gets the two merged.
    start = {} if name == "spider" else {"model": str(Path(model).with_name(ADAPTER))}
    ours, theirs = [], []
    for seed in range(arguments.repeats):
        ours.append(take_step(workload.env, keys | start | {"seed": seed}))
        theirs.append(take_step(workload.env, keys | {"seed": seed}, settings))
        seconds = f"mtrl {seconds_of(ours[-1]):.1f} s, TRL {seconds_of(theirs[-1]):.1f} s"
        print(f"{name} {seed + 1}/{arguments.repeats}: {seconds}", file=sys.stderr)
    return summarise(ours, theirs) | {"trl_settings": settings}


def main() -> None:
    arguments = parse_arguments()
    ask = (
        "import torch; from mtrl.models.loading import pick_device; "
        "print(pick_device('auto'), torch.backends.cpu.get_cpu_capability())"
    )
    machine = subprocess.check_output([sys.executable, "-c", ask], text=True).splitlines()[-1]
    try:
        results = {name: measure(name, arguments, machine) for name in arguments.workloads}
    except StepFailed as failure:
        sys.exit(str(failure))
    print(json.dumps(results, indent=2) if arguments.json else table(results))


def _at_least_one(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


if __name__ == "__main__":
    main()
