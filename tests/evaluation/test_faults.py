"""A fault outside the policy is named, and never passes for the model's score."""

import json
from functools import partial
from itertools import count

import pytest
from chat_servers import completion, scripted_server
from sums_env import agent, refusal, register

import mtrl
from mtrl.runs.faults import faults_in, misleads
from mtrl.types import Episode

pytestmark = pytest.mark.usefixtures("no_backoff")


@pytest.fixture
def score(mtrl_):
    def scored(env, reply, flags="--json"):
        with scripted_server(reply) as server:
            status, out, err = mtrl_(f"eval {env} --model m --base-url {server.url} {flags}")
        return status, json.loads(out) if out and "--json" in flags else out, err

    return scored


def after_a_call(second):
    return lambda body: second if len(body["messages"]) > 2 else agent(body)


def ending_with(reason):
    reply = completion("")
    reply["choices"][0]["finish_reason"] = reason
    return reply


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (refusal(400, "context deadline exceeded"), "deadline"),
        (refusal(499, "context canceled"), "499"),
        (refusal(500, "maximum context length"), "500"),
        (refusal(400, "max_tokens is too large"), "too large"),
        (ending_with("error"), "finish_reason error"),
        (ending_with("abort"), "finish_reason abort"),
        (ending_with("insufficient_system_resource"), "insufficient"),
        ({"error": {"message": "upstream is down"}}, "upstream is down"),
    ],
)
def test_a_servers_fault_is_not_scored(score, tmp_path, fault, cause):
    status, out, err = score(register(tmp_path), after_a_call(fault), "--episodes 2")
    assert (status, out, "all 2 episodes failed" in err, cause in err) == (1, "", True, True)


@pytest.mark.parametrize(
    "overflow",
    [
        refusal(400, "Too many.", code="context_length_exceeded"),
        refusal(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        refusal(400, "try again", type="exceed_context_size_error"),
        refusal(400, "The input (9 tokens) is longer than the model's context length (8 tokens)."),
        refusal(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
    ],
)
def test_a_chat_that_outgrows_the_context_is_scored(score, tmp_path, overflow):
    status, result, _ = score(register(tmp_path), after_a_call(overflow))
    assert (status, result["success"], result["endings"]) == (0, 0, {"context_tokens": 20})


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 2048. This model supports at most 600 completion tokens.",
        "'max_tokens' or 'max_completion_tokens' is too large: 2048. This model's maximum context "
        "length is 700 tokens and your request has 100 input tokens (2048 > 700 - 100).",
        "This model's maximum context length is 700 tokens. However, you requested 2148 tokens "
        "(100 in the messages, 2048 in the completion).",
    ],
)
def test_a_server_that_allows_shorter_turns_is_asked_for_less(score, tmp_path, message):
    def reply(body):
        return refusal(400, message) if body["max_tokens"] > 600 else agent(body)

    status, result, _ = score(register(tmp_path), reply)
    assert (status, result["success"], result["episodes"]) == (0, 1, 20)


def test_a_reward_that_fails_on_wrong_answers_does_not_pass_for_a_perfect_model(score, tmp_path):
    env = register(tmp_path, score="sums_env:nan_if_wrong")
    half = partial(agent, is_right=lambda a: a % 2)
    status, result, err = score(env, half)
    [error] = result["errors"]
    assert (status, result["episodes"], result["success"]) == (0, 20, (20 - error["count"]) / 20)
    assert "returned nan" in error["cause"] and "returned nan" in err
    assert "returned nan" in score(env, half, flags="")[1]


def test_a_quota_that_runs_out_is_named_also_to_a_program(tmp_path, caplog):
    requests = count()

    def reply(body):
        return agent(body) if next(requests) < 12 else refusal(402, "insufficient_quota")

    with scripted_server(reply) as server:
        result = mtrl.evaluate(
            register(tmp_path), model="m", base_url=server.url, parallel_episodes=1
        )
    assert (result["episodes"], result["failed_episodes"], result["misleading"]) == (6, 14, True)
    assert "insufficient_quota" in caplog.text


def test_an_exception_on_one_task_costs_only_that_task(score, tmp_path):
    status, result, _ = score(register(tmp_path, env="sums_env:FailsOnOne"), agent)
    assert (status, result["episodes"], result["success"]) == (0, 20, 0.95)
    assert "KeyError: 'verdict' (sums_env.py, line" in result["warnings"][0]


def test_a_tools_exceptions_are_shown_with_their_place(score, tmp_path):
    env = register(tmp_path, tools=["sums_env:misspelt"])
    [raised] = score(env, agent)[1]["tool_exceptions"]
    assert raised["count"] == 20
    assert raised["cause"].startswith("misspelt: NameError: name 'bb' is not defined (sums_env.py")
    assert raised["cause"] in score(env, agent, flags="")[1]


def test_causes_that_differ_only_in_particulars_count_together():
    causes = ["x: HTTP 500 id a1", "x: HTTP 500 id b2", "x: HTTP 429 id c3", "x: HTTP 500 id 4"]
    episodes = [Episode("", group, failure=cause) for group, cause in enumerate(causes)]
    assert faults_in(episodes)["failures"] == [
        {"cause": causes[0], "count": 3},
        {"cause": causes[2], "count": 1},
    ]


def test_more_than_a_tenth_unscored_misleads():
    counts = [(0, 1), (1, 5), (12, 120), (1, 2), (2, 10), (13, 120)]
    assert [misleads(*own) for own in counts] == [False] * 3 + [True] * 3
