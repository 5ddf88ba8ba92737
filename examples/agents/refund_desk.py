"""A pydantic-ai agent with a tool and a typed result learns to follow a shop's refund rules.

python examples/agents/refund_desk.py [MODEL]
"""

import random
import sys
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_ai import Agent, RunContext, UnexpectedModelBehavior
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import mtrl
from mtrl.envs import AgentSession, Task

RULES = """Look up the customer's order, and then decide.
Replace a damaged item. Refund any other that is unopened. Decline the rest."""
ITEMS = ("kettle", "lamp", "jacket", "backpack", "toaster", "tent", "radio", "blender", "drill")
WISHES = ("Can I have my money back?", "Please send me a new one.", "What can you do for me?")
CONDITIONS = {
    "replace": ("arrived broken", "cracked in transit", "dented on delivery"),
    "refund": ("still sealed", "never unpacked", "in its unopened box"),
    "decline": ("used and working", "opened, with no fault", "worn from normal use"),
}


class Decision(BaseModel):
    action: Literal["replace", "refund", "decline"]


desk = Agent(instructions=RULES, output_type=Decision, deps_type=dict)


@desk.tool
async def look_up(context: RunContext[dict[str, Any]], order: int) -> str:
    """Give the condition of an order's item."""
    return str(context.deps["condition"] if order == context.deps["order"] else "No such order.")


async def agent(task: Task, session: AgentSession) -> float:
    """Only this function knows of mtrl. It points the agent at the policy, and scores it."""
    provider = OpenAIProvider(base_url=session.base_url, api_key=session.api_key)
    model = OpenAIChatModel(session.model, provider=provider)
    try:
        result = await desk.run(task.question, model=model, deps=dict(task.info))
    except UnexpectedModelBehavior:
        return 0.0
    return float(result.output.action == task.answers[0])


def tickets(count: int = 600) -> list[dict[str, Any]]:
    rng, rows = random.Random(0), []
    for order in rng.sample(range(1000, 10000), count):
        action = rng.choice(list(CONDITIONS))
        question = f"I am returning the {rng.choice(ITEMS)} of order {order}. {rng.choice(WISHES)}"
        condition = rng.choice(CONDITIONS[action])
        rows.append(
            {"question": question, "answer": action, "order": order, "condition": condition}
        )
    return rows


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-4.0-350m"
    options = {"agent": agent, "max_turns": 3}
    result = mtrl.train(
        "mtrl/agent", options=options, data=tickets(), model=model, steps=25, eval_episodes=60
    )
    print({stage: score["success"] for stage, score in result["scores"].items()})
