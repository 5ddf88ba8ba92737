"""An agent that is a program of its own, with nothing but the standard library. To train it:

mtrl train mtrl/agent --data questions.csv --options.command "python examples/agents/program.py"
"""

import json
import os
from typing import Any
from urllib.request import Request, urlopen


def post(route: str, **body: Any) -> Any:
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    request = Request(
        f"{os.environ['OPENAI_BASE_URL']}/{route}", json.dumps(body).encode(), headers
    )
    with urlopen(request) as response:
        return json.load(response)


task = json.loads(os.environ["MTRL_TASK"])
chat = [{"role": "user", "content": f"{task['question']} Think it through."}]
draft = post("chat/completions", model="policy", messages=chat)
chat += [draft["choices"][0]["message"], {"role": "user", "content": "Now give only the answer."}]
answer = post("chat/completions", model="policy", messages=chat)["choices"][0]["message"]["content"]

if draft["choices"][0]["finish_reason"] == "length":
    post("rewards", reward=-0.2, completion=draft["id"])
print(json.dumps({"answer": answer}))  # mtrl checks it, so the program needs no gold answer
