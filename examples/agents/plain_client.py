"""Train an agent that uses the plain `openai` client: python plain_client.py [MODEL [STEPS]]"""

import json
import sys
from typing import Any

import openai

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
COUNT = {"name": "count", "description": "Count an item's stock.", "parameters": PARAMETERS}
STOCK = {f"A{n}": str(n * 7919 % 1000) for n in range(100, 200)}
ROWS = [{"question": f"How many {item} are left?", "answer": n} for item, n in STOCK.items()]


def agent(task: Any, session: Any) -> float:
    tools: Any = [{"type": "function", "function": COUNT}]
    chat: list[Any] = [{"role": "user", "content": task.question}]
    with openai.OpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for turn in range(3):
            reply = client.chat.completions.create(model=session.model, messages=chat, tools=tools)
            chat.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return float(task.answers[0] in (message.content or "").rstrip(".").split())
            for call in message.model_dump()["tool_calls"]:
                item = str(json.loads(call["function"]["arguments"]).get("item"))
                result = STOCK.get(item, "There is no such item.")
                chat.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            if turn == 0 and chat[-1]["content"] in task.answers:
                session.reward(0.5, completion=reply.id)
    return 0.0


if __name__ == "__main__":
    import mtrl

    model, steps = [*sys.argv[1:], *["Qwen/Qwen3-0.6B", "20"][len(sys.argv) - 1 :]]
    options = {"agent": agent}
    result = mtrl.train("mtrl/agent", options=options, data=ROWS, model=model, steps=int(steps))
    print(f"{result['scores']['final']['success']:.0%} solved")
