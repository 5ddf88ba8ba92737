import json
import subprocess
import sys
from functools import partial
from itertools import product

import gymnasium as gym
import pytest
from chat_servers import completion, scripted_server
from hypothesis import given
from hypothesis import strategies as st
from scripted import answer, search
from training import log_of

import mtrl
from mtrl import EnvFailure, UsageError
from mtrl.chat.actions import call_text
from mtrl.evaluation.stats import pass_at, sign_flip_test

ENV = "mtrl/search-qa"
TASKS = {task.question: task for task in gym.make(ENV).unwrapped.tasks}
evaluate = partial(mtrl.evaluate, ENV, model="good", episodes=12)


@pytest.fixture(autouse=True)
def quick_retries(no_backoff, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def agent(body):
    """After a native call, `good` answers right, `poor` on one hop, and `luck` by the seed."""
    task = TASKS[body["messages"][1]["content"]]
    if body["messages"][-1]["role"] == "user":
        query = json.dumps({"query": task.evidence[0].title})
        function = {"name": body["tools"][0]["function"]["name"], "arguments": query}
        reply = completion(None)
        reply["choices"][0]["message"]["tool_calls"] = [
            {"id": "c7", "type": "function", "function": function}
        ]
        return reply
    assert body["messages"][-1]["tool_call_id"] == "c7"
    right = {"good": True, "poor": task.kind == "1-hop", "luck": body["seed"] % 2}[body["model"]]
    return completion(answer(task.answers[0] if right else "no"))


def test_a_server_is_scored_through_native_tool_calls_and_needs_no_torch(tmp_path):
    program = "import sys, mtrl.cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    with scripted_server(agent) as server:
        line = f"eval {ENV} --model poor --base-url {server.url} --episodes 12"
        line += " --input-price 1000 --json"
        done = subprocess.run(
            [sys.executable, "-c", program, *line.split()], stdout=subprocess.PIPE, check=True
        )
    result = json.loads(done.stdout)
    assert result["success_by_kind"] == {"1-hop": 1, "2-hop": 0, "3-hop": 0}
    assert [result[key] for key in ("tool_use", "turns", "tokens", "tokens_read")] == [1, 2, 2, 200]
    assert result["cost"] == pytest.approx(12 * 0.2)


def test_pass_at_k_and_intervals_count_tasks_and_not_samples():
    with scripted_server(agent) as server:
        lucky = evaluate(model="luck", base_url=server.url, samples=6, temperature=1)
        once, often = (
            evaluate(model="poor", base_url=server.url, samples=n, temperature=1) for n in (1, 6)
        )
    assert list(lucky["pass_at"]) == ["1", "2", "4", "6"]
    assert lucky["pass_at"]["1"] == pytest.approx(lucky["success"])
    assert 0.3 < lucky["success"] < lucky["pass_at"]["2"] < lucky["pass_at"]["6"]
    assert once["intervals"]["success"] == often["intervals"]["success"]


def test_two_models_are_compared_on_the_same_tasks(mtrl_):
    with scripted_server(agent) as server:
        result = evaluate(base_url=server.url, against="poor")
        shown = mtrl_(
            f"eval {ENV} --model good --against good --base-url {server.url} --episodes 12"
        )[1]
    assert (result["difference"]["success"], result["difference"]["p"]) == pytest.approx(
        (2 / 3, 2 / 2**8)
    )
    assert result["against"]["success"] == pytest.approx(1 / 3)
    assert "+0.0 points (paired 95% interval -24.2 to +24.2), p = 1" in shown


def test_it_stops_once_the_interval_is_tight_enough():
    with scripted_server(agent) as server:
        result = evaluate(model="poor", base_url=server.url, episodes=600, within=0.1)
    low, high = result["intervals"]["success"]
    assert (result["episodes"], high - low <= 0.2) == (90, True)


def test_the_cost_cap_holds_across_a_resume_and_no_reply_is_bought_twice(tmp_path):
    with scripted_server(agent) as server:
        keys = {"base_url": server.url, "out": tmp_path, "input_price": 1e4, "parallel_episodes": 1}
        capped = evaluate(max_cost=9, **keys)
        assert (capped["episodes"], capped["failed_episodes"], capped["cost"]) == (4, 8, 9)
        assert evaluate(resume=True, **keys) == capped
        whole = evaluate(resume=True, max_cost=100, **keys)
    assert (whole["episodes"], whole["success"], len(server.requests)) == (12, 1, 24)


def test_trouble_is_retried_and_only_the_models_own_faults_are_scored():
    questions, seen = [], set()

    def flaky(body):
        question = body["messages"][1]["content"]
        if "max_tokens" in body:
            return 400, {}, b"use max_completion_tokens"
        if (key := (question, len(body["messages"]))) not in seen:
            seen.add(key)
            return 429, {}, b""
        questions.extend({question} - {*questions})
        faults = [(500, {}, b""), (400, {}, b"maximum context length"), completion(None)]
        return dict(zip(questions, faults, strict=False)).get(question) or agent(body)

    with scripted_server(flaky) as server:
        result = evaluate(base_url=server.url, parallel_episodes=1)
    assert (result["failed_episodes"], result["success"]) == (1, 9 / 12)
    assert result["endings"] == {"terminated": 9, "context_tokens": 1, "turn_limit": 1}


def test_a_dead_server_fails_and_a_refused_key_is_the_users_mistake():
    with (
        scripted_server(lambda _: (503, {}, b"")) as server,
        pytest.raises(EnvFailure, match="HTTP 503"),
    ):
        evaluate(base_url=server.url)
    with (
        scripted_server(lambda _: (401, {}, b"")) as server,
        pytest.raises(UsageError, match="HTTP 401"),
    ):
        evaluate(base_url=server.url)


def test_a_key_never_reaches_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "sesame")
    refusals = iter([(400, {}, b"sesame is odd")])
    with scripted_server(lambda body: next(refusals, None) or agent(body)) as server:
        assert evaluate(base_url=server.url, out=tmp_path, key_variable="OWN_KEY")["failures"]
    assert server.headers["Authorization"] == "Bearer sesame"
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base_url": "http://127.0.0.1:1"}, "needs model"),
        ({"base_url": "http://u:p@127.0.0.1:1", "model": "m"}, "environment variable"),
        ({"base_url": "http://127.0.0.1:1", "model": "m", "max_cost": 1}, "input_price"),
        ({"samples": 4}, "temperature above 0"),
    ],
)
def test_senseless_keys_are_named(keys, message):
    with pytest.raises(UsageError, match=message):
        mtrl.evaluate(ENV, **keys)


def test_episodes_export_for_datasets_and_trls_sft_trainer(mtrl_, tiny, tmp_path):
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    with scripted_server(agent) as server:
        evaluate(model="poor", base_url=server.url, out=tmp_path / "eval")
    assert (
        mtrl_("export eval --out chats.jsonl --solved")[1] == "Wrote 4 episodes to chats.jsonl.\n"
    )
    assert mtrl_("export eval --out chats.jsonl")[0] == 2
    chats = load_dataset("json", data_files="chats.jsonl", split="train", cache_dir=tmp_path / "hf")
    settings = SFTConfig(
        "sft", max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no"
    )
    trainer = SFTTrainer(tiny, settings, train_dataset=chats)
    assert trainer.train().training_loss > 0
    assert (
        trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]).count("<tool_call>")
        == 2
    )


@pytest.mark.pretrained
def test_llama_cpp_is_scored(llama_url):
    result = evaluate(base_url=llama_url, episodes=2, max_turn_tokens=12, options={"max_turns": 2})
    assert (result["episodes"], result["failed_episodes"]) == (2, 0)
    assert 0 < result["tokens"] <= 24 < result["tokens_read"]


@pytest.mark.parametrize(
    "extras",
    [
        {"reasoning_content": "Hm."},
        {"reasoning": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm.", "signature": "c2ln"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
    ],
)
def test_a_servers_message_goes_back_unchanged_and_its_reasoning_is_read(extras, tmp_path):
    sent = []

    def signing(body):
        reply = agent(body)
        if calls := (message := reply["choices"][0]["message"]).get("tool_calls"):
            calls[0]["extra_content"] = {"google": {"thought_signature": str(len(sent))}}
            calls[0]["function"]["arguments"] = calls[0]["function"]["arguments"].replace(": ", ":")
            message |= extras
            sent.append(message)
        return reply

    with scripted_server(signing) as server:
        result = evaluate(base_url=server.url, episodes=2, parallel_episodes=1, out=tmp_path)
    assert result["success"] == 1
    assert [body["messages"][2] for body in server.requests if body["messages"][2:]] == sent
    assert "<tool_call>" not in json.dumps(server.requests)
    for episode in log_of(tmp_path, "episodes.jsonl"):
        assert episode["turns"][0]["text"].startswith("<think>Hm.</think><tool_call>")


def test_a_malformed_call_is_not_sent_back_without_a_result():
    def garbling(body):
        reply = completion("Well.")
        call = {"id": "c", "type": "function", "function": {"name": "search", "arguments": "{"}}
        reply["choices"][0]["message"] |= {"tool_calls": [call], "reasoning": "Hm."}
        return reply

    with scripted_server(garbling) as server:
        evaluate(base_url=server.url, episodes=1, options={"max_turns": 2})
    assert server.requests[1]["messages"][2:] == [
        {"role": "assistant", "content": "Well.", "reasoning": "Hm."},
        {"role": "user", "content": "Error: The tool call could not be read."},
    ]


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'),
        (400, "registry.ollama.ai/library/gemma:2b does not support tools"),
        (404, "No endpoints found that support tool use."),
        (400, "Unrecognized request argument supplied: tools"),
        (500, "tools param requires --jinja flag"),
    ],
)
def test_a_server_that_refuses_tools_is_asked_in_tags(status, said, caplog):
    def without_tools(body):
        if "tools" in body:
            return status, {}, json.dumps({"error": {"message": said}}).encode()
        system, question, *later = body["messages"]
        assert "<tool_call>" in system["content"]
        if not later:
            return completion(search(question["content"]))
        assert later[0] == {"role": "assistant", "content": search(question["content"])}
        assert later[1]["role"] == "user" and later[1]["content"].startswith("<tool_response>")
        return completion(answer(TASKS[question["content"]].answers[0]))

    with scripted_server(without_tools) as server:
        result = evaluate(base_url=server.url, episodes=3)
        assert (result["success"], result["tool_use"], result["failed_episodes"]) == (1, 1, 0)
        assert "takes no tools" in caplog.text
        with pytest.raises(UsageError, match="--tool-format tags"):
            evaluate(base_url=server.url, episodes=1, tool_format="native")


@pytest.mark.parametrize("tool_format", ["native", "tags"])
def test_a_served_model_plays_every_role_each_with_its_own_chat_and_tools(tool_format):
    def haggle(body):
        last = body["messages"][-1]["content"]
        assert ("tools" in body) != ("<tool_call>" in body["messages"][0]["content"])
        return completion(
            answer("52") if "seller: 52" in last else call_text("offer", {"price": 52})
        )

    with scripted_server(haggle) as server:
        keys = {"model": "m", "base_url": server.url, "tool_format": tool_format, "episodes": 1}
        assert mtrl.evaluate("mtrl/negotiation", **keys)["success"] == 1
        with pytest.raises(UsageError, match="buyer cannot have a local model"):
            mtrl.evaluate("mtrl/negotiation", models={"buyer": "tiny"}, **keys)
    assert [body["messages"][0]["content"][:3] for body in server.requests] == ["Sel", "Buy"]
    assert "cost you" not in json.dumps(server.requests[1])


def test_pass_at_k():
    assert [pass_at(k, 10, 3) for k in (1, 2, 5, 8)] == pytest.approx(
        [0.3, 0.5333, 0.9167, 1], abs=1e-4
    )


@given(st.lists(st.sampled_from([-1, -0.5, 0, 0.25, 1]), min_size=1, max_size=8))
def test_the_paired_test_is_the_share_of_sign_flips_that_go_as_far(differences):
    sums = [
        abs(sum(s * d for s, d in zip(signs, differences, strict=True)))
        for signs in product((1, -1), repeat=len(differences))
    ]
    assert sign_flip_test(differences) == pytest.approx(
        sum(s >= sums[0] for s in sums) / len(sums), abs=0.02
    )


def test_a_served_model_has_the_limits_of_a_local_one():
    def growing(body):
        reply = agent(body)
        reply["usage"] = {"prompt_tokens": 50 * len(body["messages"]), "completion_tokens": 10}
        return reply

    with scripted_server(growing) as server:
        served = partial(evaluate, base_url=server.url, episodes=3)
        assert served(max_context_tokens=210)["endings"] == {"terminated": 3}
        assert server.requests[-1]["max_tokens"] == 110
        assert served(max_context_tokens=209)["endings"] == {"context_tokens": 3}
        assert served(max_episode_tokens=10)["endings"] == {"episode_tokens": 3}
        assert served()["reward"] - served(length_cost=0.01)["reward"] == pytest.approx(0.2)
        whole = len(server.requests[-1]["messages"][-1]["content"])
        served(max_observation_tokens=16)
        assert len(server.requests[-1]["messages"][-1]["content"]) < whole
        with pytest.raises(UsageError, match="cannot be combined with thinking budgets"):
            served(thinking_budget=0)
