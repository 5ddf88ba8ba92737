"""What the policy caused is scored, an outage is not, and neither ever raises a score."""

import json
import random
import socket
import sys
from contextlib import contextmanager
from itertools import product
from urllib.error import HTTPError, URLError

import gymnasium as gym
import httpx
import openai
import pytest
from agent_runs import client_of
from chat_servers import chance, completion, scripted_server
from scripted import scored
from sums_env import agent, numbers_in, refusal
from training import log_of

import mtrl
from mtrl.chat.actions import call_text
from mtrl.envs import ChatEnv
from mtrl.rollouts.judging import Rollout, lower_rewards_that_raised, put_crashes_last
from mtrl.runtime.outages import is_outage, never_arrived
from mtrl.types import Transcript

ROWS = [{"question": f"What is {n} plus 7?", "answer": n + 7} for n in range(20)]


@pytest.fixture(autouse=True)
def quickly(no_backoff, quick_agent_runs, monkeypatch):
    monkeypatch.setattr("mtrl.envs.tools.functions.RETRY_SECONDS", (0, 0))


def add(a: int, b: int) -> int:
    return a + b


def evaluate(reply, env="test/blame", rubric=None, **options):
    if env == "test/blame":
        mtrl.register(env, options={"tools": [add], **options})
    keys = {"data": ROWS, "split": "all", "model": "m", "progress": False}
    keys |= {"options": options} if env != "test/blame" else {}
    with scripted_server(reply) as server:
        return mtrl.evaluate(env, base_url=server.url, rubric=rubric, **keys)


def status_error(status):
    request = httpx.Request("GET", "http://127.0.0.1")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))


@pytest.mark.parametrize(
    ("error", "is_down", "may_retry"),
    [
        (ConnectionRefusedError(), True, True),
        (URLError(ConnectionRefusedError()), True, True),
        (httpx.ConnectError(""), True, True),
        (HTTPError("", 503, "", None, None), True, True),
        (status_error(429), True, True),
        (status_error(502), True, False),
        (ConnectionResetError(), True, False),
        (ExceptionGroup("", [ValueError(), mtrl.EnvFailure()]), True, False),
        (status_error(404), False, False),
        (BrokenPipeError(), False, False),
        (TimeoutError(), False, False),
        (ValueError("ConnectionRefusedError: HTTP 503"), False, False),
    ],
)
def test_an_outage_is_known_by_its_type_and_never_by_its_words(error, is_down, may_retry):
    assert (is_outage(error), never_arrived(error)) == (is_down, may_retry)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        *product(["tool", "reward", "solved", "agent"], [ConnectionResetError, ValueError]),
        *[("judge", None), ("server", None)],
    ],
)
def test_no_fault_raises_the_success_of_a_known_policy(fault, error):
    """The faults mostly strike the tasks that the policy gets wrong, which is the worst case."""
    rng = random.Random(fault)
    right = set(rng.sample(range(20), 12))
    struck = {n for n in range(20) if rng.random() < (0.1 if n in right else 0.7)}

    def strike(where, text):
        if fault == where and numbers_in(text)[0] in struck:
            raise error("struck")

    def add(a: int, b: int) -> int:
        strike("tool", str(a))
        return a + b

    def pay(transcript):
        strike("reward", transcript.task.question)
        return 1.0

    class Sums(ChatEnv):
        def tools(self):
            return [add]

        def solved(self):
            strike("solved", self.transcript.task.question)
            return super().solved()

    def policy(body):
        [a, b] = numbers_in(next(m["content"] for m in body["messages"] if m["role"] == "user"))
        if fault == "server" and a in struck:
            return refusal(503, "busy")
        if fault == "agent":
            return completion(str(a + b if a in right else -1))
        return agent(body, right.__contains__)

    def judge(body):
        is_struck = any(f"What is {n} plus" in body["messages"][0]["content"] for n in struck)
        return refusal(500, "down") if is_struck else chance(0.5)

    def own_agent(task, session):
        asked = [{"role": "user", "content": task.question}]
        reply = client_of(session).chat.completions.create(model=session.model, messages=asked)
        strike("agent", task.question)
        return float(reply.choices[0].message.content in task.answers)

    with scripted_server(judge) as server:
        settings = {"questions": ["Is it kind?"], "model": "j", "base_url": server.url}
        rubric = [pay, *[mtrl.Part(judge=settings | {"retries": 0})] * (fault == "judge")]
        if fault == "agent":
            result = evaluate(policy, "mtrl/agent", agent=own_agent)
        else:
            result = evaluate(policy, Sums, rubric)
    assert len(right - struck) / 20 <= result["success"] <= len(right) / 20
    assert result["warnings"] or (fault, error) == ("tool", ValueError)


def test_a_wrong_answer_that_breaks_a_reward_is_scored_with_the_lowest_reward():
    def closeness(transcript):
        return -abs(int(transcript.answer) - int(transcript.task.answers[0]))

    def reply(body):
        a, b = numbers_in(body["messages"][1]["content"])
        return completion({0: "No idea.", 1: "11"}.get(a, str(a + b)))

    result = evaluate(reply, rubric=[closeness])
    assert (result["success"], result["failed_episodes"]) == (0.9, 0)
    assert result["reward"] == pytest.approx(-6 / 20)
    assert "closeness" in result["warnings"][0]


def test_a_turn_reward_that_raises_takes_the_lowest_of_its_batch_and_at_most_0():
    raised, other = scored([0.0, 0.4], 1.0, errors={"t": "raised"}), scored([-0.3, 0.2], 1.0)
    raised.turns[0].raised = ["t"]
    lower_rewards_that_raised([raised, other])
    assert [turn.reward for turn in raised.turns] == [-0.3, 0.4]


@pytest.mark.parametrize("seed", range(20))
def test_a_crash_never_earns_more_than_an_episode_that_finished(seed):
    rng, group = random.Random(seed), []
    for member in range(5):
        rewards = [rng.uniform(-1, 1) for _ in range(rng.randint(1, 4))]
        episode = scored(rewards, 0.0 if member < 2 else rng.uniform(-3, 1))
        earlier = [rng.uniform(-1, 1)]
        group.append(Rollout(Transcript(None), None, [episode], [], earlier, member < 2))
    put_crashes_last(group)
    totals = [own.earned_before[0] + own.episodes[0].reward for own in group]
    assert max(totals[:2]) <= min(totals[2:]) + 1e-9


@contextmanager
def a_closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()


def test_a_refused_request_is_made_again_and_then_left_unscored():
    calls = []
    with a_closed_port() as address:

        def add(a: int, b: int) -> int:
            calls.append(a)
            if a == 0 or (a == 1 and calls.count(1) == 1):
                socket.create_connection(address)
            if a == 2:
                raise ConnectionResetError  # it may have arrived
            return a + b

        result = evaluate(agent, tools=[add])
    assert [calls.count(a) for a in range(4)] == [3, 2, 1, 1]
    assert (result["success"], result["failed_episodes"]) == (0.9, 2)


def test_many_timeouts_of_a_tool_mark_the_score():
    def add(a: int, b: int) -> int:
        if a < 5:
            raise TimeoutError
        return a + b

    result = evaluate(lambda body: agent(body, lambda a: a >= 5), tools=[add])
    assert (result["success"], result["misleading"]) == (0.75, True)
    assert "5 episodes" in result["warnings"][0]


def test_a_policy_that_picks_a_dead_address_is_scored():
    def fetch(url: str) -> str:
        return httpx.get(url, trust_env=False).text

    mtrl.register("test/fetch", options={"data": ROWS, "tools": [fetch]})
    with a_closed_port() as (host, port), gym.make("test/fetch") as env:
        env.reset(seed=0)
        chat = env.step(call_text("fetch", {"url": f"http://{host}:{port}"}))[0]
    assert chat[-1]["content"].startswith("Error: ConnectError")


PROGRAM = """
import json, os, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "Go."}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
route = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
reply = json.load(urllib.request.urlopen(urllib.request.Request(route, body, key)))
text = reply["choices"][0]["message"]["content"]
raise ConnectionRefusedError() if text == "down" else ValueError(text)
"""


def test_a_program_is_blamed_by_what_it_raised_and_not_by_what_the_error_quotes(tmp_path):
    (tmp_path / "agent.py").write_text(PROGRAM)
    with gym.make("mtrl/agent", command=[sys.executable, "agent.py"], data=ROWS) as env:
        env.reset(seed=0)
        info = env.step("Oh.\nTraceback (most recent call last):\nConnectionError: no")[4]
        assert info["metrics"]["crash_rate"] == 1
        env.reset(seed=0)
        with pytest.raises(mtrl.EnvFailure, match="no fault of the model"):
            env.step("down")


def talk(session, turns):
    client, chat = client_of(session), [{"role": "user", "content": "Go."}]
    for _ in range(turns):
        reply = client.chat.completions.create(model=session.model, messages=chat)
        text = reply.choices[0].message.content
        chat += [{"role": "assistant", "content": text}, {"role": "user", "content": "On."}]
        yield reply.id, sum(text.encode()) % 3


def in_segments(own_agent, model, **keys):
    keys |= {"segment_turns": 1, "steps": 3, "tasks_per_step": 1, "group_size": 8, "warmup": 0}
    keys |= {"eval_episodes": 1, "max_turn_tokens": 3, "options": {"agent": own_agent}}
    mtrl.train("mtrl/agent", data=ROWS, model=model, out="run", progress=False, **keys)
    return [e for e in log_of("run", "episodes.jsonl", "train") if e["group"] == 0]


def test_an_early_crash_ranks_last_among_episodes_that_end_segments_later(tiny):
    def costly(task, session):
        for turn, (_, lot) in enumerate(talk(session, 3)):
            if (turn, lot) == (0, 0):
                raise ValueError("unreadable")
        return -1.0 - lot

    ended = [e for e in in_segments(costly, tiny) if e["ending"] == "terminated"]
    crashed, finished = ([e for e in ended if bool(e["errors"]) is own] for own in (True, False))
    assert "ValueError: unreadable" in json.dumps(crashed[0]["errors"])
    for measure in (lambda e: e["reward"], lambda e: e["turns"][-1]["advantage"]):
        assert max(map(measure, crashed)) <= min(map(measure, finished))


@pytest.mark.parametrize(("trainer", "turn"), [("mt-grpo", 0), ("mt-ppo", 2)])
def test_a_reward_for_an_earlier_segment_is_stored_and_trained_on(tiny, trainer, turn):
    def judged_last(task, session):
        (first, lot), *_ = talk(session, 3)
        session.reward(1.0 + lot, completion=first)
        return 0.0

    segments = in_segments(judged_last, tiny, trainer=trainer)
    rewarded = [e for e in segments if e["reward"]]
    assert [e["first_turn"] for e in rewarded] == [turn] * 8
    assert any(e["turns"][0]["advantage"] for e in rewarded)


def test_a_request_for_a_second_model_is_neither_answered_nor_scored():
    def graded(task, session):
        with openai.OpenAI(base_url=session.base_url, api_key=session.api_key) as client:
            for model in ("small", "grader"):
                try:
                    client.chat.completions.create(model=model, messages=[{"role": "user"}])
                except openai.NotFoundError:
                    return 0.0
        return 1.0

    with gym.make("mtrl/agent", agent=graded, data=ROWS) as env:
        env.reset(seed=0)
        with pytest.raises(mtrl.EnvFailure, match="'grader'"):
            env.step("A motto.")
    with gym.make("mtrl/agent", agent=graded, data=ROWS, policy_models="small,grader") as env:
        env.reset(seed=0)
        assert [env.step("A motto.")[2] for _ in range(2)] == [False, True]


def test_a_bad_task_costs_only_itself(tiny):
    class Ledger(ChatEnv):
        def on_reset(self):
            self.total = 7 // int(self.transcript.task.answers[0] != "8")

        def demonstrate(self):
            return str(self.total)

    mtrl.register("test/ledger", env=Ledger, options={"data": ROWS})
    with gym.make("test/ledger") as env:
        with pytest.raises(ZeroDivisionError):
            env.reset(options={"task": 1})
        env.reset(options={"task": 0})
        assert env.step("7")[4]["success"]
    keys = {"warmup": 4, "steps": 0, "max_turn_tokens": 2, "progress": False}
    result = mtrl.train(Ledger, data=ROWS[:4], test_data=ROWS[4:5], model=tiny, **keys)
    assert any("ZeroDivisionError" in warning for warning in result["warnings"])


def test_rows_that_were_left_out_are_in_every_result(tmp_path):
    rows = (f"What is {n} plus 7?,{n + 7 if n > 2 else ''}\n" for n in range(20))
    (tmp_path / "sums.csv").write_text("question,answer\n" + "".join(rows))
    mtrl.register("test/gaps", options={"data": "sums.csv", "tools": [add]})
    with scripted_server(agent) as server:
        for _ in range(2):  # the second time, the file is not read again
            result = mtrl.evaluate("test/gaps", model="m", base_url=server.url, progress=False)
            assert "left out 3 of the 20 rows" in result["warnings"][0]
