"""A turn with no tool call is the final answer, and no rubric pays for another habit."""

from functools import partial

import gymnasium as gym
import pytest
from scripted import CHAT, ScriptedSampler, answer, ids, needs_namespaces, play, roll_out, total

from mtrl.chat.actions import call_text, parse_action
from mtrl.envs.tool_env import ToolEnv
from mtrl.rollouts.limits import Limits


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


SUMS = partial(ToolEnv, data=[{"question": "What is 5 + 17?", "answer": 22}], tools=[add])


def step(action):
    env = SUMS()
    env.reset()
    _, _, terminated, _, info = env.step(action)
    return terminated, info.get("success"), info["invalid"]


@pytest.mark.parametrize(
    "reply",
    ["22", "The sum is 22.", "**22**", "<think>21?</think>22", "Not 21: <answer>22</answer> Bye."],
)
def test_a_right_reply_ends_the_episode(reply):
    assert step(reply) == step({"role": "assistant", "content": reply}) == (True, True, False)


@pytest.mark.parametrize("reply", ["21", "21, 22 or 23", "I cannot say.", "22 <answer>21</answer>"])
def test_so_does_a_wrong_one(reply):
    assert step(reply) == (True, False, False)


@pytest.mark.parametrize(
    "attempt",
    [
        '<tool_call>{"name": "add", "arguments": {"a": 22}',
        '<tool_call>{"name": "add"</tool_call>',
        '{"name": "add", "arguments": {"a": 22, "b": 0}}',
        '22"}}</tool_call>',
        "add(22, 0)",
        "",
        "<think>It is 22",
    ],
)
def test_a_failed_call_or_an_empty_turn_is_invalid(attempt):
    assert step(attempt) == (False, None, True)


def test_a_reply_that_is_cut_off_is_no_answer():
    cut = ids("The sum is 22")
    [episode] = roll_out(SUMS, ScriptedSampler([cut]), CHAT, Limits(len(cut)))
    assert (episode.success, episode.ending) == (False, "turn_tokens")


def experts_turns(name, task):
    with gym.make(name) as env:
        env.reset(options={"task": task})
        turns, info = [], {}
        while "success" not in info:
            turns.append(env.unwrapped.demonstrate())
            info = env.step(turns[-1])[-1]
        return turns, env.unwrapped.transcript.answer


@pytest.mark.parametrize("task", range(4))
@pytest.mark.parametrize(
    ("name", "wording"),
    [
        ("mtrl/search-qa", "It is **{}**."),
        ("mtrl/sql", "Here it is:\n```sql\n{}\n```"),
        ("mtrl/long-quest", "The word is {}."),
        pytest.param("mtrl/math", "The result is {}.", marks=needs_namespaces),
    ],
)
def test_prose_earns_what_the_experts_answer_does(name, wording, task):
    turns, gold = experts_turns(name, task)
    assert parse_action(turns[-1]).calls == ()
    if name == "mtrl/long-quest":  # its road is drawn for each task, and not for each reset
        assert experts_turns(name, task)[0] == turns
    in_prose = play([*turns[:-1], wording.format(gold)], task, name)
    assert in_prose[-1]["success"] and total(in_prose) == total(play(turns, task, name))


@pytest.mark.parametrize("name", ["mtrl/sql", pytest.param("mtrl/math", marks=needs_namespaces)])
def test_a_right_answer_earns_the_same_however_many_turns_it_took(name):
    (call, last), gold = experts_turns(name, 0)
    tool = parse_action(call).calls[0]
    refused = call_text(tool.name, dict.fromkeys(tool.arguments, "nonsense ("))
    ways = [answer(gold)], [call, last], [call, call, call, last], [refused, call, last]
    assert len({round(total(play(way, 0, name)), 9) for way in ways}) == 1
