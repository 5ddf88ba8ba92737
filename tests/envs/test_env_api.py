import json
import pickle
import subprocess
import sys
import warnings
from typing import Literal

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env
from scripted import answer, play, search

from mtrl import UsageError
from mtrl.chat.actions import call_text
from mtrl.envs.core.options import ChatOptions
from mtrl.envs.tools.functions import Tool, Toolbox
from mtrl.types import ToolCall

BUNDLES = ["mtrl/search-qa", "mtrl/search-qa-paper", "mtrl/math", "mtrl/code-edit"]
BUNDLES += ["mtrl/long-quest", "mtrl/ask-and-tell", "mtrl/negotiation", "mtrl/sql", "mtrl/support"]


@pytest.mark.parametrize("name", BUNDLES)
def test_passes_gymnasiums_checker_without_warnings(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env = gym.make(name).unwrapped
        check_env(env)
    assert pickle.loads(pickle.dumps(env)).reset(seed=7) == env.reset(seed=7)
    assert env.reset(seed=7) != env.reset(seed=8)


@pytest.mark.parametrize("name", [*BUNDLES, "mtrl/gymnasium", "mtrl/textarena"])
@pytest.mark.parametrize("think", [False, True])
def test_the_prompt_asks_for_thinking_only_with_the_option(name, think):
    with gym.make(name, think=think) as env:
        assert ("Begin each turn with <think>" in env.reset(seed=0)[0][0]["content"]) == think


def test_making_and_stepping_needs_no_torch_and_warns_of_nothing():
    program = (
        "import sys, gymnasium as gym\n"
        "env = gym.make('mtrl:mtrl/search-qa'); env.reset(seed=0); env.step('hello')\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_spaces_hold_any_text():
    env = gym.make("mtrl/search-qa")
    assert "é 中\n" in env.action_space
    assert "" in env.action_space
    assert [{"role": "user", "content": "é 中\n"}] in env.observation_space
    assert 3 not in env.action_space
    assert ["text"] not in env.observation_space
    assert all(space.sample() in space for space in (env.action_space, env.observation_space))


def test_sync_and_async_vectors_agree_across_an_auto_reset():
    def trace(mode, **vector_kwargs):
        envs = gym.make_vec("mtrl/search-qa", 2, mode, vector_kwargs=vector_kwargs)
        seen = [envs.reset(seed=3)[0]]
        for actions in ([search("town"), answer("x")], [answer("y"), "?"], ["?", search("born")]):
            chats, rewards, ended, _, _ = envs.step(actions)
            seen.append((chats, rewards.tolist(), ended.tolist()))
        envs.close()
        return seen

    steps = trace("sync")
    assert steps == trace("async", shared_memory=False, context="spawn")
    chats, rewards, ended = steps[2]
    assert (len(chats[1]), rewards[1], ended) == (2, 0, [True, False])


def test_observations_are_plain_messages_that_a_chat_api_takes():
    env = gym.make("mtrl/search-qa")
    first, info = env.reset(options={"task": 3})
    task = env.unwrapped.tasks[3]
    assert first[-1] == {"role": "user", "content": task.question}
    assert task.answers[0] not in json.dumps([first, info])
    assert info["tools"][0]["function"]["parameters"]["required"] == ["query"]

    first.clear()  # the caller's copy
    messages, reward, *_, info = env.step(search(task.evidence[0].title))
    assert [m["role"] for m in messages] == ["system", "user", "assistant", "tool"]
    assert messages[3]["tool_call_id"] == messages[2]["tool_calls"][0]["id"]
    assert reward == sum(info["rewards"].values()) > 0

    env.reset(options={"task": 3})
    assert env.step(messages[2])[:2] == (messages, reward)


@pytest.mark.parametrize(
    "action",
    [
        '<tool_call>{"name": "search", "argu',
        "<tool_call>null</tool_call>",
        "<tool_call>[1]</tool_call>",
        f"<tool_call>{json.dumps(json.dumps({'name': 'search'}))}</tool_call>",
        call_text("find", {"query": "town"}),
        call_text("search", {}),
        call_text("search", {"query": "town", "limit": 1}),
        call_text("search", {"query": ["town"]}),
        search(" "),
        "",
        None,
        {"role": "assistant", "tool_calls": [{"function": {"name": "search", "arguments": "{"}}]},
    ],
)
def test_a_bad_action_gets_an_error_and_uses_up_a_turn(action):
    env = gym.make("mtrl/search-qa", max_turns=1, disable_env_checker=True)
    env.reset(seed=0)
    messages, reward, terminated, truncated, info = env.step(action)
    assert messages[-1]["content"].startswith("Error: ")
    assert (terminated, truncated, info["success"]) == (False, True, False)
    assert info["metrics"]["tool_use"] == 0
    assert (reward < 0) == (action != search(" "))  # which is well formed, and is only turned down


def test_an_answer_on_the_last_turn_terminates():
    env = gym.make("mtrl/search-qa", max_turns=2)
    env.reset(options={"task": 0})
    env.step(search("town"))
    *_, terminated, truncated, info = env.step(answer(env.unwrapped.tasks[0].answers[0]))
    assert (terminated, truncated, info["success"]) == (True, False, True)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(answer("again"))


def test_weights_can_be_overridden_and_success_ignores_them():
    gold = gym.make("mtrl/search-qa").unwrapped.tasks[0].answers[0]
    [info] = play([answer(gold)], weights={"exact_match": 0, "f1": 3})
    assert (info["rewards"]["exact_match"], info["rewards"]["f1"], info["success"]) == (0, 3, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_turn": 3}, "did you mean 'max_turns'"),
        ({"max_turns": 0}, "max_turns"),
        ({"weights": {"evidnce": 1}}, "did you mean 'evidence'"),
        ({"weights": {"f1": float("nan")}}, "weights.f1"),
        ({"corpus": "x.jsonl"}, "corpus needs data"),
        ({"data": "missing.json"}, "missing.json: no such file"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        gym.make("mtrl/search-qa", **options)


@pytest.mark.parametrize("options", [{"task": -1}, {"task": 10**6}, {"task": "3"}, {"tsak": 1}])
def test_bad_reset_options_are_named(options):
    with pytest.raises(UsageError, match="task"):
        gym.make("mtrl/search-qa").reset(options=options)


def test_a_tools_schema_comes_from_its_signature():
    def convert(json: float, unit: Literal["m", "ft"] = "m") -> str:
        """Convert a length."""
        return f"{json} {unit}"

    assert Tool(convert).schema["function"] == {
        "name": "convert",
        "description": "Convert a length.",
        "parameters": {
            "type": "object",
            "properties": {
                "json": {"type": "number"},
                "unit": {"type": "string", "enum": ["m", "ft"], "default": "m"},
            },
            "required": ["json"],
            "additionalProperties": False,
        },
    }
    assert Toolbox([convert], ChatOptions()).run(ToolCall("convert", {"json": 2})).text == "2.0 m"
    with pytest.raises(UsageError, match="'x' must be a typed"):
        Tool(lambda x: x)
