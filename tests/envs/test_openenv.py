import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import gymnasium as gym
import pytest
from chat_servers import completion, scripted_server
from scripted import HELPERS, play, total
from training import log_of

import mtrl
from mtrl import EnvFailure, UsageError
from mtrl.chat.actions import call_text
from mtrl.errors import log_once

NAME = "mtrl/openenv"
TO_FOUR = [{"goal": 4}]


@contextmanager
def serving():
    if not (python := os.environ.get("MTRL_TEST_OPENENV")):
        pytest.skip("MTRL_TEST_OPENENV names no Python that has openenv")
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    quiet |= {"HF_HUB_OFFLINE": "1", "FASTMCP_LOG_ENABLED": "false"}
    command = [python, "-I", HELPERS / "openenv_server.py"]
    with subprocess.Popen(command, env=os.environ | quiet, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}", process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with serving() as (url, _):
        yield url


@pytest.fixture
def make(url):
    with ExitStack() as stack:
        yield lambda path, **options: stack.enter_context(
            gym.make(NAME, url=f"{url}/{path}", **options).unwrapped
        )


def right(length):
    return call_text("act", {"stride": {"direction": "right", "length": length}})


def add(price):
    return call_text("add", {"name": "tea", "price": price})


def test_the_action_is_a_tool_whose_whole_schema_is_shown(make):
    (system, opening), info = make("walk", data=TO_FOUR).reset()
    [tool] = info["tools"]
    parameters = tool["function"]["parameters"]
    assert list(parameters["properties"]) == ["stride"]
    assert parameters["properties"]["stride"]["properties"]["direction"]["enum"] == [
        "left",
        "right",
    ]
    assert system["content"] == "Walk environment"
    assert tool["function"]["description"].startswith("Walk along the line.")
    assert opening["content"] == "position: 0\ngoal: 4"


def test_options_change_what_the_policy_is_shown(make):
    system, opening = make("walk", instructions="Find it.", hide="goal").reset()[0]
    assert system["content"] == "Find it."
    assert opening["content"] == "position: 0"


@pytest.mark.parametrize(
    ("actions", "options", "turns", "outcome", "success"),
    [
        ([right(1), right(3)], {}, [0.125, 0], 1, True),
        ([right(1), right(3)], {"success_at": 2}, [0.125, 0], 1, False),
        ([right(1) + right(2) + right(1) + right(5)], {}, [0.375], 1, True),
        ([right(1), right(8) + right(8)], {"max_turns": 2}, [0.125, 2], 0, False),
        ([right(1), "Hm."], {"max_turns": 2, "success_at": 0}, [0.125, 0], 0, False),
        ([right(1), right(21), right(-1), right(3)], {}, [0.125, 0, 0, 0], 1, True),
        ([right(1) + right(13) + right(3)], {}, [0.125], 0, False),
    ],
)
def test_each_reward_counts_once(url, actions, options, turns, outcome, success):
    infos = play(actions, name=NAME, url=f"{url}/walk", data=TO_FOUR, **options)
    assert [info["rewards"]["step"] for info in infos] == turns
    assert (total(infos, "outcome"), infos[-1]["success"]) == (outcome, success)


def test_a_refused_action_is_explained_to_the_policy(make):
    for path, action, reason in [("walk", right(21), "too far"), ("parrot", "x" * 21, "word: ")]:
        (env := make(path)).reset()
        chat, reward, terminated, _, info = env.step(action)
        assert reason in chat[-1]["content"]
        assert (reward, terminated, info["invalid"]) == (0, False, True)


def test_an_action_with_one_text_field_is_a_plain_reply(make):
    env = make("parrot")
    (system, opening), info = env.reset(options={"task": 7})
    assert (opening["content"], info["tools"]) == ("Say w7.", [])
    assert system["content"].endswith("Your whole reply is sent as the word. One word.")
    assert env.step("w8")[0][-1] == {"role": "user", "content": "No."}
    assert env.step("<think>Again.</think> w7")[1:3] == (1, True)
    (env := make("parrot", plain_reply=False)).reset(options={"task": 7})
    assert env.step(call_text("act", {"word": "w7"}))[1:3] == (1, True)


@pytest.mark.parametrize("path", ["till", "own-till"])
def test_mcp_tools_are_the_episodes_tools(make, path):
    env = make(path)
    chat, info = env.reset()
    [tool] = (tool["function"] for tool in info["tools"])
    assert (tool["description"], chat[1]["content"]) == ("Ring up an item.", "Ring up 5.")
    assert tool["parameters"]["required"] == ["name", "price"]
    chat, reward, *_ = env.step(add(2) + add(-1))
    assert (chat[-2]["content"], reward) == ("tea makes 2", -0.25)
    assert "no refunds" in chat[-1]["content"]
    assert env.step(add(3))[-1]["success"]
    env.reset()
    assert env.step("I give up.")[1:3] == (0, True)


def test_rows_are_arguments_of_reset(make, tmp_path):
    (table := tmp_path / "rows.csv").write_text("seed,note\n12,a\n34,b\n")
    assert make("parrot", data=str(table)).reset(options={"task": 1})[0][1]["content"] == "Say w34."
    assert make("parrot", data=[{"seed": 5}, {"seed": 0}]).tasks[1].info == {"seed": 0}
    with pytest.raises(UsageError, match="seed must be a whole number"):
        make("parrot", data=[{"seed": "x"}])


def test_a_servers_only_session_is_freed_however_the_episode_ends(make):
    one, other = (make("walk", data=[*TO_FOUR, {"goal": "far"}], timeout=1) for _ in range(2))
    first = {"task": 0}
    opening = one.reset(options=first)
    with pytest.raises(EnvFailure, match="is full"):
        other.reset(options=first)
    for end in (lambda: one.step(right(4)), one.conclude, one.close):
        one.reset(options=first)
        end()
        assert other.reset(options=first) == opening
        other.close()
    with pytest.raises(EnvFailure, match="failed in a reset: invalid literal"):
        one.reset(options={"task": 1})
    assert other.reset(options=first) == opening


def test_a_silent_server_is_not_the_policys_fault(make):
    (env := make("parrot", timeout=0.5)).reset()
    with pytest.raises(EnvFailure, match=r"silent for 0\.5 seconds"):
        env.step("sleep")


def test_a_server_that_dies_costs_episodes_and_not_the_run():
    with serving() as (url, process), gym.make(NAME, url=f"{url}/walk") as env:
        env.reset()
        process.kill()
        process.wait()
        with pytest.raises(EnvFailure, match="closed the session"):
            env.step(right(1))
        with pytest.raises(EnvFailure, match="cannot be reached"):
            gym.make(NAME, url=f"{url}/walk").reset()


def test_a_bad_url_is_refused_before_a_model_loads_and_is_not_stored(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        for options, problem in [
            ({}, "needs a server"),
            ({"url": host}, "give an address"),
            ({"url": f"http://{host}"}, "no OpenEnv server answers"),
            ({"url": f"http://me:sesame@{host}"}, "key_variable"),
            ({"url": f"http://{host}?key=sesame"}, "key_variable"),
            ({"url": f"http://{host}", "key_variable": "MTRL_NO_SUCH_KEY"}, "is not set"),
        ]:
            with pytest.raises(UsageError, match=problem) as raised:
                mtrl.train(NAME, model=tmp_path, options=options, warmup=0, out=tmp_path / "run")
            assert "sesame" not in str(raised.value)
    assert not [path for path in tmp_path.rglob("*.*") if b"sesame" in path.read_bytes()]


def test_a_key_comes_from_the_environment(make, monkeypatch):
    with pytest.raises(UsageError, match="404"):
        make("private")
    monkeypatch.setenv("KEY", "sesame")
    assert (
        make("private", key_variable="KEY").reset(options={"task": 1})[0][1]["content"] == "Say w1."
    )


def test_a_snapshot_is_restored_by_replay(make):
    one, other = (make("walks", replayable=True) for _ in range(2))
    one.reset(seed=1)
    one.step(right(2))
    other.restore(one.snapshot())
    assert other.step(right(1)) == one.step(right(1))


@pytest.mark.parametrize(("replayable", "requests"), [(True, 2), (False, 3)])
def test_an_episode_is_rebuilt_on_the_server_or_starts_over(url, tmp_path, replayable, requests):
    with scripted_server(lambda body: completion(right(2))) as model:
        keys = {"model": "m", "base_url": model.url, "out": tmp_path, "episodes": 1}
        keys |= {"options": {"url": f"{url}/walk", "replayable": replayable}}
        keys |= {"data": TO_FOUR, "test_data": [{"goal": 6}]}
        mtrl.evaluate(NAME, **keys)
        [before], [journal] = log_of(tmp_path, "episodes.jsonl"), tmp_path.glob("journals/*")
        journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:2]))
        model.requests.clear()
        mtrl.evaluate(NAME, resume=True, **keys)
    [after] = log_of(tmp_path, "episodes.jsonl")
    assert (after["success"], after["messages"]) == (True, before["messages"])
    assert len(model.requests) == requests


def test_it_keeps_the_contract(url):
    options = {"url": f"{url}/walk", "size": 10, "max_turns": 3}  # it allows one session
    assert mtrl.check(NAME, options=options, tasks=2)["failures"] == []


def test_it_trains_on_a_server_with_one_session(url, tiny, tmp_path, caplog):
    log_once.cache_clear()
    keys = {"steps": 1, "tasks_per_step": 2, "group_size": 2, "eval_episodes": 2}
    options = {"url": f"{url}/walk", "max_turns": 2}
    mtrl.train(NAME, model=tiny, options=options, max_turn_tokens=8, out=tmp_path, **keys)
    episodes = log_of(tmp_path, "episodes.jsonl")
    assert len(episodes) >= 4
    assert [episode["failure"] for episode in episodes if episode["ending"] == "failed"] == []
    assert "max_sessions allows 1 episode at a time" in caplog.text
