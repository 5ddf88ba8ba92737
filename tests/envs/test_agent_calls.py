"""What an agent asks for beside one plain turn: other models, choices, parameters and images."""

import json
import threading
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import openai
import pytest
from agent_runs import ROWS, SMALL, client_of, play, user
from chat_servers import completion, scripted_server
from training import log_of

import mtrl

pytestmark = pytest.mark.usefixtures("quick_agent_runs")
KEY = "key-of-the-upstream-7"
ROUTES = ("/v1/chat/completions", "/v1/embeddings", "/v1/responses")
URL = "data:image/png;base64,AAAA"
LOOK = [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": URL}}]
TOOLS = [{"type": "function", "function": {"name": "add", "strict": True}}]


def ask(session, model="policy", text="?", retries=0, **more):
    create = client_of(session, max_retries=retries).chat.completions.create
    return create(model=model, messages=[user(text)], **more)


def text_of(reply):
    return reply.choices[0].message.content


def served(agent, reply=lambda body: completion("A."), **keys):
    """The scores, and what the server was sent."""
    with scripted_server(reply) as server:
        keys |= {"model": "m", "base_url": server.url, "data": ROWS, "episodes": 1}
        return mtrl.evaluate("mtrl/agent", options={"agent": agent}, **keys), server.requests


def test_other_models_and_embeddings_go_upstream_and_are_no_turns(tiny, monkeypatch):
    monkeypatch.setenv("MTRL_UPSTREAM_API_KEY", KEY)
    heard = set()

    def upstream(body):
        if "input" in body:
            return {"data": [{"embedding": [0.5]}]}
        chunk = {"choices": [{"index": 0, "delta": {"content": f"Hint {KEY}"}}]}
        return f"data: {json.dumps(chunk)}\n\n".encode() if body.get("stream") else completion("2")

    def agent(task, session):
        [chunk] = ask(session, "planner", stream=True)
        heard.add(hint := chunk.choices[0].delta.content)
        said = text_of(ask(session, text=hint))
        [vector] = client_of(session).embeddings.create(model="e", input=said).data
        return vector.embedding[0] + float(text_of(ask(session, "grader", said, seed=3)))

    with scripted_server(upstream, ROUTES) as server:
        options = {"agent": agent, "upstream": server.url}
        keys = SMALL | {"group_size": 2, "journal": True}
        mtrl.train("mtrl/agent", options=options, data=ROWS, model=tiny, out="run", **keys)
    episodes = log_of("run", "episodes.jsonl", "train")
    assert [(len(e["turns"]), e["reward"]) for e in episodes] == [(1, 2.5)] * 4
    assert (server.headers["Authorization"], heard) == (f"Bearer {KEY}", {"Hint [key]"})
    assert {body.get("seed") for body in server.requests if body["model"] == "grader"} == {3}
    assert not any(KEY.encode() in f.read_bytes() for f in Path("run").rglob("*") if f.is_file())


def test_upstream_gets_no_key_that_is_not_its_own(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def agent(task, session):
        return float(text_of(ask(session, "grader", text_of(ask(session, "mine")))))

    with scripted_server(lambda body: completion("1")) as server:
        assert play(agent, "a", upstream=server.url, policy_models="mine")[-1][1] == 1
        assert "Authorization" not in server.headers
        with pytest.raises(mtrl.EnvFailure, match=r"before it called the model.*policy_models"):
            play(agent, "a", upstream=server.url)
    with pytest.raises(mtrl.UsageError, match="upstream: give the key in an environment variable"):
        play(agent, upstream=f"http://me:{KEY}@127.0.0.1/v1")


def test_a_resumed_or_restored_episode_does_not_ask_upstream_again():
    notes, interruptions = iter(range(99)), [KeyboardInterrupt]

    def agent(task, session):
        for _ in range(3):
            ask(session, text=text_of(ask(session, "notes")))
        return 1

    def reply(body):
        if body["model"] == "notes":
            return completion(f"Note {next(notes)}")
        return completion("A.")

    def interrupt(transcript):
        if len(transcript.steps) == 2 and interruptions:
            raise interruptions.pop()
        return 0

    with scripted_server(reply) as server:
        options = {"agent": agent, "upstream": server.url, "replayable": True}
        keys = {"model": "m", "base_url": server.url, "episodes": 1, "out": "eval", "resume": True}
        keys["options"] = options | {"rubric": [mtrl.Part(interrupt, "turn")]}
        with pytest.raises(KeyboardInterrupt):
            mtrl.evaluate("mtrl/agent", data=ROWS, **keys)
        assert mtrl.evaluate("mtrl/agent", data=ROWS, **keys)["success"] == 1
        asked = [body["messages"][0]["content"] for body in server.requests]
        assert asked == ["?", "Note 0", "?", "Note 1", "?", "Note 2"]

        with gym.make("mtrl/agent", data=ROWS, **options) as env:
            env.reset(seed=0)
            env.step("a")
            env.unwrapped.restore(env.unwrapped.snapshot())
            assert env.step("b")[0] == [user("Note 5")]


@pytest.mark.parametrize(
    ("statuses", "failure"),
    [([503], "HTTP 503"), ([401], "MTRL_UPSTREAM_API_KEY"), ([400], None), ([503, 200], None)],
)
def test_a_failed_upstream_leaves_the_episode_unscored_even_if_the_agent_goes_on(
    statuses, failure, monkeypatch, no_backoff
):
    monkeypatch.setenv("MTRL_UPSTREAM_API_KEY", KEY)
    left, errors = iter(statuses), []

    def agent(task, session):
        ask(session)
        try:
            ask(session, "grader", retries=len(statuses) - 1)
        except openai.APIStatusError as error:
            errors.append(str(error))
        return 0.5

    with scripted_server(lambda body: (next(left), {}, {"error": f"Not {KEY}"})) as server:
        if failure:
            with pytest.raises(mtrl.EnvFailure, match=failure) as raised:
                play(agent, "a", upstream=server.url)
            errors.append(str(raised.value))
        else:
            assert play(agent, "a", upstream=server.url)[-1][1] == 0.5
    assert KEY not in str(errors) and bool(errors) == (200 not in statuses)


def test_an_upstream_that_hangs_is_not_the_models_fault():
    over = threading.Event()

    def agent(task, session):
        return ask(session, "grader", text_of(ask(session)))

    with scripted_server(lambda body: over.wait(30) and completion()) as server:
        with pytest.raises(mtrl.EnvFailure, match="upstream server"):
            play(agent, "a", upstream=server.url, max_agent_seconds=1)
        over.set()


def test_each_choice_is_a_turn_of_its_own(tiny):
    def agent(task, session):
        with client_of(session).chat.completions.stream(
            model=session.model, messages=[user("?")], n=3
        ) as stream:
            reply = stream.until_done().current_completion_snapshot
        session.reward(len({choice.message.content for choice in reply.choices}), reply.id)
        chat = [
            user("?"),
            {"role": "assistant", "content": reply.choices[1].message.content},
            user("Go on."),
        ]
        last = client_of(session).chat.completions.create(model=session.model, messages=chat, n=2)
        return float([choice.index for choice in last.choices] == [0, 1]) + len(text_of(last))

    keys = SMALL | {"group_size": 2}
    mtrl.train("mtrl/agent", options={"agent": agent}, data=ROWS, model=tiny, out="run", **keys)
    [step] = log_of("run", "metrics.jsonl", "train")
    assert (step["crash_rate"], step["continued_rate"], step["ratio_gap"] < 1e-3) == (0, 0.5, True)
    for episode in log_of("run", "episodes.jsonl", "train"):
        assert [turn["rewards"]["given"] for turn in episode["turns"]] == [0, 0, 3, 0, 0]


def test_a_served_model_gets_every_field_through_both_apis():
    shared = {"top_p": 0.5, "parallel_tool_calls": False, "tool_choice": "required"}
    form = {"type": "json_object"}

    def agent(task, session):
        more = {"response_format": form, "reasoning_effort": "low", "seed": 7, "n": 2}
        ask(session, text=LOOK, tools=TOOLS, extra_body={"top_k": 3}, **shared, **more)
        parts = [{"type": "input_text", "text": "Look."}, {"type": "input_image", "image_url": URL}]
        client_of(session).responses.create(
            model=session.model,
            input=[user(parts)],
            tools=[{"type": "function", **TOOLS[0]["function"]}],
            text={"format": form},
            reasoning={"effort": "low"},
            extra_body={"top_k": 3},
            **shared,
        )
        return 1

    scores, requests = served(agent)
    assert (scores["success"], scores["warnings"], len(requests)) == (1, [], 3)
    assert [body["seed"] for body in requests[:2]] == [7, 8]
    wanted = shared | {"response_format": form, "reasoning_effort": "low", "top_k": 3}
    for body in requests:
        assert wanted.items() <= body.items() and "n" not in body
        assert body["tools"][0]["function"]["strict"] is True
        [message] = body["messages"]
        message["content"][1]["image_url"].pop("detail", None)
        assert message == user(LOOK)


def test_a_server_that_is_asked_in_tags_gets_images_and_no_tool_choice():
    def agent(task, session):
        chat = [user(LOOK), user("Well?")]
        create = client_of(session).chat.completions.create
        return bool(create(model="m", messages=chat, tools=TOOLS, tool_choice="auto"))

    _, [body] = served(agent, tool_format="tags")
    assert body["messages"][1:] == [user(LOOK), user("Well?")] and "tool_choice" not in body


def test_a_local_policy_refuses_an_image_and_is_not_blamed():
    errors = []

    def agent(task, session):
        ask(session)
        try:
            ask(session, text=LOOK)
        except openai.BadRequestError as error:
            errors.append(error.message)
            raise

    with pytest.raises(mtrl.EnvFailure, match=r"no fault of the model.*reads only text"):
        play(agent, "a")
    assert "image_url" in errors[0]


def test_an_agent_that_fails_for_want_of_log_probs_is_not_scored():
    def agent(task, session):
        return ask(session, logprobs=True).choices[0].logprobs.content[0].logprob

    with pytest.raises(mtrl.EnvFailure, match="cannot honour its parameter logprobs"):
        play(agent, "a")


def test_without_upstream_a_request_for_embeddings_names_that_option():
    def agent(task, session):
        ask(session)
        with suppress(openai.NotFoundError):
            client_of(session).embeddings.create(model="e", input="?")
        return 0

    with pytest.raises(mtrl.EnvFailure, match=r"'e'.*the option upstream"):
        play(agent, "a")
