"""The option `mcp`, against real servers. Each takes a second to start, so tests share them."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from chat_servers import completion, scripted_server
from scripted import answer
from training import log_of

import mtrl
from mtrl.chat.actions import call_text
from mtrl.envs import ChatEnv
from mtrl.envs.tool_env import ToolEnv
from mtrl.errors import SetupError, UsageError
from mtrl.files.journal import Journal
from mtrl.redaction import redacted

pytest.importorskip("mcp")
COMMAND = [sys.executable, str(Path(__file__).parents[1] / "helpers" / "mcp_server.py")]
ROWS = [{"question": f"Q{n}?", "answer": f"Aardvark{n}"} for n in range(8)]


def started(*servers, kind=ToolEnv, **options):
    env = kind(data=ROWS, mcp=servers, max_turns=20, **options)
    env.chat, env.info = env.reset(seed=0)
    return env


def result(env, tool, **arguments):
    return env.step(call_text(tool, arguments))[0][-1]["content"]


@pytest.fixture(scope="module")
def shared():
    with started(COMMAND) as env:
        yield env


@contextmanager
def http_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        process = subprocess.Popen([*COMMAND, str(descriptor)], pass_fds=[descriptor])
    try:
        yield url
    finally:
        process.kill()
        process.wait()


def test_every_page_of_tools_stands_beside_those_of_the_episode(shared):
    def own() -> str:
        return "mine"

    class Own(ChatEnv):
        def episode_tools(self):
            return [own]

        def opening_messages(self):
            return [{"role": "user", "content": "Go."}]

    with started(COMMAND, kind=Own) as env:
        tools = {tool["function"]["name"]: tool["function"] for tool in env.info["tools"]}
        assert len(tools) == 11 and result(env, "own") == "mine"
        assert tools["secret"]["parameters"]["properties"]["n"]["minimum"] == 1


@pytest.mark.parametrize(
    ("tool", "arguments", "shown"),
    [
        ("refuse", {}, "Error: not today"),
        ("reject", {}, "Error: no such thing"),
        ("data", {}, '{"é": [1]}'),
        ("mixed", {}, "see\n[image: image/png]\na note\n[resource_link: file:///big]"),
        ("pid", {"n": 0}, "Error: bad arguments: n: 0 is less than the minimum of 1"),
    ],
)
def test_results_are_shown_as_text(shared, tool, arguments, shown):
    assert result(shared, tool, **arguments) == shown


def test_no_call_breaks_the_shared_connection(shared):
    with started(COMMAND, max_tool_seconds=0.5) as env:
        pid = result(env, "pid")
        assert "TimeoutError: it did not return within 0.5" in result(env, "hang")
        for odd in ("\ud800", float("nan"), json.loads("[" * 220 + "]" * 220)):
            assert result(env, "pid", odd=odd).startswith(("Error", pid))
        assert result(env, "pid") == pid


def test_a_server_that_stands_still_is_an_outage(monkeypatch):
    monkeypatch.setattr("mtrl.envs.tools.mcp_connection._SECONDS_TO_SHOW_LIFE", 0.2)
    with started([*COMMAND, "--alone"], max_tool_seconds=0.5) as env:
        with pytest.raises(mtrl.EnvFailure, match="stopped answering"):
            result(env, "hang", n=3)
        env.reset(seed=0)
        assert result(env, "count") == "1"


def test_a_clash_of_names_is_refused_and_can_be_avoided(shared):
    def count() -> int:
        return 0

    with pytest.raises(UsageError, match="and the environment both have a tool called 'count'"):
        started(COMMAND, tools=[count])
    with pytest.raises(UsageError, match="both have a tool called 'pid'"):
        started(COMMAND, COMMAND)
    with started({"command": COMMAND, "tools": ["pid"]}, tools=[count]) as env:
        assert [tool["function"]["name"] for tool in env.info["tools"]] == ["count", "pid"]


def test_a_replay_does_not_call_a_shared_server_again(shared, tmp_path):
    def play(env):
        env.call_runner.journal = Journal(tmp_path / "journal")
        env.reset(seed=0)
        return [result(env, tool) for tool in ("count", "refuse", "hang", "count")]

    with started(COMMAND, max_tool_seconds=0.5) as env, started(COMMAND) as twin:
        seen = play(env)
        assert play(twin) == seen
        twin.restore(twin.snapshot())
        assert int(result(twin, "count")) == int(seen[-1]) + 1


def test_one_server_serves_64_episodes_at_once(shared):
    def reply(body):
        last = body["messages"][-1]["content"]
        return completion(call_text("meet", {"n": 64}) if "?" in last else answer(last))

    pid = result(shared, "pid")
    rows = [{"question": f"Q{n}?", "answer": pid} for n in range(64)]
    options = {"mcp": [COMMAND], "max_tool_seconds": 30}
    with scripted_server(reply) as server:
        keys = {"model": "m", "base_url": server.url, "split": "all", "parallel_episodes": 64}
        assert mtrl.evaluate(ChatEnv, data=rows, options=options, **keys)["success"] == 1


def test_a_dead_server_is_a_failure_and_is_replaced(monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "hunter2")
    server = {"command": COMMAND, "variables": ["SHOP_KEY"]}
    with started(server) as env:
        with started(server) as twin, pytest.raises(mtrl.EnvFailure, match="out of memory"):
            result(twin, "die")
        pid = int(result(env, "pid"))
        assert result(env, "secret") == "hunter2"
    assert not psutil.pid_exists(pid)


def test_a_server_that_writes_serves_one_episode_and_always_stops(tmp_path):
    class Stateless(ChatEnv):
        stateless, repeatable_tools = True, ()

    with started([*COMMAND, "--writes"]) as env:
        assert result(env, "count") == "1"
        with pytest.raises(UsageError, match="the tool count would run again"):
            env.restore(env.snapshot())
    with started([*COMMAND, "--writes"], kind=Stateless, replayable=True) as env:
        before = set(psutil.Process().children())
        for _ in range(2):
            env.call_runner.journal = Journal(tmp_path / "journal")
            env.reset(seed=0)
            assert result(env, "count") == "1"
        env.call_runner.journal, snapshot = None, env.snapshot()
        assert result(env, "count") == "2"
        env.restore(snapshot)
        assert result(env, "count") == "2"
        assert len(set(psutil.Process().children()) - before) == 1
        env.step(answer("A"))
        assert set(psutil.Process().children()) == before


def test_http_with_a_token_sessions_and_a_death_and_no_stored_secret(monkeypatch, tmp_path):
    def reply(body):
        n = body["messages"][-1]["content"][1]
        return completion(call_text("die", {}) if n == "7" else answer(f"Aardvark{n}"))

    monkeypatch.setenv("SHOP_KEY", "hunter2")
    with http_server() as url, scripted_server(reply) as model:
        server = {"url": url, "key_variable": "SHOP_KEY", "per_episode": True}
        with started(server) as env, started(server) as twin:
            assert [result(own, "count") for own in (env, env, twin)] == ["1", "2", "1"]
            assert result(env, "secret") == "Bearer hunter2"
        options = {"mcp": [url.replace("//", "//me:hunter2@") + "?key=hunter2"]}
        keys = {"model": "m", "base_url": model.url, "split": "all", "out": tmp_path}
        assert mtrl.evaluate(ChatEnv, data=ROWS, options=options, **keys)["success"] == 7 / 8
        with pytest.raises(SetupError, match="could not start"):
            started(url)
    [failure] = [e["failure"] for e in log_of(tmp_path, "episodes.jsonl") if e.get("failure")]
    assert "failed in die" in failure
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_a_stored_command_has_no_secret_and_asks_for_it_again():
    words = ["db", "--token", "hunter2", "API_KEY=hunter2", "pg://me:hunter2@db/shop", "--port=1"]
    stored = redacted({"mcp": [words]})
    assert "hunter2" not in str(stored) and "@db/shop', '--port=1" in str(stored)
    assert redacted(stored) == stored and "hunter2" not in redacted(json.dumps([words]))
    with pytest.raises(UsageError, match="the secret in mcp was not stored"):
        mtrl.evaluate(ChatEnv, data=ROWS, options=stored)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ([sys.executable, "-c", "exit('no ' + 'database')"], "stderr ends:\nno database"),
        (["no-such-program"], "could not start: .*No such file"),
        ({"command": COMMAND, "variables": ["NO_SUCH_KEY"]}, "NO_SUCH_KEY is not set"),
        ("python server.py", "a command as a list of words"),
    ],
)
def test_a_server_that_cannot_start_says_why(server, message):
    with pytest.raises(UsageError, match=message):
        started(server)


def test_environments_that_handle_tools_themselves_refuse_it():
    for name in ("mtrl/negotiation", "mtrl/agent"):
        with pytest.raises(UsageError, match="cannot take the option mcp"):
            gym.make(
                name, mcp=[COMMAND], **{"data": [{"question": "?"}]} if "agent" in name else {}
            )


def test_check_passes_with_a_registry_file_or_a_flag(shared, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    server = {"command": COMMAND, "tools": ["pid", "refuse"]}
    bundles = {"test/mcp": {"options": {"data": "rows.jsonl", "mcp": [server]}}}
    (tmp_path / "registry.yaml").write_text(json.dumps({"version": 1, "bundles": bundles}))
    mtrl.register(tmp_path / "registry.yaml")
    assert mtrl.check("test/mcp")["failures"] == []
    with gym.make("test/mcp", mcp=json.dumps([COMMAND], separators=",:")) as env:
        assert len(env.reset()[1]["tools"]) == 10
