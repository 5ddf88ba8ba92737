"""Train an agent of the OpenAI Agents SDK: python agents_sdk.py [MODEL [STEPS]]"""

import sys
from typing import Any

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or the SDK would send each episode to OpenAI
STOCK = {f"A{n}": str(n * 7919 % 1000) for n in range(100, 200)}
ROWS = [{"question": f"How many {item} are left?", "answer": n} for item, n in STOCK.items()]


@function_tool
def count(item: str) -> str:
    """Count an item's stock."""
    return STOCK.get(item, "There is no such item.")


CLERK = Agent(name="Clerk", instructions="Answer with the number.", tools=[count])


async def agent(task: Any, session: Any) -> float:
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client))
        result = await Runner.run(CLERK, task.question, run_config=config, max_turns=3)
    return float(task.answers[0] in result.final_output.rstrip(".").split())


if __name__ == "__main__":
    import mtrl

    model, steps = [*sys.argv[1:], *["Qwen/Qwen3-0.6B", "20"][len(sys.argv) - 1 :]]
    options = {"agent": agent}
    result = mtrl.train("mtrl/agent", options=options, data=ROWS, model=model, steps=int(steps))
    print(f"{result['scores']['final']['success']:.0%} solved")
