"""Agents that are programs of their own, and the example agents."""

import json
import re
import runpy
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from agent_runs import HTTP, ROWS, SMALL, play, user
from chat_servers import completion, scripted_server
from scripted import ROOT
from training import log_of

import mtrl
from mtrl.chat.actions import call_text

pytestmark = pytest.mark.usefixtures("quick_agent_runs")
EXAMPLES = ROOT / "examples" / "agents"


SLEEPER = """\
import os, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
with open("pids", "a") as file:
    print(os.getpid(), child.pid, file=file)
time.sleep(100)
"""


def survivors():
    processes = []
    for pid in map(int, Path("pids").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    _, alive = psutil.wait_procs(processes, 0)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_a_program_and_its_children_end_at_the_deadline():
    with pytest.raises(mtrl.EnvFailure, match="before it called the model: it hung"):
        play(None, command=[sys.executable, "-c", SLEEPER], max_agent_seconds=3)
    assert survivors() == []


def test_a_program_does_not_outlive_a_run_that_is_killed():
    options = {"command": [sys.executable, "-c", SLEEPER], "data": ROWS}
    code = f"import gymnasium; gymnasium.make('mtrl:mtrl/agent', **{options}).reset()"
    with subprocess.Popen([sys.executable, "-c", code]) as run:
        deadline = time.monotonic() + 60
        while not (Path("pids").exists() and Path("pids").read_text()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        run.kill()
    while survivors():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("ending", "is_scored"), [("1 / 0", True), ("print('?')", True), ("exit(75)", False)]
)
def test_a_programs_status_says_whose_fault_it_was(ending, is_scored):
    code = (EXAMPLES / "program.py").read_text().partition("task = ")[0]
    code += f"post('chat/completions', messages=[{user('?')}]); {ending}"
    with suppress(mtrl.EnvFailure):
        info = play(None, "a", command=[sys.executable, "-c", code])[-1][-1]
        assert (is_scored, info["metrics"]["crash_rate"]) == (True, 1)
        return
    assert not is_scored


@pytest.mark.parametrize(("answer", "gold"), [(0, "0"), (False, "false")])
def test_a_printed_answer_may_be_zero_or_false(answer, gold):
    code = (EXAMPLES / "program.py").read_text().partition("task = ")[0]
    code += f"post('chat/completions', messages=[{user('?')}])\n"
    code += f"print({json.dumps({'answer': answer})!r})"
    rows = [row | {"answer": gold} for row in ROWS]
    with gym.make("mtrl/agent", command=[sys.executable, "-c", code], data=rows) as env:
        env.reset()
        assert env.step("a")[-1]["success"]


def test_the_example_program_trains_from_the_command_line(mtrl_, tiny):
    Path("questions.csv").write_text(
        "question,answer\n" + "".join(f"Q{n}?,{n}\n" for n in range(5))
    )
    command = json.dumps([sys.executable, str(EXAMPLES / "program.py")], separators=",:")
    Path("run.yaml").write_text(f"options: {{command: {command}}}")
    line = f"train mtrl/agent --data questions.csv --config run.yaml --model {tiny} --out run"
    assert mtrl_(f"{line} --steps 1 --tasks-per-step 1 --group-size 2 --max-turn-tokens 4")[0] == 0
    [step], [episode, _] = (
        log_of("run", log, "train") for log in ("metrics.jsonl", "episodes.jsonl")
    )
    assert (step["crash_rate"], step["continued_rate"], step["ratio_gap"] < 1e-3) == (0, 1, True)
    assert [turn["rewards"]["given"] for turn in episode["turns"]] == [-0.2, 0]


@pytest.mark.parametrize(("example", "reward"), [("plain_client", 1.5), ("agents_sdk", 1)])
def test_an_example_solves_its_task_given_a_good_model_and_trains(
    tiny, monkeypatch, example, reward
):
    def clerk(body):
        last = body["messages"][-1]
        if last["role"] == "tool":
            return completion(f"There are {last['content']}.")
        return completion(call_text("count", {"item": last["content"].split()[2]}))

    monkeypatch.setattr(sys, "argv", [example, tiny, "1"])
    monkeypatch.setattr(mtrl, "train", partial(mtrl.train, out="run", **SMALL), raising=False)
    names = runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    [step] = log_of("run", "metrics.jsonl", "train")
    assert (step["failed_episodes"], step["ratio_gap"] < 1e-3) == (0, True)
    with scripted_server(clerk) as server:
        keys = {"model": "m", "base_url": server.url, "episodes": 2, "data": names["ROWS"]}
        scores = mtrl.evaluate("mtrl/agent", options=names["options"], **keys)
    assert (scores["success"], scores["reward"], scores["continued_rate"]) == (1, reward, 1)


def test_the_refund_desk_pays_for_the_right_decision_and_trains(tiny, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["refund_desk", tiny])
    train = partial(mtrl.train, out="run")
    monkeypatch.setattr(
        mtrl, "train", lambda env, **keys: train(env, **keys | SMALL), raising=False
    )
    names = runpy.run_path(str(EXAMPLES / "refund_desk.py"), run_name="__main__")
    [step] = log_of("run", "metrics.jsonl", "train")
    assert (step["failed_episodes"], step["ratio_gap"] < 1e-3) == (0, True)

    def clerk(body):
        last = body["messages"][-1]
        if last["role"] != "tool":
            order = int(re.search(r"\d{4}", last["content"])[0])
            return completion(call_text("look_up", {"order": order}))
        [action] = (a for a, seen in names["CONDITIONS"].items() if last["content"] in seen)
        return completion(
            call_text("final_result", {"action": action.replace("refund", "decline")})
        )

    with scripted_server(clerk) as server:
        keys = {"model": "m", "base_url": server.url, "data": names["tickets"](12), "split": "all"}
        scores = mtrl.evaluate("mtrl/agent", options=names["options"], **keys)
    assert scores["success"] == sum(row["answer"] != "refund" for row in keys["data"]) / 12 < 1


def test_an_agent_on_langgraph_solves_its_task_given_a_good_model_and_trains(tiny, monkeypatch):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    def count(item: str) -> str:
        """Count an item's stock."""
        return "7"

    def agent(task, session):
        keys = {"base_url": session.base_url, "api_key": session.api_key, "model": session.model}
        model = ChatOpenAI(**keys, http_client=HTTP).bind_tools([count])
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode([count]))
        graph.add_edge(START, "model").add_edge("tools", "model")
        clerk = graph.add_conditional_edges("model", tools_condition).compile()
        chat = clerk.invoke({"messages": [user(task.question)]})["messages"]
        return len(clerk.invoke({"messages": [*chat, user("Sure?")]})["messages"][-1].content)

    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    _, called, _, last = play(agent, call_text("count", {"item": "A1"}), "It is 7.", "Yes.")
    assert (called[0][-1]["role"], called[0][-1]["content"], last[1]) == ("tool", "7", 4)
    mtrl.train("mtrl/agent", options={"agent": agent}, data=ROWS, model=tiny, out="run", **SMALL)
    [step] = log_of("run", "metrics.jsonl", "train")
    assert (step["failed_episodes"], step["crash_rate"], step["continued_rate"]) == (0, 0, 1)
    assert step["ratio_gap"] < 1e-3 and step["grad_norm"] > 0
