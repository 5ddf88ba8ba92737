"""The default run beside SFT in the same time: python -m benchmarks.beside_sft STUDY OUT

Time is the processor's, so that other work on the machine does not change the comparison.
Run it again with the same OUT to go on after an interruption.
"""

import argparse
import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any, cast

import gymnasium as gym

from benchmarks.speed.jobs import SMOLLM2
from mtrl.config.commands import TINY
from mtrl.envs import ChatEnv
from mtrl.evaluation.scores import by_name
from mtrl.evaluation.stats import bootstrap_interval
from mtrl.runs.checkpoints import Checkpoints
from mtrl.runs.episodes import read_episodes
from mtrl.runs.folder import RunFolder
from mtrl.runtime.progress import Progress
from mtrl.training.api import open_run

Keys = dict[str, Any]
_GAMES = {"model": SMOLLM2, "eval_episodes": 100, "max_turn_tokens": 24}
_SMALL = _GAMES | {"options": {"train_games": 240}}
_LARGE = _GAMES | {"options": {"rooms": 4, "objects": 6, "quest_length": 8, "train_games": 240}}
_XQUAD = {"model": SMOLLM2, "options": {"top_k": 1}, "eval_episodes": 190, "max_turn_tokens": 96}
STUDIES: dict[str, tuple[str, Keys]] = {
    "built-in": ("mtrl/search-qa", {"model": TINY, "eval_episodes": 400}),
    "spider": ("mtrl/sql", {"max_turn_tokens": 256}),  # what a default run finds for Granite
    "xquad": ("mtrl/search-qa", _XQUAD),
    "w2-o3-q4": ("mtrl/textworld", _SMALL | {"warmup": 240, "steps": 16}),
    "w2-o3-q4-few": ("mtrl/textworld", _SMALL | {"max_demos": 32, "warmup": 96, "steps": 10}),
    "w4-o6-q8": ("mtrl/textworld", _LARGE | {"warmup": 240, "steps": 16}),
}
_RANDOM_EPISODES = 3


class Stopwatch(Progress):
    """It runs during the steps after the warm-up."""

    trainer, seconds, _started = "", 0.0, 0.0

    @contextmanager
    def bar(
        self, title: str, total: int, done: int = 0, at_once: int = 1
    ) -> Iterator[Callable[..., None]]:
        if title == self.trainer:
            self._started = process_time()
        yield lambda units=1: None

    def step(self, metrics: Any, episodes: Any) -> None:
        self.seconds = process_time() - self._started if self._started else 0.0


def train(env: str, keys: Keys, out: Path, after: Path | None = None, seconds: float = 0) -> float:
    """It returns the seconds of its steps. With `after`, it goes on from that run's warm-up."""
    record = out.with_name(f"{out.name}.seconds")
    if not record.is_file():
        watch = Stopwatch()
        if after:
            checkpoints = Checkpoints(RunFolder(after))
            state = checkpoints.latest_state()
            start = {"model": str(checkpoints.warmed_up(state))} if state.warmup_steps else {}
            keys = keys | start | {"warmup": 0}
        if (out / "checkpoints").is_dir() and Checkpoints(RunFolder(out)).latest_state().steps:
            raise SystemExit(f"{out} was interrupted while it was being timed; remove it")
        with open_run(
            env, keys, out, resume=out.exists(), progress=watch, is_alone=not after
        ) as loop:
            watch.trainer = loop.record.trainer.config.trainer
            if after:
                loop.adopt_score("base", state.scores["warmup"], state.solved["warmup"])
                loop.callbacks = [lambda _: watch.seconds < seconds]
            loop.run(export=False)
        record.write_text(str(watch.seconds))
    return float(record.read_text())


def random_policy(name: str, options: Keys, tasks: int) -> float:
    """Its success: it picks evenly among the actions, or the admissible commands."""
    listed = {"show_commands": True} if name == "mtrl/textworld" else {}
    rng, solved = random.Random(0), []
    with gym.make(name, split="test", **options, **listed) as env:
        for task in [*range(len(cast(ChatEnv, env.unwrapped).tasks))][:tasks] * _RANDOM_EPISODES:
            chat, info = env.reset(seed=rng.randrange(2**31), options={"task": task})
            while "success" not in info:
                if listed:
                    choices = chat[-1]["content"].rpartition("Commands: ")[2].split("; ")
                else:
                    choices = chat[0]["content"].rpartition(": ")[2].rstrip(".").split(", ")
                chat, *_, info = env.step(rng.choice(choices))
            solved.append(info["success"])
    return fmean(solved)


def scores(run: Path, stage: str) -> list[Keys]:
    return [
        {"success": float(e.success), "f1": e.metrics.get("f1", 0.0), "kind": e.kind}
        for e in read_episodes(RunFolder(run), stage)
    ]


def print_row(title: str, own: list[Keys], warm: list[Keys], seconds: float = 0) -> None:
    cells: list[str] = []
    for measure in ("success", "f1") if any(score["f1"] for score in warm) else ("success",):
        gains = [100 * (b[measure] - a[measure]) for a, b in zip(warm, own, strict=True)]
        gain = "{:+.1f} [{:+.1f}, {:+.1f}]".format(fmean(gains), *bootstrap_interval(gains))
        cells += f"{measure} {100 * fmean(score[measure] for score in own):.1f}", gain
    by_kind = by_name({score["kind"]: score["success"]} for score in own if score["kind"])
    cells += (f"{kind} {100 * fmean(by_kind[kind]):.1f}" for kind in sorted(by_kind))
    print(title, f"{seconds:.0f} s", *cells, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--keys", type=json.loads, default={}, help="more settings, as JSON")
    arguments = parser.parse_args()
    env, keys = STUDIES[arguments.study]
    keys, rl = keys | arguments.keys, arguments.out / "rl"
    arguments.out.mkdir(parents=True, exist_ok=True)
    if env == "mtrl/textworld":
        print(f"random policy | {random_policy(env, keys['options'], 100):.1%}", flush=True)
        with gym.make(env, split="train", **keys["options"]) as games:  # made now, and not timed
            for task in range(len(cast(ChatEnv, games.unwrapped).tasks)):
                games.reset(options={"task": task})

    seconds = train(env, keys, rl)
    warm = scores(rl, "warmup") or scores(rl, "base")
    print_row("before the warm-up", scores(rl, "base"), warm)
    print_row("the warm-up alone", warm, warm)
    print_row(name := keys.get("trainer", "the default"), scores(rl, "final"), warm, seconds)
    # With another seed it sees other demonstrations, unless max_demos holds it to the same few.
    sft = keys | {"trainer": "sft", "steps": 10**6, "seed": keys.get("seed", 0) + 1}
    title = "sft-same-demos" if keys.get("max_demos") else "sft-more-demos"
    spent = train(env, sft, arguments.out / title, after=rl, seconds=seconds)
    imitated = scores(arguments.out / title, "final")
    print_row(title, imitated, warm, spent)
    print_row(f"{name}, measured against that SFT", scores(rl, "final"), imitated, seconds)


if __name__ == "__main__":
    main()
