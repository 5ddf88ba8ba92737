"""Tools as people write them, and limits on those that hang."""

import asyncio
import enum
import functools
import json
import sqlite3
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
from chat_servers import completion, scripted_server
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from scripted import CHAT, TOKENIZER, answer
from training import log_of

import mtrl
from mtrl.chat.actions import BAD_CALL, call_text, has_overrun, parse_action
from mtrl.chat.renderers.tags import with_lessons
from mtrl.envs import ChatEnv, Tool
from mtrl.envs.tool_env import ToolEnv

ROWS = [{"question": f"Q{n}?", "answer": "A"} for n in range(5)]


def started(*tools, **options):
    env = ToolEnv(data=ROWS, tools=tools, max_turns=9, **options)
    env.chat, env.info = env.reset(seed=0)
    env.in_tags = with_lessons(env.chat, env.info["tools"])[0]["content"]
    return env


def result(env, tool, **arguments):
    return env.step(call_text(tool, arguments))[0][-1]["content"]


class Speed(enum.Enum):
    SLOW = "barge"
    FAST = "courier"


class Address(BaseModel):
    title: str = Field(description="The name on the door.")
    floor: int = 0


class Folder(BaseModel):
    inner: list["Folder"] = []


def ship(to: Address, speed: Speed, boxes: int = Field(6, ge=1, description="How many.")) -> dict:
    """Send a parcel.

    Args:
        speed: How fast it travels.
    """
    return {"to": to, "speed": speed, "boxes": np.int64(boxes), "sent": True}


def test_pydantic_arguments_and_defaults_arrive_as_values_and_results_are_json():
    env = started(ship)
    assert json.loads(result(env, "ship", to={"title": "Zoë"}, speed="barge")) == {
        "to": {"title": "Zoë", "floor": 0},
        "speed": "barge",
        "boxes": 6,
        "sent": True,
    }
    assert "boxes: Input should be greater" in result(
        env, "ship", to={"title": ""}, speed="barge", boxes=0
    )


def test_every_model_sees_the_whole_schema():
    env = started(ship)
    for text in (env.in_tags, json.dumps(env.info["tools"])):
        for word in ("courier", "on the door", "floor", "How many", "How fast", "minimum"):
            assert word in text
        assert "$ref" not in text
    assert (
        "title" in env.info["tools"][0]["function"]["parameters"]["properties"]["to"]["properties"]
    )
    assert env.chat[0]["content"].splitlines() == [
        "Answer the question.",
        "When you know, reply <answer>...</answer>",
    ]


@pytest.mark.parametrize(("tool_docs", "schemas"), [("full", 2), ("brief", 0)])
def test_an_exported_template_shows_a_schema_as_training_did(tool_docs, schemas):
    def plain(text: str, times: int = 1) -> str:
        """Repeat."""

    def nest(folder: Folder, note: Annotated[str | None, Field(max_length=3)] = None) -> str:
        """Nest."""

    env = started(ship, plain, nest, tool_docs=tool_docs)
    assert env.in_tags.count("Schema of") == schemas
    env.chat[0]["content"] += "\nThe lessons stand before the line on answers, and so before this."
    served = TOKENIZER.apply_chat_template(
        env.chat,
        tools=env.info["tools"],
        chat_template=CHAT.serving_template(),
        add_generation_prompt=True,
        tokenize=False,
    )
    assert served == CHAT.decode(CHAT.prompt(env.chat, env.info["tools"]))


def test_a_run_of_the_first_release_keeps_its_prompt(tmp_path):
    from mtrl.runs.folder import read_config

    def convert(speed: Speed) -> dict:
        """Convert.

        It takes a while.
        """
        return {"a": None}

    stored = ("env", "corpus", "models", "prefix_tree", "max_observation_tokens")
    (tmp_path / "config.yaml").write_text(json.dumps({"version": 1} | dict.fromkeys(stored)))
    env = started(convert, **read_config(tmp_path / "config.yaml")["options"])
    assert env.in_tags.splitlines()[1:] == [
        "Convert.",
        call_text("convert", {"speed": "..."}),
        "When you know, reply <answer>...</answer>",
    ]
    assert result(env, "convert", speed="barge") == "{'a': None}"


def look_up(table: dict, key: str, token: str = "") -> str:
    """Look a key up."""
    return table[key] + token


@dataclass
class Counter:
    calls: int = 0

    def __call__(self, by: int) -> int:
        """Count on."""
        self.calls += by
        return self.calls

    async def later(self, by: int) -> int:
        await asyncio.sleep(0)
        return self(by)


def test_partials_methods_and_callables_are_tools_and_are_not_copied():
    counter, bound = Counter(), functools.partial(look_up, {"k": "v"}, token="secret")
    tools = [bound, counter, counter.later, Tool(bound, name="other")]
    mtrl.register("test/kinds", options={"data": ROWS, "tools": tools, "max_turns": 9})
    env = mtrl.registry.make("test/kinds")
    shown = json.dumps(env.reset(seed=0))
    assert "Look a key up." in shown and "Count on." in shown and "secret" not in shown
    assert result(env, "look_up", key="k") == result(env, "other", key="k") == "vsecret"
    assert "token: Extra inputs" in result(env, "look_up", key="k", token="")
    assert (result(env, "Counter", by=1), result(env, "later", by=2), counter.calls) == (
        "1",
        "3",
        3,
    )


PARAMETERS = {"properties": {"n": {"type": "integer", "maximum": 9}}, "required": ["n"]}


@pytest.mark.parametrize(
    "tool",
    [
        Tool(lambda n: n + 1, PARAMETERS, name="next"),
        Tool(lambda n: n + 1, {"name": "next", "parameters": PARAMETERS}),
        Tool(
            lambda n: n + 1,
            {"type": "function", "function": {"name": "next", "parameters": PARAMETERS}},
        ),
    ],
)
def test_a_json_schema_with_a_callable_is_a_tool(tool):
    env = started(tool)
    assert '"maximum": 9' in env.in_tags
    assert result(env, "next", n=1) == "2"
    assert result(env, "next", n=10).startswith("Error: bad arguments: n: 10 is greater")


def test_what_cannot_be_a_tool_is_refused():
    def odd(lock: threading.Thread) -> str: ...

    with pytest.raises(mtrl.UsageError, match=r"tool 'odd'.*Thread"):
        started(odd)
    with pytest.raises(mtrl.UsageError, match="two tools are called 'look_up'"):
        started(functools.partial(look_up, {}), functools.partial(look_up, {}))
    with pytest.raises(mtrl.UsageError, match="schema is not valid"):
        Tool(print, {"type": "objekt"})


def test_async_tools_keep_one_loop_and_run_inside_a_notebooks():
    async def loop() -> int:
        return id(asyncio.get_running_loop())

    async def cell():
        return {result(started(loop), "loop") for _ in range(2)}

    assert len({result(started(loop), "loop") for _ in range(2)}) == 1
    [inside] = asyncio.run(cell())
    assert inside.isdigit()


@given(st.lists(st.sampled_from(["</tool_call>", "<tool_call>", '"', "\\", "}", "<", "a", "\n"])))
def test_any_text_can_be_an_argument(pieces):
    call = call_text("note", {"text": (text := "".join(pieces))})
    assert [c.arguments for c in parse_action(call * 2).calls] == [{"text": text}] * 2
    assert not any(has_overrun(call[:end]) for end in range(len(call) + 1))
    assert has_overrun(call + "It says")


def test_a_stray_quote_does_not_keep_a_broken_call_open():
    assert has_overrun('<tool_call>{"name": " {"side": "a"}}</tool_call>It says')
    assert parse_action('<tool_call>{"name": "a}</tool_call>').error == BAD_CALL


@pytest.mark.parametrize("arguments", ["", " ", "null", None, {}, "{}"])
def test_empty_arguments_are_no_arguments(arguments):
    entry = {"function": {"name": "f", "arguments": arguments}}
    for action in (call_text("f", arguments), {"role": "assistant", "tool_calls": [entry]}):
        assert parse_action(action).calls[0].arguments == {}


def test_sys_exit_is_a_tool_error():
    def leave() -> str:
        sys.exit(0)

    async def later() -> str:
        sys.exit(0)

    env = started(leave, later)
    assert result(env, "leave") == result(env, "later") == "Error: SystemExit: 0"


@pytest.fixture
def hang():
    """A tool that returns only once the test is over."""
    over = threading.Event()

    def hang() -> bool:
        return over.wait()

    yield hang
    over.set()


def test_a_call_past_its_limit_is_an_error_and_the_episode_goes_on(hang):
    env = started(hang, Counter(), max_tool_seconds=0.3)
    assert result(env, "hang") == "Error: TimeoutError: it did not return within 0.3 seconds"
    assert result(env, "Counter", by=1) == "1"
    assert env.step(answer("A"))[-1]["success"]


@pytest.mark.parametrize("options", [{}, {"max_tool_seconds": 30}, {"max_reward_seconds": 30}])
def test_an_episodes_hooks_tools_and_rewards_share_a_thread(tiny, options):
    class Ledger(ChatEnv):
        slow_tools = True

        def on_reset(self):
            self.db = sqlite3.connect(":memory:")

        def on_end(self):
            self.db.close()

        def episode_tools(self):
            async def later() -> int:
                return self.one()

            return [self.one, later]

        def one(self) -> int:
            return self.db.execute("select 1").fetchone()[0]

        def on_action(self, action):
            return super().on_action(parse_action(call_text("one", {}) + call_text("later", {})))

        def solved(self):
            return self.one() and all(r.ok for r in self.transcript.steps[0].results)

    keys = {"model": tiny, "max_turn_tokens": 1, "split": "all", "options": options}
    assert mtrl.evaluate(Ledger, data=ROWS, **keys)["success"] == 1


def test_a_reward_past_its_limit_leaves_its_episode_unscored(hang):
    env = started(rubric=[lambda transcript: hang()], max_reward_seconds=0.1)
    with pytest.raises(mtrl.EnvFailure, match="'lambda' failed: it did not return within"):
        env.step(answer("A"))


def test_a_slow_call_is_named(monkeypatch, caplog):
    def dawdle() -> str:
        deadline = time.monotonic() + 30
        while "dawdle has been running" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr("mtrl.runtime.background.SLOW_SECONDS", 0.05)
    monkeypatch.setattr("mtrl.envs.tools.functions.SLOW_CALLS", mtrl.runtime.background.SlowCalls())
    result(started(dawdle), "dawdle")
    assert "dawdle has been running for minutes" in caplog.text


def test_max_episode_seconds_scores_a_hung_tool_and_leaves_out_a_hung_reward(
    hang, tmp_path, monkeypatch
):
    def reward(transcript):
        return hang() if transcript.task.question == "Q1?" else 2 * transcript.solved - 1

    def reply(body):
        return completion(call_text("hang", {}) if "Q0" in str(body) else answer("A"))

    monkeypatch.setattr("mtrl.rollouts.session.LEAST_SECONDS_FOR_A_CALL", 1)
    mtrl.register("test/hangs", options={"data": ROWS, "tools": [hang]}, rubric=[reward])
    with scripted_server(reply) as server:
        keys = {"model": "m", "base_url": server.url, "split": "all", "out": tmp_path}
        scores = mtrl.evaluate("test/hangs", max_episode_seconds=2, **keys)
    episodes = {e["task_id"]: e for e in log_of(tmp_path, "episodes.jsonl")}
    assert (episodes["0"]["ending"], episodes["0"]["reward"]) == ("seconds", -1)
    assert "max_episode_seconds" in episodes["1"]["failure"]
    assert (scores["success"], scores["failed_episodes"]) == (0.8, 1)  # its answer was right
    assert scores["tool_exceptions"][0]["cause"].startswith("hang: TimeoutError")


STUCK = """
import sys, threading, mtrl, mtrl.rollouts.session
from mtrl.envs import ChatEnv

mtrl.rollouts.session.LEAST_SECONDS_FOR_A_CALL = 1

class Stuck(ChatEnv):
    def on_reset(self):
        if self.transcript.task.question == "Q0?":
            threading.Event().wait()
        if self.transcript.task.question == "Q1?":
            sys.exit(0)
"""


def test_training_ends_whatever_hangs(tiny, tmp_path, monkeypatch, hang):
    class Stuck(ChatEnv):
        def on_reset(self):
            {"Q0?": hang, "Q1?": sys.exit}.get(self.transcript.task.question, str)()

    monkeypatch.setattr("mtrl.rollouts.session.LEAST_SECONDS_FOR_A_CALL", 1)
    keys = {"data": ROWS, "test_data": ROWS[2:], "warmup": 0, "steps": 1, "tasks_per_step": 5}
    keys |= {"group_size": 2, "max_turn_tokens": 1, "max_episode_seconds": 1}
    result = mtrl.train(Stuck, model=tiny, out=tmp_path, **keys)
    assert sorted(fault["count"] for fault in result["faults"]["failures"]) == [2, 2]


@pytest.mark.slow
def test_the_process_exits_whatever_hangs(tmp_path):
    with scripted_server(lambda _: completion(answer("A"))) as server:
        keys = {"data": ROWS, "split": "all", "model": "m", "base_url": server.url}
        call = f"print(mtrl.evaluate(Stuck, max_episode_seconds=1, **{keys})['failed_episodes'])"
        command = [sys.executable, "-c", STUCK + call]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "2\n"), done.stderr
