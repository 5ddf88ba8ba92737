"""A search agent that uses the `openai` client, beside `mtrl/search-qa` itself."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import cyclopts
import httpx
import openai

import mtrl
from benchmarks.speed.jobs import SMOLLM2, warmed_up
from mtrl import registry
from mtrl.envs import AgentSession, Task
from mtrl.envs.search.env import SearchQA
from mtrl.runs.folder import METRICS, RunFolder

ENV, TURNS = "mtrl/search-qa", 4
SYSTEM = "Answer the question.\nWhen you know, reply <answer>...</answer>"
HTTP = httpx.Client(limits=httpx.Limits(max_connections=None), timeout=600, trust_env=False)
"""The agents share it, since a new one loads the system's certificates."""
_GRADERS: dict[str, list[SearchQA]] = {"train": [], "test": []}


def search_agent(task: Task, session: AgentSession) -> float:
    """The bundle only grades its turns, so that both sides are trained on the same rewards."""
    client = openai.OpenAI(base_url=session.base_url, api_key=session.api_key, http_client=HTTP)
    idle = _GRADERS[task.info["split"]]
    grader = idle.pop() if idle else _bundle(task.info["split"])
    tools: Any = grader.reset(options={"task": task.info["number"]})[1]["tools"]
    chat: Any = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task.question}]
    for _ in range(TURNS):
        reply = client.chat.completions.create(model=session.model, messages=chat, tools=tools)
        chat.append(message := reply.choices[0].message.model_dump())
        seen, *_, info = grader.step(message)
        session.reward(sum(grader.rubric.of_the(info["rewards"], outcome=False).values()))
        if "success" in info or reply.choices[0].finish_reason == "length":
            break
        for call in message["tool_calls"] or ():
            query = str(json.loads(call["function"]["arguments"]).get("query", "")).strip()
            found = str(grader.search(query)) if query else "Error: the query is empty"
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": found})
        if not message["tool_calls"]:
            chat.append(seen[-1])  # the error
    info = info if "success" in info else grader.conclude()
    idle.append(grader)
    return sum(grader.rubric.of_the(info["rewards"], outcome=True).values())


def _bundle(split: str) -> SearchQA:
    return cast(SearchQA, registry.make(ENV, split=split).unwrapped)


def _register(name: str, agent: Any) -> str:
    rows = {
        split: [
            {
                "question": t.question,
                "answers": t.answers,
                "kind": t.kind,
                "split": split,
                "number": n,
            }
            for n, t in enumerate(_bundle(split).tasks)
        ]
        for split in _GRADERS
    }
    options = {"agent": agent, "data": rows["train"], "test_data": rows["test"], "max_turns": 32}
    agent_env = registry.require("mtrl/agent").env
    mtrl.register(name, env=agent_env, options=options, train=registry.require(ENV).train)
    return name


def _steps(run: Path) -> list[dict[str, Any]]:
    return [record for _, record in RunFolder(run).read_log(METRICS)]


app = cyclopts.App()


@app.command
def learning(out: Path, seeds: int = 3, steps: int = 40) -> None:
    """Both start from the bundle's `tiny`."""
    keys: Any = {"eval_episodes": 240, "resume": True, "progress": False}
    mtrl.train(ENV, model="tiny", steps=0, out=out / "start", **keys)
    keys |= {"model": out / "start", "lora_rank": 0, "warmup": 0, "learning_rate": 3e-4}
    keys["imitation"] = 0  # the agent has no expert
    for env in (ENV, _register("bench/search-agent", search_agent)):
        runs = [out / f"{env.rpartition('/')[2]}-{seed}" for seed in range(seeds)]
        results = [mtrl.train(env, out=o, seed=n, steps=steps, **keys) for n, o in enumerate(runs)]
        after = [100 * result["scores"]["final"]["success"] for result in results]
        taken = [step for run in runs for step in _steps(run)]
        print(
            f"{env}: {results[0]['scores']['base']['success']:.1%} to {fmean(after):.1f}%",
            f"({', '.join(f'{score:.1f}' for score in after)}),",
            f"{fmean(step['seconds'] for step in taken):.2f} s a step,",
            f"largest ratio gap {max(step['ratio_gap'] or 0 for step in taken):.0e},",
            f"continued {fmean(step.get('continued_rate', 1) for step in taken):.1%}",
        )


@app.command
def cost(out: Path, model: str = SMOLLM2, repeats: int = 3) -> None:
    """The first step from a warmed-up model, with a new seed each time, by turns."""
    keys: Any = {"model": warmed_up(model), "warmup": 0, "steps": 1, "eval_episodes": 1}
    keys["imitation"] = 0
    steps: dict[str, list[Any]] = {ENV: [], _register("bench/search-agent", search_agent): []}
    for seed in range(repeats):
        for env, logged in steps.items():
            run = out / f"{env.rpartition('/')[2]}-{seed}"
            mtrl.train(env, out=run, seed=seed, progress=False, **keys)
            logged += _steps(run)
    for env, logged in steps.items():
        print(env, [(round(step["seconds"], 1), step["total_tokens"]) for step in logged])
    bundle, agent = (sum(step["seconds"] for step in logged) for logged in steps.values())
    print(f"The agent's steps take {agent / bundle:.2f} times as long.")


def with_sub_agents(task: Task, session: AgentSession) -> float:
    """Four sub-agents each get the whole history, and a request of their own."""
    client = openai.OpenAI(base_url=session.base_url, api_key=session.api_key, http_client=HTTP)

    def ask(chat: list[Any], text: str) -> list[Any]:
        chat = [*chat, {"role": "user", "content": text}]
        reply = client.chat.completions.create(model="policy", messages=chat, max_tokens=16)
        return [*chat, reply.choices[0].message.model_dump()]

    history = ask([], f"{task.info['pages']}\n\n{task.question}")
    reports = [ask(history, f"Check point {n} of that.")[-1]["content"] for n in range(1, 5)]
    final = ask(history, f"Your helpers say: {reports}. Now answer.")[-1]["content"]
    return len(final) / 100  # any reward that differs, so that every turn is trained


@app.command
def tree(out: Path, model: str = SMOLLM2, pages: int = 12) -> None:
    """One step with the prefix tree, and one without."""
    bundle = _bundle("train")
    texts = [str(bundle.search(task.question)) for task in bundle.tasks[: 10 * pages]]
    rows = [
        {"question": bundle.tasks[n].question, "pages": "\n".join(texts[n::10])} for n in range(10)
    ]
    keys: Any = {"model": model, "warmup": 0, "steps": 1, "tasks_per_step": 2, "eval_episodes": 1}
    keys |= {"data": rows, "options": {"agent": with_sub_agents}, "progress": False}
    for uses_it in (True, False):
        mtrl.train("mtrl/agent", out=(run := out / f"tree-{uses_it}"), prefix_tree=uses_it, **keys)
        [step] = _steps(run)
        names = "rollout_seconds", "update_seconds", "trained_tokens", "ratio_gap", "continued_rate"
        print(f"prefix_tree={uses_it}:", {name: float(f"{step[name]:.3g}") for name in names})


if __name__ == "__main__":
    app()
