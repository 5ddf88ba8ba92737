"""Several environments in one run, and the choice of tasks."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from training import log_of
from vllm_server import stand_in

import mtrl
from mtrl.envs import ChatEnv, Task
from mtrl.errors import log_once
from mtrl.rollouts.task_samplers import Attempt, disagreement
from mtrl.rollouts.tasks import Interleaving

SMALL = {"warmup": 0, "steps": 3, "tasks_per_step": 4, "eval_episodes": 3, "max_turn_tokens": 2}
MIXTURE = {"mix/one-a": 3, "mix/b": 1}


def rows(letter):
    return [{"question": f"{letter}{n}?", "answer": "A"} for n in range(20)]


def parity(transcript):
    """Only the tasks with an even number can disagree."""
    return int(transcript.task.id) % 2 or len(transcript.steps[-1].action.text)


class Talk(ChatEnv):
    def on_reply(self, text):
        return "Go on."

    def demonstrate(self):
        return self.transcript.task.question[0]


@pytest.fixture(autouse=True)
def bundles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log_once.cache_clear()
    options = {"data": rows("a"), "max_turns": 1}
    mtrl.register("mix/one-a", env=Talk, options=options, rubric=[parity], train={"turn_coef": 2})
    options, own = {"data": rows("b"), "max_turns": 2}, {"max_turn_tokens": 1}
    mtrl.register("mix/b", env=Talk, options=options, train=own)


@given(
    st.lists(st.floats(0.1, 10), min_size=1, max_size=4), st.integers(0, 200), st.integers(1, 99)
)
def test_any_stretch_holds_each_source_by_its_share(shares, start, count):
    taken = Interleaving(shares).take(start, count)
    assert taken == Interleaving(shares).take(0, start + count)[start:]
    for source, share in enumerate(shares):
        own = [index for other, index in taken if other == source]
        assert abs(len(own) - count * share / sum(shares)) <= len(shares)
        assert own == list(range(own[0], own[0] + len(own))) if own else True


def test_a_mixture_keeps_shares_rubrics_limits_and_scores_apart(tiny, caplog):
    keys = SMALL | {"model": tiny, "warmup": 4, "validate_every": 2}
    result = mtrl.train(MIXTURE, out="run", **keys)
    episodes = log_of("run", "episodes.jsonl", "train")
    assert Counter(episode["env"] for episode in episodes) == {"mix/one-a": 36, "mix/b": 12}
    assert len({(e["step"], e["group"], e["env"]) for e in episodes}) == 12
    shapes = {
        (e["env"], *e["outcome"], len(e["turns"]), e["messages"][1]["content"][0]) for e in episodes
    }
    assert shapes == {("mix/one-a", "parity", 1, "a"), ("mix/b", "solved", 2, "b")}
    longest = {
        env: max(len(e["turns"][0]["ids"]) for e in episodes if e["env"] == env) for env in MIXTURE
    }
    assert longest == {"mix/one-a": 2, "mix/b": 1}
    for scores in result["scores"].values():
        by_env = {name: (own["episodes"], own["turns"]) for name, own in scores["by_env"].items()}
        assert by_env == {"mix/one-a": (3, 1), "mix/b": (3, 2)}
    assert log_of("run", "metrics.jsonl", "train")[0]["mix/b/turns"] == 2
    assert "does not use the settings turn_coef of mix/one-a" in caplog.text
    assert mtrl.evaluate(MIXTURE, model="run", episodes=2)["by_env"]["mix/b"]["episodes"] == 2


def test_a_mixture_on_the_command_line_takes_options_for_one_environment(mtrl_, tiny):
    line = "train mix/one-a=3 mix/b --out run --steps 1 --eval-episodes 1 --warmup 0"
    status, out, _ = mtrl_(
        f"{line} --model {tiny} --max-turn-tokens 1 --options.mix/one-a.max_turns 3"
    )
    assert (status, "success, mix/b" in out) == (0, True)
    result = json.loads(mtrl_("train mix/one-a=3 mix/b=1 --out run --resume --steps 2 --json")[1])
    by_env = result["scores"]["final"]["by_env"]
    assert (result["steps"], by_env["mix/one-a"]["turns"], by_env["mix/b"]["turns"]) == (2, 3, 2)
    assert "it is of mix/one-a=3 mix/b=1" in mtrl_("train mix/one-a mix/b --out run --resume")[2]


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        ({"mix/b": 0}, {}, "share of mix/b must be a number above 0"),
        ({}, {}, "at least one"),
        (["mix/b", "mix/c"], {}, "unknown environment 'mix/c'"),
        (["mix/b", "mix/b"], {}, "twice"),
        (["mix/b", "mtrl/negotiation"], {}, "a game with roles"),
        (MIXTURE, {"options": {"mix/bb": {}}}, "did you mean 'mix/b'"),
        (MIXTURE, {"options": {"mix/b": {"max_turn": 1}}}, "mix/b: .*did you mean 'max_turns'"),
        ("mix/b", {"task_sampler": "disagree"}, "did you mean 'disagreement'"),
        ("mix/b", {"task_sampler": lambda *_: [99] * 4}, "must return 4 numbers from 0 to 15"),
    ],
)
def test_a_mistake_is_named(tiny, env, keys, message):
    with pytest.raises(mtrl.UsageError, match=message):
        mtrl.train(env, model=tiny, **SMALL, **keys)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_sampler_sees_one_environments_tasks_and_how_they_went(tiny, monkeypatch, runs_ahead):
    calls = []

    def first_two(tasks, history, count, rng):
        calls.append((tasks[0].question[0], [(a.task, a.step) for a in history]))
        return [1, 0, 1][:count]

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with stand_in(tiny, max_model_len=1024) as server:
        keys = {"vllm_url": server.url, "device": "cpu"} if runs_ahead else {}
        mtrl.train(MIXTURE, model=tiny, task_sampler=first_two, out="run", **SMALL, **keys)
    steps = [0] if runs_ahead else [0, 1]
    assert calls[-2:] == [
        ("a", [(task, step) for step in steps for task in (1, 0, 1)]),
        ("b", [(1, step) for step in steps]),
    ]
    assert len({(e["env"], e["task_id"]) for e in log_of("run", "episodes.jsonl", "train")}) == 3


def test_the_disagreement_sampler_finds_the_signal_and_resumes_exactly(tiny):
    keys = SMALL | {"model": tiny, "task_sampler": "disagreement", "steps": 8}
    mtrl.train("mix/one-a", out="whole", **keys)
    mtrl.train("mix/one-a", out="cut", **keys | {"steps": 3})
    mtrl.train("mix/one-a", out="cut", resume=True, steps=8)
    whole, cut = (log_of(run, "episodes.jsonl", "train") for run in ("whole", "cut"))
    assert whole == cut
    assert Path("cut/checkpoints/step-000008/attempts.safetensors").is_file()
    for step in range(3, 9):
        tasks = {int(e["task_id"]) for e in whole if e["step"] == step}
        assert sum(task % 2 == 0 for task in tasks) >= 2


@given(st.integers(1, 30), st.integers(1, 12), st.randoms())
def test_the_disagreement_sampler_gives_distinct_tasks_where_it_can(size, count, random):
    tasks = [Task(str(n), "?", kind=random.choice("ab")) for n in range(size)]
    history = [
        Attempt(random.randrange(size), 0, 0, random.choice([0, 1])) for _ in range(size // 2)
    ]
    chosen = disagreement(tasks, history, count, np.random.default_rng(0))
    assert len(chosen) == count and set(chosen) <= set(range(size))
    assert len(set(chosen)) == count or count > size
