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
from mtrl.models.inference import LocalInference
from mtrl.models.policy import Policy
from mtrl.models.sources import load_policy
from mtrl.rollouts.collector import play
from mtrl.rollouts.groups import Batch
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import to_json

ENV, TURNS = "mtrl/long-quest", 2
CONFIG = ModelConfig(model="tiny", keep_turns=TURNS)


class _ToTheEnd(KeepLastTurns):
    def step(self, action: Any) -> Any:
        return super().step(action if parse_action(action).calls else call_text("walk", {}))


def _quest(length: int) -> _ToTheEnd:
    return _ToTheEnd(registry.make(ENV, length=length, split="test"), TURNS)


def _per_turn(policy: Policy, length: int, traced: bool) -> tuple[float, float, float]:
    envs, limits = EnvPool(partial(_quest, length), 4), Limits.of(CONFIG, policy.max_positions)
    with tempfile.TemporaryDirectory() as folder:
        batch = Batch(envs, range(4), 1, [0], limits, temperature=0, journals=Path(folder, "score"))
        if traced:
            tracemalloc.start()
        started = process_time()
        episodes = play(batch, LocalInference({"": policy}))
        seconds, peak = process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        disk = sum(path.stat().st_size for path in Path(folder).iterdir())
    disk += sum(len(to_json(episode_record(episode, "eval", None))) for episode in episodes)
    turns = sum(len(episode.turns) for episode in episodes)
    assert turns == 4 * length
    return 1000 * seconds / turns, peak / turns / 1000, disk / turns / 1000


def main(repeats: int = 3) -> None:
    policy = load_policy(ENV, CONFIG)
    _per_turn(policy, 100, traced=False)
    timed = [[_per_turn(policy, n, traced=False)[0] for n in (100, 1000)] for _ in range(repeats)]
    _, memory, disk = zip(*(_per_turn(policy, n, traced=True) for n in (100, 1000)), strict=True)
    time = [median(own) for own in zip(*timed, strict=True)]
    print("| For each turn | 100 turns | 1,000 turns | Ratio |")
    rows = {"CPU time, ms": time, "Peak Python memory, kB": memory, "Disk, kB": disk}
    for name, (short, long) in rows.items():
        print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.2f} |")


if __name__ == "__main__":
    cyclopts.run(main)
