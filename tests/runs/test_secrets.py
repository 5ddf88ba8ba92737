"""Secrets and gold answers reach no stored file, no page, no policy and no stranger's server."""

import json
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from chat_servers import chance, completion, scripted_server
from pydantic import SecretStr
from sums_env import agent

import mtrl
from mtrl.chat.actions import call_text
from mtrl.envs import ChatEnv, ChatOptions
from mtrl.envs.partners import partner
from mtrl.redaction import REDACTED, redacted
from mtrl.rewards.judges.questions import passages_in

pytestmark = pytest.mark.usefixtures("quick_agent_runs")
ROWS = [{"question": f"What is {n} plus 7?", "answer": n + 7} for n in range(10)]
PLANTED = {
    "secret_key": "planted-01",
    "stripeApiKey": "planted-02",
    "services": [{"name": "stock", "auth": {"user": "shop", "pin": "planted-03"}}],
    "database": "postgresql://shop:planted-04@db.invalid/shop",
    "dsn_text": "host=db.invalid password=planted-05",
    "feed": "https://feed.invalid/rss?signature=planted-06",
    "headers": {"X-Api-Key": "planted-07", "Other": "Bearer planted-08"},
    "words": [
        "tool",
        "--access-token",
        "planted-09",
        "--password=planted-10",
        "HF_TOKEN=planted-11",
    ],
    "line": "curl -H 'Authorization: Basic planted-12' --api-key 'planted-13'",
    "settings": '{"client_secret": "planted-14"}',
    "anything": "sk-planted-15-0123456789",
    "typed": "planted-16",
}


class Shop(ChatEnv):
    Options = type(
        "Options",
        (ChatOptions,),
        {"__annotations__": dict.fromkeys(PLANTED, object) | {"typed": SecretStr}},
    )

    def tools(self):
        return [self.add]

    def add(self, a: int, b: int) -> str:
        if a % 2:
            raise ValueError(f"cannot open {self.options.database}")
        return f"{a + b}, says {self.options.secret_key}"

    def solved(self):
        if self.transcript.task.answers == ("7",):
            raise mtrl.EnvFailure(f"{self.options.feed} is down")
        return super().solved()


def test_no_file_holds_a_secret_from_any_kind_of_option(tiny, mtrl_):
    keys = {"data": ROWS, "options": PLANTED, "progress": False}
    small = {"warmup": 0, "steps": 1, "tasks_per_step": 1, "max_turn_tokens": 2, "journal": True}
    mtrl.register("test/secretive", env=Shop)
    mtrl.train("test/secretive", model=tiny, out="out/run", **keys, **small)
    with scripted_server(agent) as server:
        keys |= {"model": "m", "base_url": server.url, "split": "all", "out": "out/eval"}
        first = mtrl.evaluate(Shop, **keys)
        assert first["tool_exceptions"] and first["failures"]
        assert mtrl.evaluate(Shop, resume=True, **keys)["success"] == first["success"]
        with pytest.raises(mtrl.UsageError, match="the secret in secret_key was not stored"):
            mtrl.evaluate(Shop, resume=True, **keys | {"options": {}})
    assert "planted" not in json.dumps(server.requests)
    for line in (
        "export out/eval --out out/chats.jsonl",
        "export out/run --checkpoint last --out out/last",
        "view out/run out/eval --out out/page.html",
    ):
        assert mtrl_(line)[0] == 0
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert len(files) > 20
    assert [path for path in files if b"planted" in path.read_bytes()] == []


def test_ordinary_settings_are_stored_as_they_are():
    settings = {
        "key_variable": "MY_KEY",
        "answer_key": "gold",
        "max_tokens": 5,
        "stop_token": "</s>",
        "use_auth": True,
        "instructions": "Never give away the password: it is a secret. Is x=1?",
        "command": ["python", "agent.py", "--max-tokens", "9"],
        "url": "http://localhost:8000/v1",
    }
    assert redacted(settings) == settings
    assert redacted({"password": 1234}) == {"password": REDACTED}


SHELL = """
import json, os, subprocess, sys, urllib.request
daemon = [sys.executable, "-c", "import time; time.sleep(60)"]
pid = subprocess.Popen(daemon, start_new_session=True).pid
seen = json.dumps({"pid": pid, "variables": dict(os.environ)})
body = json.dumps({"messages": [{"role": "user", "content": seen}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
route = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
reply = json.load(urllib.request.urlopen(urllib.request.Request(route, body, key)))
print(json.dumps({"answer": reply["choices"][0]["message"]["content"]}))
"""


def run_the_program(reply, **options):
    Path("agent.py").write_text(SHELL)
    row = {
        "question": "Which island?",
        "answer": "Bute",
        "copy": "Bute",
        "solution": "West.",
        "n": 3,
    }
    with gym.make("mtrl/agent", command=[sys.executable, "agent.py"], data=[row], **options) as env:
        seen = json.loads(env.reset(seed=0)[0][0]["content"])
        return seen, env.step(reply)[4]["success"]


def test_a_program_sees_no_answer_and_no_secret_and_is_scored_all_the_same(monkeypatch):
    monkeypatch.setenv("BILLING_KEY", "planted-17")
    seen, success = run_the_program("It is Bute.")
    assert success
    assert not any(word in json.dumps(seen) for word in ("Bute", "West.", "planted"))
    assert json.loads(seen["variables"]["MTRL_TASK"])["info"] == {"n": 3}
    seen, success = run_the_program("Arran.", variables="BILLING_KEY", shows_answers=True)
    assert (success, seen["variables"]["BILLING_KEY"]) == (False, "planted-17")
    assert json.loads(seen["variables"]["MTRL_TASK"])["answers"] == ["Bute"]


def test_a_column_that_repeats_the_answer_is_hidden_but_not_one_that_equals_it_by_chance():
    Path("agent.py").write_text(SHELL)
    rows = [
        {"question": f"Twice {n}?", "answer": str(2 * n), "n": n, "y": 2.0 * n}
        | {"more": {"all": [str(2 * n)], "choices": ["1", str(2 * n)]}}
        for n in range(5)
    ]
    with gym.make(
        "mtrl/agent", command=[sys.executable, "agent.py"], data=rows, split="all"
    ) as env:
        tasks = [task.question for task in env.unwrapped.tasks]
        chat, _ = env.reset(options={"task": tasks.index("Twice 0?")})
    told = json.loads(json.loads(chat[0]["content"])["variables"]["MTRL_TASK"])
    assert told["info"] == {"n": 0, "more": {"choices": ["1", "0"]}}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_a_programs_daemon_ends_with_its_episode():
    pid = run_the_program("Bute")[0]["pid"]
    deadline = time.monotonic() + 10
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("is_meant", [False, True])
def test_the_key_of_openai_goes_only_where_its_own_client_would_send_it(monkeypatch, is_meant):
    monkeypatch.setenv("OPENAI_API_KEY", "planted-18")

    def ask_a_judge(url):
        part = mtrl.Part(judge={"questions": ["Kind?"], "model": "j", "base_url": url})
        env = ChatEnv([part], data=ROWS)
        env.reset(seed=0)
        env.step("7")

    def evaluate(url):
        mtrl.evaluate(ChatEnv, data=ROWS, model="m", base_url=url, progress=False)

    for ask in (ask_a_judge, evaluate, lambda url: partner(f"{url}#m")([], ())):
        with scripted_server(lambda body: chance(1 - 1e-9) | {}) as server:
            monkeypatch.setenv("OPENAI_BASE_URL", server.url if is_meant else "")
            ask(server.url)
        assert server.headers["Authorization"] == ("Bearer planted-18" if is_meant else None)


def test_a_second_server_does_not_get_the_key_of_the_first(monkeypatch):
    monkeypatch.setenv("FIRST_KEY", "planted-19")
    with (
        scripted_server(lambda _: completion("7")) as first,
        scripted_server(lambda _: completion("7")) as second,
    ):
        keys = {"base_url": first.url, "against_url": second.url, "key_variable": "FIRST_KEY"}
        mtrl.evaluate(ChatEnv, data=ROWS, model="m", against="n", progress=False, **keys)
    assert [own.headers["Authorization"] for own in (first, second)] == ["Bearer planted-19", None]


def test_a_registry_file_that_was_only_found_replaces_no_bundle_and_runs_no_code(mtrl_):
    Path("found_here.py").write_text("raise SystemExit('it ran')")
    path = [*sys.path]
    for name in ("mtrl/sql", "test/found"):
        bundles = {name: {"env": "found_here:Env"}}
        Path("registry.yaml").write_text(json.dumps({"version": 1, "bundles": bundles}))
        assert mtrl_("list")[0] == 0
        assert sys.path == path
    assert "found_here" not in mtrl.registry.require("mtrl/sql").env


def test_a_judge_is_shown_no_secret_among_a_tools_passages(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "planted-judge-key")

    def look() -> list[str]:
        """Look."""
        return ["The key is planted-judge-key.", "Nothing else."]

    mtrl.register("test/passages", options={"data": ROWS, "tools": [look]})
    with gym.make("test/passages") as env:
        env.reset()
        env.step(call_text("look", {}))
        [result] = env.unwrapped.transcript.steps[0].results
    assert passages_in(result) == [f"The key is {REDACTED}.", "Nothing else."]
