"""Outside agents, through the real `openai` client."""

import asyncio
import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import gymnasium as gym
import httpx
import openai
import pytest
from agent_runs import HTTP, ROWS, SMALL, client_of, play, user
from stand_ins import free_port
from training import log_of

import mtrl
from mtrl.chat.actions import call_text
from mtrl.types import Turn, context_ids

pytestmark = pytest.mark.usefixtures("quick_agent_runs")
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def ask(session, *chat, **more):
    chat = [user(message) if isinstance(message, str) else message for message in chat]
    return client_of(session).chat.completions.create(model=session.model, messages=chat, **more)


def said(reply):
    return reply.choices[0].message.model_dump()


def train(agent, model, options=(), **keys):
    options = {"agent": agent, **dict(options)}
    mtrl.train("mtrl/agent", options=options, data=ROWS, model=model, out="run", **SMALL | keys)
    return log_of("run", "metrics.jsonl", "train"), log_of("run", "episodes.jsonl", "train")


def test_it_is_an_ordinary_environment():
    heard = []

    async def agent(task, session):
        async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
            chat = [user(f"{task.question} {task.info['level']}")]
            first = await client.chat.completions.create(model="m", messages=chat, tools=TOOLS)
            session.reward(0.5)
            [call] = first.choices[0].message.tool_calls
            chat += [
                first.choices[0].message,
                {"role": "tool", "tool_call_id": call.id, "content": "3"},
            ]
            last = await client.chat.completions.create(model="m", messages=chat)
        session.reward(0.25, completion=first.id)
        heard.extend([first.choices[0], last.choices[0]])
        return 1

    call = "<think>Hm.</think>" + call_text("add", {"a": 1})
    (chat, info), second, last = play(agent, call, "It is 3.")
    assert (chat, info["tools"][0]["function"]["name"]) == ([user("Q3? 3")], "add")
    assert (second[0][-1]["content"], second[1:4], second[4]["tools"]) == (
        "3",
        (0.5, False, False),
        [],
    )
    assert (last[1:3], last[4]["success"]) == ((1.25, True), True)
    assert last[4]["turn_rewards"] == {0: {"given": 0.75}, 1: {"given": 0}}
    assert [choice.finish_reason for choice in heard] == ["tool_calls", "stop"]
    assert (heard[0].message.reasoning_content, heard[0].message.content) == ("Hm.", None)
    assert heard[0].message.tool_calls[0].function.arguments == '{"a": 1}'


def test_an_async_client_that_is_left_open_can_be_closed_later():
    clients = []

    async def agent(task, session):
        clients.append(openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key))
        await clients[-1].chat.completions.create(model="m", messages=[user("?")])
        return 1

    async def later():
        """What the client's finaliser does, on whichever loop is then running."""
        await clients[0].close()
        return clients[0].is_closed()

    assert play(agent, "a")[-1][1] == 1
    assert asyncio.run(later())


def test_streams_of_both_apis_add_up_to_their_replies():
    heard = []

    def agent(task, session):
        client = client_of(session)
        with client.chat.completions.stream(
            model="m", messages=[user("?")], tools=TOOLS, stream_options={"include_usage": True}
        ) as stream:
            whole = stream.get_final_completion()
        message = whole.choices[0].message
        heard.append((message.content, [call.function.arguments for call in message.tool_calls]))
        assert whole.usage and whole.choices[0].finish_reason == "tool_calls"
        tools = [{"type": "function", **FUNCTION}]
        with client.responses.stream(model="m", input="?", instructions="A", tools=tools) as stream:
            deltas = [e.delta for e in stream if e.type.endswith(".delta")]
            response = stream.get_final_response()
        openai.types.responses.Response.model_validate(response.model_dump())
        heard.append((deltas[0], deltas[1:]))
        outputs = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "R"}
            for item in response.output[1:]
        ]
        last = client.responses.create(model="m", previous_response_id=response.id, input=outputs)
        return float(last.output_text == "Done.")

    calls = "Well." + call_text("add", {"a": 1}) + call_text("add", {"a": 2})
    *_, before, last = play(agent, calls, calls, "Done.")
    assert heard == [("Well.", ['{"a": 1}', '{"a": 2}'])] * 2
    assert [m["role"] for m in before[0]] == ["user", "assistant", "tool", "tool"]
    assert last[-1]["success"]


def test_both_apis_give_what_shapes_the_reply_in_one_form():
    schema = {"name": "sum", "schema": {"type": "object"}, "strict": True}
    function = FUNCTION | {"description": "", "strict": True}
    shape = {
        "response_format": {"type": "json_schema", "json_schema": schema},
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "parallel_tool_calls": False,
    }

    def agent(task, session):
        ask(session, "?", tools=[{"type": "function", "function": function}], **shape)
        client_of(session).responses.create(
            model=session.model,
            input="?",
            tools=[{"type": "function", **function}],
            text={"format": {"type": "json_schema", **schema}},
            tool_choice={"type": "function", "name": "add"},
            parallel_tool_calls=False,
        )
        ask(session, "?")

    *shaped, plain = (step[-1] for step in play(agent, "a", "b"))
    assert plain["request"] == {"stop": [], "max_tokens": None}
    for info in shaped:
        assert info["request"] == plain["request"] | shape
        assert info["tools"][0]["function"] == function


def contexts(episode):
    turns = [
        Turn(t["prompt_ids"], t["ids"], new_context=t["new_context"]) for t in episode["turns"]
    ]
    return [(context_ids(turns[:n], turn), turn.ids) for n, turn in enumerate(turns)]


def forking(task, session):
    """Six turns: a start, its continuation, a sub-agent, a fork of the first, a return, a trim."""
    chunks = ask(session, task.question, stream=True, tools=TOOLS)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    first = [task.question, {"role": "assistant", "content": [{"type": "text", "text": text}]}]
    second = ask(session, *first, "More.", tools=TOOLS)
    ask(session, {"role": "developer", "content": "Help."}, "Sub.")
    ask(session, *first, "Other.", tools=TOOLS)
    fifth = ask(session, *first, "More.", said(second), "Back.", tools=TOOLS)
    ask(session, task.question, said(fifth), "Trimmed.", tools=TOOLS)
    session.reward(len(text), completion=second.id)
    return len(fifth.choices[0].message.content)


@pytest.mark.parametrize(
    "keys", [{"trainer": "mt-ppo", "prefix_tree": False}, {"branching": True}], ids=str
)
def test_tokens_stay_exact_through_streaming_sub_agents_and_trimming(tiny, keys, caplog):
    [step], episodes = train(forking, tiny, {"replayable": "branching" in keys}, **keys)
    assert (step["failed_episodes"], step["crash_rate"], step["continued_rate"]) == (0, 0, 3 / 5)
    assert step["ratio_gap"] < 1e-3 and step["grad_norm"] > 0
    assert "there is no warm-up" in caplog.text
    for episode in episodes:
        own = contexts(episode)
        for child, parent in ((1, 0), (3, 0), (4, 1)):
            before = [*own[parent][0], *own[parent][1]]
            assert own[child][0][: len(before)] == before
        given = [turn["rewards"]["given"] for turn in episode["turns"]]
        assert given == [0, len(episode["turns"][0]["text"]), 0, 0, 0, 0]


def test_a_cut_off_turn_and_a_stop_text_reach_the_agent(tiny, caplog):
    heard = []

    def agent(task, session):
        whole, short = ask(session, "?", temperature=0.3), ask(session, "?", max_tokens=2)
        stop = whole.choices[0].message.content[3:5]
        heard.extend([whole, short, ask(session, "?", stop=stop), stop])
        return 1

    scores = mtrl.evaluate(
        "mtrl/agent",
        options={"agent": agent},
        data=ROWS,
        model=tiny,
        episodes=1,
        max_turn_tokens=20,
    )
    whole, short, stopped, stop = heard
    reasons = [(own.choices[0].finish_reason, own.usage.completion_tokens) for own in heard[:2]]
    assert reasons == [("length", 20), ("length", 2)]
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens < 7) == ("stop", True)
    assert said(stopped)["content"] == said(whole)["content"].partition(stop)[0]
    assert (scores["success"], scores["turns"], short.usage.prompt_tokens > 0) == (1, 3, True)
    assert caplog.text.count("cannot honour the agent's parameter temperature") == 1


@pytest.mark.parametrize("says_so", [True, False])
def test_a_retried_request_is_one_turn_and_a_repeated_one_is_two(says_so, no_backoff):
    gave_up = threading.Event()

    def agent(task, session):
        with suppress(openai.APITimeoutError):
            client = client_of(session, max_retries=int(says_so), timeout=0.3)
            client.chat.completions.create(model=session.model, messages=[user("?")])
        time.sleep(0.1)
        gave_up.set()
        return float([said(ask(session, "?"))["content"] for _ in range(2)] == ["a", "b"])

    with gym.make("mtrl/agent", agent=agent, data=ROWS) as env:
        env.reset(seed=0)
        gave_up.wait(30)
        assert [env.step(action)[1:3] for action in "ab"] == [(0, False), (1, True)]


def test_a_retry_of_a_request_that_was_answered_gets_that_answer():
    def agent(task, session):
        first, again = (
            ask(session, "?", extra_headers={"x-stainless-retry-count": n}) for n in "01"
        )
        return float(first.id == again.id)

    assert play(agent, "a")[-1][1:3] == (1, True)


def test_a_crash_scores_the_lowest_of_its_group_and_is_shown_once(tiny, caplog):
    def agent(task, session):
        text = said(ask(session, task.question))["content"]
        return -len(text) if len(text) % 2 else json.loads("{" + text)

    [step], episodes = train(agent, tiny, group_size=8)
    assert 0 < step["crash_rate"] < 1 and not step["failed_episodes"]
    for episode in episodes:
        lowest = min(e["reward"] for e in episodes if e["group"] == episode["group"])
        assert lowest < 0 and (episode["reward"] == lowest or not episode["metrics"]["crash_rate"])
    assert caplog.text.count("Traceback") == 1 and "json.loads" in caplog.text


def after_a_call(then):
    def agent(task, session):
        ask(session, "?")
        return then(session)

    return agent


def wrapped_outage(session):
    try:
        HTTP.get(f"http://127.0.0.1:{free_port()}")
    except httpx.ConnectError as error:
        raise RuntimeError("the tool failed") from error


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda task, session: 1 / 0, "before it called the model: ZeroDivisionError"),
        (lambda task, session: 1, "before it called the model: it returned 1"),
        (after_a_call(wrapped_outage), "no fault of the model: RuntimeError"),
        (after_a_call(lambda s: client_of(s).moderations.create(input="?")), "no route"),
    ],
)
def test_a_failure_that_is_not_the_models_leaves_the_episode_out(agent, message):
    with pytest.raises(mtrl.EnvFailure, match=message):
        play(agent, "a")


@pytest.mark.parametrize("then", [lambda s: None, lambda s: float("nan"), lambda s: sys.exit(0)])
def test_no_outcome_is_the_lowest_and_no_success(then):
    _, reward, ended, _, info = play(after_a_call(then), "a", lowest_outcome=-2, success_at=-5)[-1]
    assert (reward, ended, info["success"], info["metrics"]["crash_rate"]) == (-2, True, False, 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hung_agent_is_ended(is_async):
    ended = threading.Event()

    def plain(task, session):
        try:
            ask(session, "?")
            while True:
                time.sleep(0.01)
        finally:
            ended.set()

    async def waiting(task, session):
        try:
            await asyncio.to_thread(ask, session, "?")
            await asyncio.Event().wait()
        finally:
            ended.set()

    info = play(waiting if is_async else plain, "a", max_agent_seconds=1.5)[-1][-1]
    assert (info["metrics"]["crash_rate"], ended.wait(30)) == (1, True)


def test_at_a_limit_the_agent_is_refused_and_may_still_give_rewards(tiny):
    def agent(task, session):
        first = ask(session, "?")
        with pytest.raises(openai.BadRequestError, match="episode_over"):
            for _ in range(9):
                ask(session, "?")
        session.reward(2, completion=first.id)
        return 0.5

    assert play(agent, "a", "b", max_turns=2)[-1][1:4] == (2.5, False, True)
    _, episodes = train(agent, tiny, max_episode_tokens=7)
    for episode in episodes:
        assert (episode["ending"], episode["turns"][0]["rewards"]) == (
            "episode_tokens",
            {"given": 2},
        )
        assert episode["reward"] == 2.5


def test_the_endpoint_takes_only_its_episodes_key_and_refuses_what_it_cannot_use():
    sessions = []

    def agent(task, session):
        sessions.append(session)
        ask(session, "?")
        return 1

    def post(session, key, route="chat/completions", **content):
        headers = {"Authorization": f"Bearer {key}"}
        return HTTP.post(f"{session.base_url}/{route}", headers=headers, **content).status_code

    with gym.make("mtrl/agent", agent=agent, data=ROWS) as env:
        env.reset(seed=0)
        with gym.make("mtrl/agent", agent=agent, data=ROWS) as other:
            other.reset(seed=0)
            own, theirs = sessions
            assert post(own, theirs.api_key, json={}) == post(own, "x", json={}) == 401
        assert post(theirs, theirs.api_key, json={}) == 401
        bad = [b"{", b"[]", b"[" * 10**5, b'{"messages": []}', b'{"messages": [{"role": "x"}]}']
        bad += [b'{"messages": [{"role": "user"}], "tools": [{"function": 3}]}']
        assert {post(own, own.api_key, content=content) for content in bad} == {400}
        assert post(own, own.api_key, "rewards", json={"reward": 1}) == 400
        address = urlsplit(own.base_url)
        with socket.create_connection((address.hostname, address.port), 30) as connection:
            head = f"POST {address.path}/responses HTTP/1.1\r\nHost: x\r\nContent-Length: {10**10}"
            connection.sendall(f"{head}\r\nAuthorization: Bearer {own.api_key}\r\n\r\n".encode())
            assert b" 413 " in connection.recv(100)
        assert env.step("a")[1:3] == (1, True)


def test_64_agents_wait_at_once_and_each_calls_side_by_side(tiny):
    everyone = threading.Barrier(64, timeout=60)

    def agent(task, session):
        ask(session, "?")
        everyone.wait()
        with ThreadPoolExecutor(2) as threads:
            return len({reply.id for reply in threads.map(lambda n: ask(session, "!"), range(2))})

    keys = {"data": ROWS[:8], "split": "all", "samples": 8, "temperature": 1, "max_turn_tokens": 1}
    scores = mtrl.evaluate("mtrl/agent", options={"agent": agent}, model=tiny, **keys)
    assert (scores["episodes"], scores["reward"], scores["turns"]) == (64, 2, 3)


def test_rubric_parts_add_to_the_agents_own_rewards_and_check_passes():
    def agent(task, session):
        reply = said(ask(session, task.question, tools=TOOLS))
        for call in reply["tool_calls"] or ():
            result = {"role": "tool", "tool_call_id": call["id"], "content": "Three."}
            reply = said(ask(session, task.question, reply, result, tools=TOOLS))
            return float(reply["content"] == "3")
        return 0

    def expert(transcript):
        return "3" if transcript.steps else call_text("add", {})

    part = mtrl.Part(lambda own: own.steps[-1].tool_ran, "turn", name="ran")
    _, first, last = play(agent, call_text("add", {}), "3", rubric=[part])
    assert (first[-1]["rewards"], last[1]) == ({"given": 0, "returned": 0, "ran": 1}, 1)
    options = {"agent": agent, "expert": expert}
    assert mtrl.check("mtrl/agent", options=options, data=ROWS, tasks=2)["failures"] == []


def test_a_mixture_takes_it_and_the_viewer_shows_its_turns(mtrl_, tiny):
    options = {"mtrl/agent": {"agent": forking, "data": ROWS}}
    mixture = {"mtrl/agent": 1, "mtrl/search-qa": 1}
    result = mtrl.train(mixture, options=options, model=tiny, out="run", **SMALL)
    assert result["scores"]["final"]["by_env"]["mtrl/agent"]["turns"] == 6
    assert mtrl_("view run --out run.html")[0] == 0
    for episode in log_of("run", "episodes.jsonl", "train"):
        turns = sum(message["role"] == "assistant" for message in episode["messages"])
        assert turns == len(episode["turns"])
    assert mtrl_("export run --out chats.jsonl")[0] == 0
    assert Path("chats.jsonl").read_text().count("\n") == 4 * 4 + 4  # an agent holds four


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "either agent"), ({"command": "no-such-program -x"}, "no program 'no-such-program'")],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(mtrl.UsageError, match=message):
        gym.make("mtrl/agent", data=ROWS, **options)
