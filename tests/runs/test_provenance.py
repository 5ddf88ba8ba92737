"""A score knows what it was measured on, and a model what it was trained on."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from chat_servers import chance, completion, scripted_server
from sums_env import refusal
from training import log_of
from transformers import AutoModelForCausalLM

import mtrl
from mtrl.chat.actions import call_text
from mtrl.envs import ChatEnv
from mtrl.runs.folder import read_config

pytestmark = pytest.mark.usefixtures("quick_agent_runs")
ROWS = [{"question": f"What is in bin{n}?", "answer": "rivets"} for n in range(10)]
SMALL = {"warmup": 0, "max_turn_tokens": 2, "tasks_per_step": 1, "progress": False}


@pytest.fixture
def write_code(monkeypatch, tmp_path):
    """The function stays as it is, and only a constant of the module that it imports changes."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(value, comment=""):
        Path("stocked.py").write_text(f"VALUE = {value!r}  # {comment}\n")
        Path("bins.py").write_text(
            "from stocked import VALUE\n"
            "def search(query: str) -> str:\n    return f'It holds {VALUE}'\n"
            "def pay(transcript):\n    return VALUE\n"
        )
        for name in ("bins", "stocked"):
            sys.modules.pop(name, None)

    return write


def write_corpus(item, comment=""):
    pages = (json.dumps({"title": f"bin{n}", "text": f"It holds {item}"}) + "\n" for n in range(10))
    Path("corpus.jsonl").write_text("".join(pages))


@pytest.mark.parametrize("what", ["the tool search", "the corpus"])
def test_an_evaluation_that_is_resumed_after_a_change_mixes_in_no_old_score(write_code, what):
    def reply(body):
        last = body["messages"][-1]
        if last["role"] == "tool":
            return completion(last["content"].split("holds ")[1].split()[0])
        return completion(call_text("search", {"query": last["content"]}))

    mtrl.register("test/bins", options={"tools": ["bins:search"]})
    env, write, keys = "test/bins", write_code, {}
    if what == "the corpus":
        env, write, keys = "mtrl/search-qa", write_corpus, {"corpus": "corpus.jsonl"}
    with scripted_server(reply) as server:
        keys |= {"data": ROWS, "split": "all", "out": "eval", "resume": True, "progress": False}
        evaluate = partial(mtrl.evaluate, env, model="m", base_url=server.url, **keys)
        for comment in ("", "a comment is no change"):
            write("rivets", comment)
            assert (evaluate()["success"], len(server.requests)) == (1, 20)
        write("washers")
        result = evaluate()
    assert (result["success"], what in result["warnings"][0]) == (0, True)


def test_a_run_that_is_resumed_with_a_new_reward_takes_all_its_scores_anew(write_code, tiny):
    def rewards(value, steps):
        write_code(value)
        mtrl.register("test/paid", options={"data": ROWS}, rubric=[mtrl.Part("bins:pay")])
        result = mtrl.train("test/paid", model=tiny, out="run", resume=True, steps=steps, **SMALL)
        return [score["reward"] for score in result["scores"].values()], result["warnings"]

    assert rewards(1.0, steps=1)[0] == [1, 1, 1]
    scores, warnings = rewards(100.0, steps=2)
    assert (scores, any("the reward pay" in own for own in warnings)) == ([100] * 3, True)
    assert len(log_of("run", "metrics.jsonl", "train")) == 2


def judged(judge, policy, out=None, **settings):
    part = mtrl.Part(
        judge={"questions": ["Kind?"], "model": "j", "base_url": judge.url, **settings}
    )
    keys = {"data": ROWS, "split": "all", "rubric": [part], "out": out, "resume": bool(out)}
    return mtrl.evaluate(ChatEnv, model="m", base_url=policy.url, progress=False, **keys)


@pytest.mark.parametrize("out", [None, "eval"])
def test_a_judge_with_new_weights_is_asked_anew(out):
    yes = 0.9
    with (
        scripted_server(lambda _: chance(yes) | {"system_fingerprint": out and str(yes)}) as judge,
        scripted_server(lambda _: completion("rivets")) as policy,
    ):
        assert judged(judge, policy, out)["reward"] == pytest.approx(0.9)
        yes = 0.2
        assert judged(judge, policy, out)["reward"] == pytest.approx(0.2)
        assert judged(judge, policy, out).get("judge_cached") == (9 if out else 0)


def test_a_judges_cap_holds_across_resumes():
    settings = {"max_cost": 4, "input_price": 10_000, "concurrency": 1}  # a call costs 1
    with (
        scripted_server(lambda _: chance(0.5)) as judge,
        scripted_server(lambda _: completion("rivets")) as policy,
    ):
        assert judged(judge, policy, "eval", **settings)["episodes"] == 4
        with pytest.raises(mtrl.EnvFailure, match="max_cost"):
            judged(judge, policy, "eval", **settings)
    assert len(judge.requests) == 4


def test_a_served_judge_keeps_its_name_beside_a_folder_of_that_name(tmp_path):
    (tmp_path / "grader").mkdir()
    judge = {"questions": ["Kind?"], "model": "grader", "base_url": "http://127.0.0.1:1/v1"}
    bundles = {"test/named": {"rubric": {"kind": {"judge": judge, "per": "outcome"}}}}
    Path("own.yaml").write_text(json.dumps({"version": 1, "bundles": bundles}))
    mtrl.register("own.yaml")
    assert mtrl.registry.require("test/named").rubric["kind"].judge.model == "grader"


def test_the_record_of_trained_tasks_travels_with_the_model(tiny):
    loaded = AutoModelForCausalLM.from_pretrained(tiny)
    options = {"test_fraction": 0.1}
    mtrl.train(ChatEnv, data=ROWS, options=options, model=loaded, out="runs/a", steps=1, **SMALL)
    base = json.loads(Path("runs/a/adapter/adapter_config.json").read_text())
    assert Path(base["base_model_name_or_path"]).parent == Path("runs/base-models").resolve()
    copies = [str(shutil.copytree(f"runs/a/{own}", own)) for own in ("model", "adapter")]
    for model in (*copies, AutoModelForCausalLM.from_pretrained("model")):
        keys = {"options": {"test_fraction": 0.5}, "max_turn_tokens": 2, "progress": False}
        result = mtrl.evaluate(ChatEnv, data=ROWS, model=model, **keys)
        assert (result["trained_tasks"], result["episodes"]) == (4, 1)


def test_a_config_that_a_person_wrote_means_todays_defaults():
    Path("own.yaml").write_text("version: 1\nenv: mtrl/sql\nbranching: true\n")
    assert read_config(Path("own.yaml")) == {"env": "mtrl/sql", "branching": True}


def test_a_hosted_api_gets_only_what_it_takes():
    def read_file(path: str) -> str:
        return "rivets"

    def reply(body):
        names = [tool["function"]["name"] for tool in body["tools"]]
        for name, words in {
            "seed": 'Unknown name "seed": Cannot find field.',
            "temperature": "Unsupported value: 'temperature' does not support 0.",
            "max_tokens": "Unsupported: 'max_tokens'. Use 'max_completion_tokens' instead.",
        }.items():
            if name in body:
                return refusal(400, words)
        if "." in names[0] or "files.read" in json.dumps(body):
            return refusal(400, "Invalid 'tools[0].function.name': it does not match the pattern.")
        if (last := body["messages"][-1])["role"] == "tool":
            return completion(last["content"])
        function = {"name": names[0], "arguments": '{"path": "a"}'}
        message = {"content": None, "tool_calls": [{"id": "c", "function": function}]}
        return {"choices": [{"message": message}]}

    tools = [mtrl.envs.Tool(read_file, name="files.read")]
    mtrl.register("test/dotted", options={"data": ROWS, "tools": tools})
    with scripted_server(reply) as server:
        result = mtrl.evaluate("test/dotted", model="m", base_url=server.url, progress=False)
    assert (result["success"], "takes no temperature" in result["warnings"][0]) == (1, True)
