"""Logs of calls to a model, as tasks and as demonstrations."""

import json
import random
from pathlib import Path

import gymnasium as gym
import pytest
from agent_runs import SMALL, client_of, user
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from training import log_of

import mtrl
from mtrl.chat.actions import message_text
from mtrl.chat.chat_files import read_chats
from mtrl.envs.core.chat_env import ChatEnv

pytestmark = pytest.mark.usefixtures("quick_agent_runs")
SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}}}
FUNCTION = {"name": "add", "description": "Add.", "parameters": SCHEMA}
SYSTEM = {"role": "system", "content": "Be brief."}


def said(text):
    return {"role": "assistant", "content": text}


def pair(messages, reply, reason="stop", **request):
    choice = {"message": reply, "finish_reason": reason}
    return {"request": {"messages": messages, **request}, "response": {"choices": [choice]}}


def chat_completions(question):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a":0.5}'}}
    chat, calls = [SYSTEM, user(question)], said(None) | {"tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c", "content": "3"}
    tools = [{"type": "function", "function": FUNCTION}]
    return [
        pair(chat, calls | {"reasoning_content": "Hm."}, tools=tools),
        {"request": {"input": "?"}, "response": {"data": [{"embedding": [1]}]}},
        pair([*chat, calls, result], said("Three."), tools=tools),
    ]


def as_text(question):
    return [
        {"request": json.dumps(row["request"]), "response": {"body": json.dumps(row["response"])}}
        for row in chat_completions(question)
    ]


def anthropic(question):
    use = {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 0.5}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "3"}
    tools = [{"name": "add", "description": "Add.", "input_schema": SCHEMA}]
    request = {"system": [{"type": "text", "text": "Be brief."}], "tools": tools}
    return [
        {"request": request | {"messages": messages}, "response": {"content": content}}
        for messages, content in [
            ([user(question)], [{"type": "thinking", "thinking": "Hm."}, use]),
            ([user(question), said([use]), user([result])], [{"type": "text", "text": "Three."}]),
        ]
    ]


def responses(question):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 0.5}'}
    result = {"type": "function_call_output", "call_id": "c", "output": "3"}
    request = {"instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
    last = {"type": "message"} | said([{"type": "output_text", "text": "Three."}])
    return [
        {
            "request": request | {"input": question},
            "response": {"id": question, "output": [thought, call]},
        },
        {
            "request": request | {"input": [result], "previous_response_id": question},
            "response": {"output": [last]},
        },
    ]


def recorded_spans(question):
    def message(role, *parts):
        return {"role": role, "parts": parts}

    def span(operation, given, written):
        content = {
            "gen_ai.system_instructions": [{"type": "text", "content": "Be brief."}],
            "gen_ai.tool.definitions": [{"type": "function", **FUNCTION}],
            "gen_ai.input.messages": given,
            "gen_ai.output.messages": [message("assistant", *written)],
        }
        attributes = {name: json.dumps(value) for name, value in content.items()}
        return tracer.start_span("s", attributes=attributes | {"gen_ai.operation.name": operation})

    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("agent")
    call = {"type": "tool_call", "id": "c", "name": "add", "arguments": {"a": 0.5}}
    result = {"type": "tool_call_response", "id": "c", "response": 3}
    asked = message("user", {"type": "text", "content": question})
    last = [{"type": "text", "content": "Three."}]
    spans = [
        span("chat", [asked, message("assistant", call), message("tool", result)], last),
        span("chat", [asked], [{"type": "reasoning", "content": "Hm."}, call]),
        span("invoke_agent", [asked], last),
        tracer.start_span("GET /"),
    ]
    for each in spans:
        each.end()
    return spans


def console(question):
    return [json.loads(span.to_json()) for span in recorded_spans(question)]


def otlp(question):
    return [MessageToDict(encode_spans(recorded_spans(question)))]


def written(rows):
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path("log.jsonl")


def tasks_of(rows, **options):
    options |= {"agent": print, "data": str(written(rows)), "split": "all"}
    with gym.make("mtrl/agent", **options) as env:
        return env.unwrapped.tasks


@pytest.mark.parametrize("log", [chat_completions, as_text, anthropic, responses, console, otlp])
def test_every_kind_of_log_gives_the_same_chats_and_tasks(log):
    rows = [*log("One?"), *log("Two?")]
    chats = list(read_chats(written(rows)))
    call = '<think>Hm.</think><tool_call>{"name": "add", "arguments": {"a": 0.5}}</tool_call>'
    for chat, question in zip(chats, ["One?", "Two?"], strict=True):
        assert list(map(message_text, chat)) == ["Be brief.", question, call, "3", "Three."]
        assert [m["role"] for m in chat] == ["system", "user", "assistant", "tool", "assistant"]
        assert not any("weight" in message for message in chat)
        assert chat.tools == [{"type": "function", "function": FUNCTION}]
    assert [(task.question, list(task.messages), task.info) for task in tasks_of(rows)] == [
        (question, [SYSTEM, user(question)], {"reference": "Three."})
        for question in ("One?", "Two?")
    ]


@pytest.mark.parametrize("seed", range(10))
def test_each_logged_reply_is_taught_once_after_its_own_prompt_in_any_order(seed):
    rng, example = random.Random(seed), [user("Like this?"), said("Like this.")]
    chats, rows, ends = [example], [], set()
    for number in range(12):
        earlier = rng.choice(chats)
        chats.append([*earlier, user(rng.choice("ab")), said(f"Reply {number}")])
        rows += [pair(chats[-1][:-1], chats[-1][-1])] * rng.randint(1, 2)
        ends = ends - {earlier[-1]["content"]} | {f"Reply {number}"}
    rng.shuffle(rows)
    read = list(read_chats(written(rows)))
    taught = [
        [message["content"] for message in chat[: place + 1]]
        for chat in read
        for place, message in enumerate(chat)
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    assert sorted(taught) == sorted([message["content"] for message in chat] for chat in chats[1:])
    assert sorted(chat[-1]["content"] for chat in read) == sorted(ends)


def test_failed_and_bad_calls_are_left_out_and_counted(caplog):
    rows = [pair([user(f"Q{n}?")], said("A.")) for n in range(20)]
    image = user([{"type": "image_url", "image_url": {"url": "x"}}])
    rows += [
        pair([user("Long?")], said("It is"), "length"),
        {"request": {"messages": [user("Down?")]}, "response": {"error": {"code": 500}}},
        pair([image], said("A cat.")),
        {"request": {"messages": [user("?")]}, "response": "data: {}"},
        responses("Lost?")[1],
        {"request": {"messages": 3}, "response": {"choices": [3]}},
    ]
    assert len(list(read_chats(written(rows)))) == 20
    causes = ("2 calls that failed", "line 23", "'image_url'", "a stream", "'Lost?'", "line 26")
    assert [cause for cause in causes if cause not in caplog.text] == []


def test_spans_without_content_are_refused_with_what_they_lack():
    with pytest.raises(mtrl.UsageError, match=r"gen_ai\.input\.messages"):
        tasks_of(console("?")[-1:])


def test_fields_beside_a_call_label_its_task_and_a_table_of_requests_is_no_log(caplog):
    first, _, last = chat_completions("One?")
    [task] = tasks_of([first | {"customer": "c7"}, last | {"answer": "3", "kind": "sum"}])
    assert (task.answers, task.kind, task.info["customer"]) == (("3",), "sum", "c7")
    [task] = tasks_of([{"question": "Q?", "request": {"input": 1}, "attributes": {}, "span_id": 1}])
    assert task.info["request"] == {"input": 1}
    [task] = ChatEnv(data=anthropic("One?"), split="all").tasks
    assert task.answers == ("Three.",) and "last reply counts as one" in caplog.text


def test_one_log_gives_an_agent_its_warm_up_and_its_tasks(tiny):
    def agent(task, session):
        create = client_of(session).chat.completions.create
        reply = create(model=session.model, messages=task.messages)
        return len(reply.choices[0].message.content)

    log = str(written(row for n in range(10) for row in anthropic(f"Q{n}?")))
    keys = SMALL | {"data": log, "demos": log, "warmup": 2, "group_size": 2}
    mtrl.train("mtrl/agent", options={"agent": agent}, model=tiny, out="run", **keys)
    assert log_of("run", "metrics.jsonl", "warmup")[0]["grad_norm"] > 0
    for episode in log_of("run", "episodes.jsonl", "train"):
        assert episode["messages"][0] == SYSTEM and episode["messages"][1]["content"][0] == "Q"


@pytest.mark.parametrize("reason", ["error", "abort", "model_context_window_exceeded"])
def test_a_reply_that_its_server_broke_off_is_not_taught(reason):
    rows = [pair([user("A?")], said("Yes.")), pair([user("B?")], said("I thi"), reason)]
    Path("calls.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [chat[-1]["content"] for chat in read_chats(Path("calls.jsonl"))] == ["Yes."]
