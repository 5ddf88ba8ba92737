"""A run passes over the tasks that it has mastered, and its means still cover them."""

from collections import Counter
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from training import log_of
from vllm_server import stand_in

import mtrl
from mtrl.auditing.run_audit import audit_run
from mtrl.envs import ChatEnv, Task
from mtrl.rollouts.skipping import Skipping
from mtrl.rollouts.task_samplers import Attempt
from mtrl.runs.folder import RunFolder
from mtrl.training.health import batch_metrics
from mtrl.types import Episode

KEYS = {"warmup": 0, "steps": 8, "tasks_per_step": 4, "eval_episodes": 1, "max_turn_tokens": 2}


class HalfEasy(ChatEnv):
    """Any reply solves a task with an odd number, and none solves the others."""

    def load_tasks(self):
        return [Task(str(n), f"Task {n}?") for n in range(10)]

    def solved(self):
        return int(self.transcript.task.id) % 2 == 1


def length_if_unsolved(transcript):
    return int(transcript.task.id) % 2 or len(transcript.steps[-1].action.text) / 100


@pytest.fixture
def env():
    rubric = [mtrl.Part(length_if_unsolved)]
    mtrl.register("skipping/half-easy", env=HalfEasy, options={"max_turns": 1}, rubric=rubric)
    return "skipping/half-easy"


def groups_of(run):
    played = log_of(run, "episodes.jsonl", "train")
    return [(int(e["task_id"]), e["task_weight"]) for e in played if e["member"] == 0]


def test_only_mt_grpo_skips_and_not_before_a_task_comes_back(env, tiny, tmp_path):
    runs = {"default": {}, "shuffled": {"task_sampler": "shuffled"}, "grpo": {"trainer": "grpo"}}
    for name, keys in runs.items():
        mtrl.train(env, model=tiny, out=tmp_path / name, **KEYS | keys)
    default, shuffled, grpo = (groups_of(tmp_path / name) for name in runs)
    assert shuffled == grpo and {weight for _, weight in shuffled} == {1}
    assert default[:8] == shuffled[:8]
    assert {weight for task, weight in default if task % 2 == 0} == {1}
    assert sum(task % 2 for task, _ in default[8:]) < sum(task % 2 for task, _ in grpo[8:]) * 0.7
    steps = log_of(tmp_path / "default", "metrics.jsonl", "train")
    for n, step in enumerate(steps):
        tasks, weights = zip(*default[4 * n : 4 * n + 4], strict=True)
        assert step["success"] == pytest.approx(fmean([task % 2 for task in tasks], weights))
    audit = audit_run(RunFolder(tmp_path / "default"))
    assert audit["reward"]["values"] == pytest.approx([step["reward"] for step in steps])
    assert audit["episodes"] == 4 * len(default)


@pytest.mark.parametrize("way", ["plain", "in segments", "ahead"])
def test_a_resumed_run_skips_the_same_tasks(way, env, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with stand_in(tiny, max_model_len=1024) as server:
        more = {"in segments": {"segment_turns": 1}, "ahead": {"vllm_url": server.url}}
        keys = KEYS | {"model": tiny, "device": "cpu"} | more.get(way, {})
        mtrl.train(env, out=tmp_path / "whole", **keys)
        mtrl.train(env, out=tmp_path / "cut", **keys | {"steps": 5})
        mtrl.train(env, out=tmp_path / "cut", resume=True, steps=8, task_sampler=None)
    whole, cut = (groups_of(tmp_path / name) for name in ("whole", "cut"))
    assert whole == cut and max(weight for _, weight in whole) > 1


@given(st.integers(0, 1000))
def test_the_weights_make_up_for_what_is_skipped(seed):
    solved, failed, uneven = (1.0, 0.0), (0.0, 0.0), (1.0, 0.3)
    pasts = [[solved] * 5, [failed, solved], [solved, solved, failed], [uneven], []]
    history = [Attempt(task, 0, *group) for task, past in enumerate(pasts) for group in past]
    skipping = Skipping(lambda position: position % 5, [seed])
    tasks = skipping.take(0, 1000, history)
    assert skipping.take(500, 500, []) == tasks[500:]
    weights = {task: taken.weight for task, taken in zip(tasks, skipping.taken, strict=True)}
    assert weights == {0: 9, 1: 3, 2: 1, 3: 1, 4: 1}
    played = Counter(tasks)
    assert all(0.3 < played[task] * weights[task] / played[4] < 1.8 for task in weights)


def test_each_environment_of_a_mixture_keeps_its_share_of_the_means():
    rows = [("a", True, 9), ("a", False, 1), ("b", False, 1), ("b", False, 1)]
    batch = [
        Episode("t", n, env=env, success=won, outcome={"o": 2 * won}, task_weight=weight)
        for n, (env, won, weight) in enumerate(rows)
    ]
    metrics = batch_metrics(batch)
    assert (metrics["success"], metrics["reward"]) == pytest.approx((0.45, 0.9))
