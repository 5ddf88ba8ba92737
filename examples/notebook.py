# %% From a list of dicts and a Python function to a trained model.
import mtrl
from mtrl.rewards import Transcript

stock = {f"A{n}": str(n * 7919 % 1000) for n in range(100, 700)}
rows = [
    {"question": f"How many {sku} are left?", "answer": n, "sku": sku} for sku, n in stock.items()
]


def count(sku: str) -> str:
    """Say how many of an item are in stock."""
    return stock[sku]


def expert(episode: Transcript) -> str:
    call = f'{{"name": "count", "arguments": {{"sku": "{episode.task.info["sku"]}"}}}}'
    answer = f"<answer>{episode.task.answers[0]}</answer>"
    return answer if episode.steps else f"<tool_call>{call}</tool_call>"


# %% With no rubric, success is the reward. tiny is a small model that is made from the expert.
mtrl.register("shop/stock", options={"data": rows, "tools": [count], "expert": expert})
result = mtrl.train("shop/stock", model="tiny", steps=20, out="runs/stock")
print({stage: f"{scores['success']:.0%}" for stage, scores in result["scores"].items()})
