"""Outside agents, through the real `anthropic` client."""

import json
import sys

import anthropic
import pytest
from agent_runs import ROWS, SMALL, play, user
from chat_servers import completion, scripted_server
from pydantic import BaseModel
from training import log_of

import mtrl
from mtrl.chat.actions import call_text

pytestmark = pytest.mark.usefixtures("quick_agent_runs")
HTTP = anthropic.DefaultHttpxClient(trust_env=False)
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"name": "add", "description": "Add.", "input_schema": SCHEMA, "strict": True}]
FUNCTION = {"name": "add", "description": "Add.", "parameters": SCHEMA, "strict": True}
SYSTEM = [
    {"type": "text", "text": "Be brief."},
    {"type": "text", "text": "Be right.", "cache_control": {"type": "ephemeral"}},
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def messages_of(session, key=None):
    keys = {"base_url": session.anthropic_base_url, "api_key": key or session.api_key}
    return anthropic.Anthropic(**keys, http_client=HTTP, max_retries=0).messages


def ask(session, *chat, streams=False, **more):
    chat = [message if isinstance(message, dict) else user(message) for message in chat]
    keys = {"model": session.model, "max_tokens": 99, "messages": chat} | more
    if not streams:
        return messages_of(session).create(**keys)
    with messages_of(session).stream(**keys) as stream:
        return stream.get_final_message()


def turn_of(reply):
    return {"role": "assistant", "content": reply.content}


@pytest.mark.parametrize("streams", [False, True])
def test_system_blocks_tools_and_thinking_become_one_chat_and_back(streams):
    heard = []

    def agent(task, session):
        keys = {"system": SYSTEM, "tools": TOOLS, "streams": streams}
        first = ask(session, "Sum?", thinking={"type": "adaptive"}, **keys)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": str(block.input["a"])}
            for block in reversed(first.content[2:])
        ]
        chat = ["Sum?", turn_of(first), [*results, {"type": "text", "text": "Well?"}]]
        heard.extend([first, ask(session, *chat, stop_sequences=["!"], **keys)])
        session.reward(0.5, completion=first.id)
        return 1

    calls = "<think>Hm.</think>So." + call_text("add", {"a": 1}) + call_text("add", {"a": 2})
    (opening, info), second, last = play(agent, calls, "<think>Ah!</think>It is 3! Yes.")
    assert opening == [{"role": "system", "content": "Be brief.\n\nBe right."}, user("Sum?")]
    assert info["tools"] == [{"type": "function", "function": FUNCTION}]
    assert second[0][2:] == last[0][2:-1] and second[0][2] == second[4]["new_messages"][0]
    assert [(m["role"], m["content"]) for m in second[0][3:]] == [
        *(("tool", "1"), ("tool", "2"), ("user", "Well?"))
    ]
    first, final = (anthropic.types.Message.model_validate(m.model_dump()) for m in heard)
    thought, text, *uses = first.content
    assert (thought.thinking, text.text, [use.input for use in uses]) == (
        *("Hm.", "So.", [{"a": 1}, {"a": 2}]),
    )
    assert (first.stop_reason, final.stop_reason, final.stop_sequence) == (
        *("tool_use", "stop_sequence", "!"),
    )
    assert [block.text for block in final.content] == ["It is 3"]
    assert last[4]["turn_rewards"] == {0: {"given": 0.5}, 1: {"given": 0}}


def test_an_agent_on_the_client_trains_on_the_tokens_that_were_sampled(tiny):
    counts = []

    def agent(task, session):
        keys = {"system": SYSTEM, "tools": TOOLS}
        first = ask(session, task.question, **keys)
        chat = [user(task.question), turn_of(first), user("Go on.")]
        count = messages_of(session).count_tokens(model=session.model, messages=chat, **keys)
        last = ask(session, *chat, streams=True, **keys)
        counts.append(count.input_tokens / last.usage.input_tokens)
        assert (last.stop_reason == "max_tokens") == (last.usage.output_tokens == 6)
        return len(last.content[0].text)

    mtrl.train("mtrl/agent", options={"agent": agent}, data=ROWS, model=tiny, out="run", **SMALL)
    [step] = log_of("run", "metrics.jsonl", "train")
    assert (step["failed_episodes"], step["crash_rate"], step["continued_rate"]) == (0, 0, 1)
    assert step["ratio_gap"] < 1e-3 and step["grad_norm"] > 0
    assert counts == pytest.approx([1] * len(counts), rel=0.3)


@pytest.mark.parametrize("opening_tokens", [197, 98])
def test_a_count_allows_for_the_template_once_however_long_the_chat_grows(opening_tokens):
    """Those are the counts of such a prompt in Granite's format, and in tags."""
    counts = []

    def agent(task, session):
        for chat in (["Sum?"], ["Sum?", {"role": "assistant", "content": "a"}, "the " * 1000]):
            chat = [message if isinstance(message, dict) else user(message) for message in chat]
            counted = messages_of(session).count_tokens(model="m", messages=chat, tools=TOOLS)
            counts.append(counted.input_tokens)
            ask(session, *chat, model="m", tools=TOOLS)

    play(agent, {"content": "a", "usage": {"prompt_tokens": opening_tokens}})
    assert counts == pytest.approx([197, opening_tokens + 1000], rel=0.15)


def test_a_program_finds_the_endpoint_in_its_variables():
    code = (
        "import anthropic; reply = anthropic.Anthropic().messages.create("
        f"model='claude', max_tokens=9, messages=[{user('?')}]); print(reply.content[0].text)"
    )
    assert play(None, "0.75", command=[sys.executable, "-c", code])[-1][1] == 0.75


def test_a_program_that_is_given_the_users_key_keeps_it(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "mine")
    command = ["sh", "-c", 'echo "$ANTHROPIC_API_KEY,$ANTHROPIC_BASE_URL." >&2; exit 1']
    with pytest.raises(mtrl.EnvFailure, match=r"mine,\."):
        play(None, command=command, variables="ANTHROPIC_API_KEY")


def test_tool_choice_and_the_output_format_take_the_form_of_chat_completions():
    class Sum(BaseModel):
        a: int

    def agent(task, session):
        for choice in ({"type": "any"}, {"type": "tool", "name": "add"}):
            ask(session, "?", tools=TOOLS, tool_choice=choice | {"disable_parallel_tool_use": True})
        keys = {"model": session.model, "max_tokens": 9, "messages": [user("?")]}
        return messages_of(session).parse(output_format=Sum, **keys).parsed_output.a

    *steps, last = play(agent, "a", "b", '{"a": 7}')
    anyone, named, typed = (step[-1]["request"] for step in steps)
    assert (anyone["tool_choice"], anyone["parallel_tool_calls"]) == ("required", False)
    assert named["tool_choice"] == {"type": "function", "function": {"name": "add"}}
    assert (typed["response_format"]["json_schema"]["schema"]["required"], last[1]) == (["a"], 7)


def test_another_model_and_a_served_policy_are_asked_through_chat_completions():
    def reply(body):
        function = {"name": "add", "arguments": json.dumps({"a": len(body["model"])})}
        said = completion(None)
        said["choices"][0]["message"]["tool_calls"] = [{"id": "c", "function": function}]
        return said

    def agent(task, session):
        keys = {"tools": TOOLS, "tool_choice": {"type": "any"}, "system": "Hi.", "streams": True}
        replies = [ask(session, [IMAGE], model=name, **keys) for name in ("policy", "grader")]
        assert [reply.stop_reason for reply in replies] == ["tool_use"] * 2
        return sum(reply.content[0].input["a"] for reply in replies)

    with scripted_server(reply) as server:
        keys = {"model": "m", "base_url": server.url, "data": ROWS, "episodes": 1}
        options = {"agent": agent, "upstream": server.url}
        scores = mtrl.evaluate("mtrl/agent", options=options, **keys)
    assert (scores["reward"], scores["turns"]) == (len("m") + len("grader"), 1)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for body in server.requests:
        assert body["messages"] == [{"role": "system", "content": "Hi."}, user([image])]
        assert (body["tools"][0]["function"], body["tool_choice"]) == (FUNCTION, "required")


def test_what_it_cannot_use_is_refused_with_the_clients_own_errors():
    def agent(task, session):
        with pytest.raises(anthropic.AuthenticationError):
            messages_of(session, "x").create(model="m", max_tokens=9, messages=[user("?")])
        for chat, more, cause in [
            ([[IMAGE]], {}, "reads only text"),
            (["?", {"role": "assistant", "content": "{"}], {}, "prefill"),
            ([[{"type": "tool_result"}]], {}, "tool_use_id"),
            ([[3]], {}, "cannot be used"),
            ([[{"type": "image", "source": "x"}]], {}, "cannot be used"),
            (["?"], {"tool_choice": {"type": "all"}}, "all"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=cause):
                ask(session, *chat, **more)
        return float(ask(session, "?").stop_reason == "end_turn")

    assert play(agent, "a")[-1][1] == 1
