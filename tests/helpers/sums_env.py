"""A user's own environment, whose parts break when a test says so."""

import json
from itertools import count

import yaml
from chat_servers import completion

import mtrl
from mtrl import registry
from mtrl.chat.actions import answer_text, call_text
from mtrl.envs.tool_env import ToolEnv

_names = count()


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def misspelt(a: int, b: int) -> int:
    return a + bb  # noqa: F821


def numbers_in(question):
    return [int(word) for word in question.removesuffix("?").split() if word.isdigit()]


def expert(transcript, tool="add"):
    a, b = numbers_in(transcript.task.question)
    return answer_text(str(a + b)) if transcript.steps else call_text(tool, {"a": a, "b": b})


def expert_of_misspelt(transcript):
    return expert(transcript, "misspelt")


def poor_expert(transcript):
    return answer_text("0") if transcript.steps else expert(transcript)


def nan_if_wrong(transcript):
    return 1.0 if transcript.solved else float("nan")


class FailsOnOne(ToolEnv):
    def solved(self):
        return {}["verdict"] if self.transcript.task == self.tasks[0] else super().solved()


def write_tasks(folder, numbers=range(100), answer=lambda n: n + 7):
    rows = (f"What is {n} plus 7?,{answer(n)}\n" for n in numbers)
    (folder / "sums.csv").write_text("question,answer\n" + "".join(rows))


def register(folder, name=None, env=None, score="mtrl.rewards.answers:solved", weight=1, **options):
    """Given the same name again, it acts as a new process would after the file was edited."""
    name = name or f"test/sums-{next(_names)}"
    if not (folder / "sums.csv").exists():
        write_tasks(folder)
    usual = {"data": "sums.csv", "tools": ["sums_env:add"], "expert": "sums_env:expert"}
    rubric = {"solved": {"score": score, "per": "outcome", "weight": weight}}
    bundle = {"options": usual | options, "rubric": rubric} | ({"env": env} if env else {})
    (folder / "sums.yaml").write_text(yaml.safe_dump({"version": 1, "bundles": {name: bundle}}))
    registry.BUNDLES.pop(name, None)
    registry.gym.registry.pop(name, None)
    mtrl.register(folder / "sums.yaml")
    return name


def agent(body, is_right=lambda a: True):
    """It calls the first tool, and then answers."""
    a, b = numbers_in(body["messages"][1]["content"])
    if len(body["messages"]) > 2:
        return completion(answer_text(str(a + b if is_right(a) else -1)))
    return completion(call_text(body["tools"][0]["function"]["name"], {"a": a, "b": b}))


def refusal(status, message, **fields):
    return status, {}, json.dumps({"error": {"message": message, **fields}}).encode()
