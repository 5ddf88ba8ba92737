"""One reader gives tasks, demonstrations and agents the same messages."""

import json
import random

import gymnasium as gym
import httpx
import pyarrow
import pytest
from agent_runs import ROWS, user
from chat_servers import completion, scripted_server
from hypothesis import given
from hypothesis import strategies as st

import mtrl
from mtrl.chat.actions import call_text, parse_action
from mtrl.chat.chat_files import read_chats
from mtrl.chat.reading import arranged
from mtrl.envs import ChatEnv
from mtrl.envs.core.spaces import observation_of
from mtrl.rollouts.demonstrations import Demonstrations
from mtrl.runs.episodes import export_chats
from mtrl.text import keys_of_beginnings, question_key
from mtrl.types import Task

pytestmark = pytest.mark.usefixtures("quick_agent_runs")


def said(content, role="assistant", **more):
    return {"role": role, "content": content, **more}


def called(id, name="find", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.fixture
def chats_in(tmp_path):
    def read(*rows):
        (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return list(read_chats(tmp_path / "chats.jsonl"))

    return read


def post(session, route="chat/completions", **body):
    key = {"Authorization": f"Bearer {session.api_key}"}
    return httpx.post(f"{session.base_url}/{route}", json=body, headers=key, trust_env=False).json()


def as_a_task(chat, _):
    return ChatEnv(data=[{"messages": chat, "answer": "-"}]).reset(seed=0)[0]


def as_a_demonstration(chat, chats_in):
    return chats_in({"messages": [*chat, said("Done.")]})[0][:-1]


def as_a_request(chat, _):
    with gym.make("mtrl/agent", agent=lambda _, s: post(s, messages=chat), data=ROWS) as env:
        return env.reset(seed=0)[0]


@pytest.mark.parametrize("read", [as_a_task, as_a_demonstration, as_a_request])
@pytest.mark.parametrize("seed", range(3))
def test_results_meet_their_calls_wherever_a_chat_comes_from(chats_in, read, seed):
    ids = random.Random(seed).sample("abcd", 4)
    results = [said(f"for {own}", "tool", tool_call_id=own) for own in ids if own != "b"]
    asked = said(None, tool_calls=[called(own, text=own) for own in "abcd"])
    chat = read([said("Be brief.", "developer"), user("Go."), asked, *results], chats_in)
    assert (chat[0]["role"], chat[0]["content"][:9]) == ("system", "Be brief.")
    texts = [message["content"] for message in chat[3:]]
    assert texts == ["for a", "Error: there is no result.", "for c", "for d"]


CALL = {"name": "find", "arguments": {"text": "a"}}
SPELLINGS = {
    "split": [said("<think>Hm.</think>I look."), said(json.dumps(CALL), "tool_call")],
    "typed": [
        said(
            [
                {"type": "reasoning", "value": "Hm."},
                {"type": "text", "value": "I look."},
                {"type": "tool_call", "value": json.dumps(CALL)},
            ]
        )
    ],
    "anthropic": [
        said(
            [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "text", "text": "I look."},
                {"type": "tool_use", "id": "c", "name": "find", "input": {"text": "a"}},
            ]
        )
    ],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_turn_is_one_message_however_it_is_spelled(chats_in, spelling):
    result = said([{"type": "tool_result", "tool_use_id": "c", "content": "Here."}], "user")
    [chat] = chats_in({"messages": [user("Go."), *SPELLINGS[spelling], result, said("Done.")]})
    assert [message["role"] for message in chat] == ["user", "assistant", "tool", "assistant"]
    assert parse_action(chat[1]).text == "<think>Hm.</think>I look." + call_text(**CALL)


def test_only_a_completion_with_a_true_label_carries_loss(chats_in):
    row = {"prompt": [user("Legs?"), said("Nine."), user("No.")], "completion": [said("Six.")]}
    [chat] = chats_in(row | {"label": True}, row | {"label": False})
    assert [message.get("weight") for message in chat] == [None, 0, None, None]
    with pytest.raises(mtrl.UsageError, match="its label is 0"):
        chats_in(row | {"label": 0})


def test_a_trip_through_arrow_changes_no_call_and_no_tool(chats_in):
    def row(name, arguments, properties):
        function = {"name": name, "parameters": {"type": "object", "properties": properties}}
        messages = [user("Go."), said("", tool_calls=[called("c", name, **arguments)])]
        return {"messages": messages, "tools": [{"type": "function", "function": function}]}

    text, optional = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
    place = {"type": "object", "properties": {"port": text}}
    rows = [
        row("tide", {"at": {"port": "Oban"}, "day": None}, {"at": place, "day": optional}),
        row("train", {"at": {"line": "A"}, "seat": "1"}, {"at": {"type": "object"}, "seat": text}),
    ]
    padded = chats_in(*pyarrow.Table.from_pylist(rows).to_pylist())
    for chat, clean in zip(padded, rows, strict=True):
        assert (chat.tools, chat[-1]) == (clean["tools"], clean["messages"][-1])


@given(st.lists(st.text("ab The!é中 \n", max_size=12), max_size=5))
def test_the_keys_of_a_chats_beginnings_are_those_of_the_split(texts):
    texts = ["word", *texts]
    whole = [question_key("\n".join(texts[: n + 1])) for n in range(len(texts))]
    assert list(keys_of_beginnings(texts)) == whole


def test_a_chat_that_begins_with_a_held_out_task_is_not_imitated(chats_in, tmp_path):
    def opening(number):
        return [user(f"Order {number} is late."), said("Where to?"), user("Perth.")]

    chats_in(
        *({"messages": [*opening(n), said("Monday."), user("Ta."), said("Bye.")]} for n in "12")
    )
    held_out = [Task("", messages=arranged(opening(2)))]
    demos = Demonstrations(
        ChatEnv(data=[{"question": "?", "answer": "!"}]), held_out, "chats.jsonl", 0
    )
    assert {chat[0]["content"] for chat in demos.take(0, 4)} == {"Order 1 is late."}


def test_every_chat_of_an_agent_is_exported_and_each_turn_is_taught_once(tmp_path):
    def agent(task, session):
        def ask(*chat):
            return [*chat, post(session, messages=chat)["choices"][0]["message"]]

        plan = ask(user("plan"))
        ask(user("helper"))
        ask(*ask(*plan, user("first")), user("more"))
        ask(*plan, user("second"))
        return 1.0

    with scripted_server(
        lambda body: completion("re " + body["messages"][-1]["content"])
    ) as server:
        keys = {"data": ROWS[:1], "split": "all", "options": {"agent": agent}, "out": "eval"}
        mtrl.evaluate("mtrl/agent", model="m", base_url=server.url, progress=False, **keys)
    assert export_chats(tmp_path / "eval", tmp_path / "out.jsonl", None, solved=False) == 3
    chats = [json.loads(line)["messages"] for line in (tmp_path / "out.jsonl").open()]
    assert [[m["content"] + "*" * ("weight" in m) for m in chat] for chat in chats] == [
        ["plan", "re plan", "first", "re first", "more", "re more"],
        ["helper", "re helper"],
        ["plan", "re plan*", "second", "re second"],
    ]


def test_an_item_reference_stands_for_the_earlier_turn():
    def agent(task, session):
        [item] = post(session, "responses", input="Go.")["output"]
        reference = {"type": "item_reference", "id": item["id"]}
        post(session, "responses", input=[user("Go."), reference, user("On.")])

    with gym.make("mtrl/agent", agent=agent, data=ROWS) as env:
        env.reset(seed=0)
        assert [message["content"] for message in env.step("Gone.")[0]] == ["Go.", "Gone.", "On."]


THOUGHT = "<think>No Observation: yet.</think>"


def test_a_stop_string_does_not_match_in_a_thought_on_a_server_either():
    heard = []

    def agent(task, session):
        reply = post(session, messages=[user("Go.")], stop=["Observation:"])
        heard.append(reply["choices"][0]["message"]["content"])
        return 1.0

    def reply(body):
        text = THOUGHT + "It is 42.Observation: made up"
        return completion(text.partition(body["stop"][0])[0] if "stop" in body else text)

    with scripted_server(reply) as server:
        keys = {"data": ROWS[:1], "split": "all", "options": {"agent": agent}, "progress": False}
        mtrl.evaluate("mtrl/agent", model="m", base_url=server.url, **keys)
    assert heard == ["It is 42."]


@pytest.mark.parametrize(
    "take",
    [
        lambda chat: chat[3],
        lambda chat: chat[-70:][0],
        lambda chat: next(iter(chat)),
        lambda chat: ([] + chat)[0],  # noqa: RUF005
        lambda chat: chat.pop(),
        lambda chat: chat.copy()[0],
        lambda chat: next(reversed(chat)),
    ],
)
def test_a_long_observation_is_the_callers_own_to_change(take):
    chat = [said(str(n), tool_calls=[called("c")]) for n in range(100)]
    before, observation = json.dumps(chat), observation_of(chat)
    assert observation == chat
    take(observation)["tool_calls"][0]["id"] = "changed"
    assert json.dumps(chat) == before
