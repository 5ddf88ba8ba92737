"""Time, memory and disk for a turn of a 100-turn and of a 1,000-turn quest, in a bounded context.

`tiny` plays through the sampler, with the journal on. Where it makes no call, it walks on, so that
every episode has its full length.
"""

import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from statistics import median
from time import process_time
from typing import Any

import cyclopts

from mtrl import registry
from mtrl.actions import call_text, parse_action
from mtrl.config import ModelConfig
from mtrl.envs import KeepLastTurns
from mtrl.rollouts.batch import Rollouts
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import to_json
from mtrl.trainers.arena import Arena, Request
from mtrl.trainers.model_sources import load_policy

ENV, TURNS = "mtrl/long-quest", 2


class _ToTheEnd(KeepLastTurns):
    def step(self, action: Any) -> Any:
        return super().step(action if parse_action(action).calls else call_text("walk", {}))


def _quest(length: int) -> _ToTheEnd:
    return _ToTheEnd(registry.make(ENV, length=length, split="test"), TURNS)


def _per_turn(arena: Arena, length: int, traced: bool) -> tuple[float, float, float]:
    rollouts = Rollouts(partial(_quest, length), 4)
    with tempfile.TemporaryDirectory() as folder:
        arena.journals = Path(folder)
        if traced:
            tracemalloc.start()
        started = process_time()
        episodes = arena.play(Request(rollouts, range(4), 1, [0], temperature=0))
        seconds, peak = process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        disk = sum(path.stat().st_size for path in Path(folder).iterdir())
    disk += sum(len(to_json(episode_record(episode, "eval", None))) for episode in episodes)
    turns = sum(len(episode.turns) for episode in episodes)
    assert turns == 4 * length
    return 1000 * seconds / turns, peak / turns / 1000, disk / turns / 1000


def main(repeats: int = 3) -> None:
    config = ModelConfig(model="tiny", keep_turns=TURNS)
    arena = Arena(config, load_policy(ENV, config))
    _per_turn(arena, 100, traced=False)
    timed = [[_per_turn(arena, n, traced=False)[0] for n in (100, 1000)] for _ in range(repeats)]
    _, memory, disk = zip(*(_per_turn(arena, n, traced=True) for n in (100, 1000)), strict=True)
    time = [median(own) for own in zip(*timed, strict=True)]
    print("| For each turn | 100 turns | 1,000 turns | Ratio |")
    rows = {"CPU time, ms": time, "Peak Python memory, kB": memory, "Disk, kB": disk}
    for name, (short, long) in rows.items():
        print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.2f} |")


if __name__ == "__main__":
    cyclopts.run(main)
