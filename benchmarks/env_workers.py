"""The share of the ideal throughput that many episodes keep, when each tool call only waits.

The sampler answers at once, so the ideal is that all episodes take as long as one's calls do.
An untimed round comes first, in which Ray starts and the copies of the environment are made.
Of `model`, only the tokenizer is used.

python -m benchmarks.env_workers [--ray-address HOST:PORT]
"""

import time
from statistics import median

import cyclopts

import mtrl
from benchmarks.scripted_inference import OneSampler, WholeTurns
from mtrl.chat.actions import call_text
from mtrl.config.commands import ModelConfig
from mtrl.models.sources import load_renderer
from mtrl.rollouts.collector import play
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits

ENV = "benchmark/waiting"


def main(
    episodes: int = 512,
    turns: int = 30,
    seconds: float = 1.0,
    workers: tuple[int, ...] = (0, 2),
    repeats: int = 3,
    ray_address: str | None = None,
    model: str = "ibm-granite/granite-4.0-350m",
) -> None:
    def wait() -> str:
        """Wait."""
        time.sleep(seconds)
        return "Done."

    options = {"data": [{"question": "Wait.", "answer": "done"}], "tools": [wait]}
    mtrl.register(ENV, options=options | {"slow_tools": True, "max_turns": turns})
    renderer = load_renderer("mtrl/search-qa", ModelConfig(model=model, tool_format="tags"))
    ids = (*renderer.encode(call_text("wait", {})), min(renderer.end_ids))
    sampler = WholeTurns(lambda asked: [[(token, 0.0) for token in ids]] * len(asked))
    inference = OneSampler(renderer, sampler, repeatable=False)
    requests = requests_for([0] * episodes, 1, [0], Limits(len(ids)))
    print("| Workers | Calls a second | Share of the ideal | Trainer's CPU ms a call |")
    for count in workers:
        address = ray_address if count else None
        config = ModelConfig(parallel_episodes=episodes, env_workers=count, ray_address=address)
        rates, costs = [], []
        with pool_of(ENV, config, "all") as envs:
            for _ in range(1 + repeats):
                started, used = time.monotonic(), time.process_time()
                played = play(requests, envs, inference)
                calls = sum(len(turn.tool_calls) for e in played for turn in e.turns)
                assert calls == episodes * turns, played[0]
                rates.append(calls / (time.monotonic() - started))
                costs.append(1000 * (time.process_time() - used) / calls)
        rate, cost = median(rates[1:]), median(costs[1:])
        print(f"| {count} | {rate:.0f} | {rate * seconds / episodes:.0%} | {cost:.2f} |")


if __name__ == "__main__":
    cyclopts.run(main)
