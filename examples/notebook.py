# %% From a list of dicts and a Python function to a trained model.
import mtrl
from mtrl.rewards import Transcript

stock = {f"A{n * 37 % 900 + 100}": str(n * 7919 % 1000) for n in range(600)}
news = ["{} has become {}. How many are left?", "{1} replaces {0}. How many are left?"]
asked = {item: news[n % 2].format(f"A{n + 100}", item) for n, item in enumerate(stock)}
rows = [{"question": asked[item], "answer": stock[item], "item": item} for item in stock]


def count(item: str) -> str:
    """Say how many of an item are in stock."""
    return stock.get(item, "No such item.")


def expert(episode: Transcript) -> str:
    call = f'{{"name": "count", "arguments": {{"item": "{episode.task.info["item"]}"}}}}'
    answer = f"<answer>{episode.task.answers[0]}</answer>"
    return answer if episode.steps else f"<tool_call>{call}</tool_call>"


# %% With no rubric, success is the reward. tiny is a small model that is made from the expert.
mtrl.register("shop/stock", options={"data": rows, "tools": [count], "expert": expert})
result = mtrl.train("shop/stock", model="tiny", steps=20, out="runs/stock")
print({stage: f"{scores['success']:.0%}" for stage, scores in result["scores"].items()})
