"""An environment of your own, trained from Python: python examples/multiply.py [MODEL]"""

import json
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path

import mtrl
from mtrl.envs import ChatEnv, Task
from mtrl.rewards import Transcript


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


class Multiply(ChatEnv):
    def load_tasks(self) -> list[Task]:
        rng = random.Random(0)
        pairs = [(rng.randrange(100, 1000), rng.randrange(100, 1000)) for _ in range(500)]
        return [Task(f"{a}x{b}", f"What is {a} times {b}?", (str(a * b),)) for a, b in pairs]

    def tools(self) -> list[Callable[..., int]]:
        return [multiply]

    def demonstrate(self) -> str:
        if self.transcript.steps:
            return f"<answer>{self.transcript.task.answers[0]}</answer>"
        a, b = map(int, re.findall(r"\d+", self.transcript.task.question))
        call = {"name": "multiply", "arguments": {"a": a, "b": b}}
        return f"<tool_call>{json.dumps(call)}</tool_call>"


def computed_the_product(transcript: Transcript) -> float:
    """1 if the first turn's call gave the answer. Later calls earn nothing, so none is farmed."""
    first, *later = transcript.steps
    return float(not later and any(r.text in transcript.task.answers for r in first.results))


if __name__ == "__main__":
    mtrl.register(Path(__file__).with_suffix(".yaml"))
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = mtrl.train("examples/multiply", model=model, warmup=16, steps=3, eval_episodes=20)
    for stage, scores in result["scores"].items():
        print(f"{stage}: {scores['success']:.0%} solved")
