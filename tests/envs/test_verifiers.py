"""Both ways, against the real package. Every server is on loopback, and nothing is uploaded."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import httpx
import pytest
from chat_servers import completion, scripted_server
from scripted import HELPERS, answer, play, search, total
from training import log_of

import mtrl
from mtrl import UsageError
from mtrl.chat.actions import as_message, call_text, parse_action

ADD = call_text("add", {"a": 3, "b": 5})
TESTS = str(HELPERS)


@pytest.fixture(autouse=True)
def importable_by_tool_servers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", TESTS)


def following(script, native=True):
    def reply(body):
        text = script[sum(message["role"] == "assistant" for message in body["messages"])]
        action, given = parse_action(text), completion(text)
        if native and action.calls:
            given["choices"][0]["message"] = as_message(action, [f"c{len(body['messages'])}"])
        given["choices"][0] |= {"index": 0, "finish_reason": "stop"}
        given["usage"]["total_tokens"] = 101
        return given | {"id": "x", "object": "chat.completion", "created": 0, "model": "m"}

    return reply


def under_verifiers(config, task, script, native=True):
    import verifiers.v1 as vf
    from verifiers.v1.utils.loaders import resolve_env_config

    async def run(url):
        env = vf.load_environment(resolve_env_config(config))
        context = vf.ModelContext("m", vf.EvalClientConfig(base_url=url, api_key_var="NO_KEY"))
        async with env.serving():
            return await env.run_episode(list(env.taskset.take(task + 1))[task], context)

    with scripted_server(following(script, native)) as server:
        episode = asyncio.run(run(server.url))
    assert episode.ok, (episode.errors, [trace.errors for trace in episode.traces])
    return episode.traces[0]


TASK = gym.make("mtrl/search-qa").unwrapped.tasks[0]
FIND = search(TASK.evidence[0].title)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    "script", [[FIND, answer(TASK.answers[0])], ["<tool_call>?", FIND, FIND, call_text("nope", {})]]
)
def test_a_bundle_scores_the_same_under_verifiers(script, native):
    trace = under_verifiers(
        {"taskset": {"id": "mtrl-verifiers", "split": "all"}}, 0, script, native
    )
    infos = play(script)
    assert trace.info["turn_rewards"] == [info["rewards"] for info in infos]
    assert (trace.reward, trace.metrics["success"]) == (
        pytest.approx(total(infos)),
        infos[-1]["success"],
    )


def test_a_bundle_runs_under_verifiers_own_command(tmp_path):
    with scripted_server(following([call_text("walk", {})] * 10)) as server:
        flags = f"--model m --client.base-url {server.url} --client.api-key-var NO_KEY"
        flags += " --no-push --no-rich -n 2"
        flags += ' --env.taskset.bundle mtrl/long-quest --env.taskset.options {"length":10}'
        command = [Path(sys.executable).with_name("vf-eval"), "mtrl-verifiers", *flags.split()]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True
        )
    assert done.returncode == 0, done.stderr[-2000:]
    [log] = tmp_path.rglob("traces.jsonl")
    traces = [json.loads(line)["traces"][0] for line in log.read_text().splitlines()]
    assert [len(trace["info"]["turn_rewards"]) for trace in traces] == [10, 10]


@pytest.mark.parametrize(
    ("taskset", "seat", "script", "reward"),
    [
        ("vf-sums", "agent", [ADD, "8"], 1.125),
        ("vf-guess", "player", ["1", "2", "3"], 1),
        ("vf-guess", "player", ["1"] * 4, 0),
    ],
)
def test_a_verifiers_environment_scores_the_same_as_a_bundle(taskset, seat, script, reward):
    local = {"harness": {"id": "mtrl-verifiers"}, "runtime": {"type": "subprocess"}, "max_turns": 4}
    theirs = under_verifiers({"taskset": {"id": taskset}, seat: local}, 3, script)
    infos = play(script, task=3, name="mtrl/verifiers", taskset=taskset, max_turns=4, size=20)
    assert (total(infos), infos[-1]["success"]) == (theirs.reward, reward >= 1)
    assert theirs.reward == reward


def test_its_tools_are_shown_and_run_and_a_bad_call_is_an_error_message():
    with gym.make("mtrl/verifiers", taskset="vf-sums", max_turns=4, size=20) as env:
        _, info = env.reset(options={"task": 3})
        assert info["tools"][0]["function"]["name"] == "add"
        assert env.step(ADD)[0][-1]["content"] == "8"
        assert env.step(call_text("sub", {}))[0][-1]["content"].startswith("Error")


def test_it_keeps_the_contract():
    options = {"taskset": "vf-guess", "max_turns": 4, "size": 20}
    checks = mtrl.check("mtrl/verifiers", options=options, tasks=1)["checks"]
    assert [name for name, problems in checks.items() if problems] == []


def test_it_trains(tiny, tmp_path):
    keys = {"warmup": 1, "steps": 1, "tasks_per_step": 1, "eval_episodes": 1, "max_turn_tokens": 4}
    keys |= {"group_size": 2, "sft_batch_size": 1}
    options = {"taskset": "vf-sums", "max_turns": 4, "size": 20}
    mtrl.train("mtrl/verifiers", model=tiny, out=tmp_path, options=options, **keys)
    [step] = log_of(tmp_path, "metrics.jsonl", "train")
    assert (step["failed_episodes"], step["verifiers/short"], step["ratio_gap"] < 1e-4) == (
        0,
        0.25,
        True,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "name the verifiers environment"),
        ({"taskset": "no-such-taskset"}, "cannot load 'no-such-taskset'"),
        (
            {"taskset": "vf-sums", "config": {"agent": {"runtime": {"type": "prime"}}}},
            "cloud service",
        ),
    ],
)
def test_mistakes_and_the_vendors_cloud_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        gym.make("mtrl/verifiers", **options)


def test_it_plays_beside_a_simulated_user():
    options = {"taskset": "vf-sums", "config": {"id": "user-sim"}, "max_turns": 4, "size": 20}
    with pytest.raises(UsageError, match="give its model as the option user"):
        gym.make("mtrl/verifiers", **options)
    with (
        scripted_server(following(["Add 3 and 5.", "Sure?", "###DONE###"])) as server,
        gym.make("mtrl/verifiers", user=f"{server.url}#customer", **options) as env,
    ):
        assert env.reset(options={"task": 3})[0][-1]["content"] == "Add 3 and 5."
        assert env.step("8")[0][-1]["content"] == "Sure?"
        _, reward, ended, _, info = env.step("8")
    assert (reward, ended, info["metrics"]["verifiers/user_turns"]) == (1.125, True, 3)
    assert {request["model"] for request in server.requests} == {"customer"}


def test_an_agent_that_trims_its_history_keeps_its_results(monkeypatch):
    from mtrl.envs.adapters.verifiers_host import Host

    async def trimming(self, task, url, key):
        """It keeps only the question and the latest turn."""
        question, latest = {"role": "user", "content": "?"}, []
        async with httpx.AsyncClient(trust_env=False) as http:
            for number in range(3):
                body = {"model": key, "messages": [question, *latest], "tools": [{"name": "add"}]}
                said = (await http.post(f"{url}/chat/completions", json=body)).json()
                said = said["choices"][0]["message"]
                result = {"tool_call_id": said["tool_calls"][0]["id"], "content": str(number)}
                latest = [said, {"role": "tool", **result}]
        await asyncio.Event().wait()

    monkeypatch.setattr(Host, "play", trimming)
    options = {"taskset": "vf-sums", "max_turns": 4, "size": 20, "max_agent_seconds": 2}
    with gym.make("mtrl/verifiers", **options) as env:
        env.reset(options={"task": 3})
        for number in "01":
            chat, _, _, _, info = env.step(ADD)
            assert (len(chat), chat[-1]["content"], info["invalid"]) == (3, number, False)
            assert env.unwrapped.transcript.steps[-1].results[0].text == number
        with pytest.raises(mtrl.EnvFailure, match="within max_agent_seconds"):
            env.step(ADD)


def test_a_package_in_the_classic_api_is_told_how_to_run(tmp_path, monkeypatch):
    (tmp_path / "old_style.py").write_text(
        "from verifiers import Rubric\ndef load_environment(): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r"classic API.*verifiers 0\.3.*mtrl/agent"):
        gym.make("mtrl/verifiers", taskset="old-style")
