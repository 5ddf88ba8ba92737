"""Time, memory and disk for a turn of a 100-turn and of a 1,000-turn quest, in a bounded context.

`tiny` plays through the sampler, with the journal on. Where it makes no call, it walks on, so that
every episode has its full length. Then the chat is left to grow, under `step` and under an agent.

python -m benchmarks.turn_cost
"""

import json
import tempfile
import tracemalloc
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import process_time
from timeit import timeit
from typing import Any

import cyclopts
import httpx

from benchmarks.scripted_inference import OneSampler, WholeTurns
from mtrl import registry
from mtrl.chat.actions import call_text, parse_action
from mtrl.config.commands import ModelConfig
from mtrl.envs import KeepLastTurns
from mtrl.envs.tool_env import ToolEnv
from mtrl.models.inference import LocalInference
from mtrl.models.policy import Policy
from mtrl.models.sources import load_policy, load_renderer
from mtrl.rollouts.collector import play
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import to_json
from mtrl.types import Task

ENV, TURNS = "mtrl/long-quest", 2
_ROWS = [{"question": "Walk.", "answer": "home"}]
CONFIG = ModelConfig(model="tiny", keep_turns=TURNS)


class _ToTheEnd(KeepLastTurns):
    def step(self, action: Any) -> Any:
        return super().step(action if parse_action(action).calls else call_text("walk", {}))


def _quest(length: int) -> _ToTheEnd:
    return _ToTheEnd(registry.make(ENV, length=length, split="test"), TURNS)


def _per_turn(policy: Policy, length: int, traced: bool) -> tuple[float, float, float]:
    envs, limits = EnvPool(partial(_quest, length), 4), Limits.of(CONFIG, policy.max_positions)
    with tempfile.TemporaryDirectory() as folder:
        requests = requests_for(
            range(4), 1, [0], limits, temperature=0, journals=Path(folder, "score")
        )
        if traced:
            tracemalloc.start()
        started = process_time()
        episodes = play(requests, envs, LocalInference({"": policy}))
        seconds, peak = process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        disk = sum(path.stat().st_size for path in Path(folder).iterdir())
    disk += sum(len(to_json(episode_record(episode, "eval", None))) for episode in episodes)
    turns = sum(len(episode.turns) for episode in episodes)
    assert turns == 4 * length
    return 1000 * seconds / turns, peak / turns / 1000, disk / turns / 1000


def _walk(steps: int) -> str:
    return "A long road."


def _clock_of_steps(turns: int) -> list[float]:
    env = ToolEnv(data=_ROWS, tools=[_walk], max_turns=turns + 1)
    env.reset(seed=0)
    return [process_time() for _ in range(turns + 1) if env.step(call_text("_walk", {"steps": 1}))]


def _clock_of_requests(requests: int) -> tuple[list[float], float]:
    """With it comes the time that JSON alone takes to carry the last request, in milliseconds."""
    clock, chat = list[float](), [{"role": "user", "content": "Walk."}]

    def agent(task: Task, session: Any) -> float:
        key = {"Authorization": f"Bearer {session.api_key}"}
        with httpx.Client(base_url=session.base_url, headers=key, trust_env=False) as client:
            for mile in range(requests + 1):
                reply = client.post("chat/completions", json={"messages": chat}).json()
                chat.extend(
                    [reply["choices"][0]["message"], {"role": "user", "content": f"{mile}"}]
                )
                clock.append(process_time())
        return 0.0

    make = partial(registry.make, "mtrl/agent", agent=agent, data=_ROWS, max_turns=requests + 2)
    renderer = load_renderer(ENV, CONFIG)
    turn = [(token, 0.0) for token in (*renderer.encode("On."), min(renderer.end_ids))]
    inference = OneSampler(renderer, WholeTurns(lambda asked: [turn] * len(asked)))
    with closing(EnvPool(make, 1)) as envs:
        play(requests_for([0], 1, [0], Limits(64)), envs, inference)
    return clock, 10 * timeit(lambda: json.loads(json.dumps(chat)), number=100)


def _early_and_late(clock: list[float]) -> tuple[float, float]:
    """In milliseconds, as the medians of the first and of the last 20."""
    costs = [1000 * (after - before) for before, after in pairwise(clock)]
    return median(costs[:20]), median(costs[-20:])


def main(repeats: int = 3, turns: int = 1000, requests: int = 400) -> None:
    lengths = max(10, turns // 10), turns
    policy = load_policy(ENV, CONFIG)
    _per_turn(policy, lengths[0], traced=False)
    timed = [[_per_turn(policy, n, traced=False)[0] for n in lengths] for _ in range(repeats)]
    _, memory, disk = zip(*(_per_turn(policy, n, traced=True) for n in lengths), strict=True)
    time = [median(times) for times in zip(*timed, strict=True)]
    print(f"| For each turn | {lengths[0]:,} turns | {turns:,} turns | Ratio |")
    rows = {"CPU time, ms": time, "Peak Python memory, kB": memory, "Disk, kB": disk}
    for name, (short, long) in rows.items():
        print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.2f} |")
    clock, for_json = _clock_of_requests(requests)
    print("| With the whole chat, ms | At turn 10 | At the last | Ratio |")
    clocks = {f"{turns:,} steps": _clock_of_steps(turns), f"{requests:,} requests": clock}
    for name, (early, late) in zip(clocks, map(_early_and_late, clocks.values()), strict=True):
        print(f"| {name} | {early:.2f} | {late:.2f} | {late / early:.2f} |")
    print(f"Writing and reading the last request as JSON takes {for_json:.2f} ms.")


if __name__ == "__main__":
    cyclopts.run(main)
