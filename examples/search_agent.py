"""An agent with no model: it searches for the name in the question, and answers from the page."""

import json
import re

import gymnasium as gym

import mtrl  # noqa: F401 (registers the environments)

env = gym.make("mtrl/search-qa")
messages, info = env.reset(options={"task": 0})
question = messages[-1]["content"]
print(question)

call = {"name": "search", "arguments": {"query": question.split()[-1].rstrip("?")}}
messages, reward, terminated, truncated, info = env.step(
    f"<tool_call>{json.dumps(call)}</tool_call>"
)
page = messages[-1]["content"]
print(f"{page}\nturn reward {reward:.2f}")

[town] = re.findall(r"Twinned with (\w+)", page)
messages, reward, terminated, truncated, info = env.step(f"<answer>{town}</answer>")
print(f"{town}\nfinal reward {reward:.2f}, success {info['success']}")
