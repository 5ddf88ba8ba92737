"""The benchmarks that train, each at toy size, with a random model in the place of `tiny`."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from training import log_of

import mtrl
from benchmarks import (
    beside_sft,
    judged_training,
    outside_agent,
    overreach,
    paper_comparison,
    task_samplers,
    trainers_on_tiny,
    two_learners,
)
from mtrl import registry
from mtrl.comparison.config import CrossplayConfig

TOY = {"steps": 1, "tasks_per_step": 1, "max_turn_tokens": 4, "eval_episodes": 2}


@pytest.fixture
def printed(tiny, monkeypatch, capsys):
    """It shrinks every run, and gives the cells of the rows that have been printed."""
    train, evaluate = mtrl.train, mtrl.evaluate
    monkeypatch.setattr("mtrl.models.sources.tiny_folder", lambda *_: Path(tiny))
    monkeypatch.setattr(mtrl, "train", lambda env, **keys: train(env, **keys | TOY))
    monkeypatch.setattr(mtrl, "evaluate", lambda env, **k: evaluate(env, **k | {"episodes": 2}))

    def rows():
        lines = capsys.readouterr().out.splitlines()
        return [line.strip(" |").split(" | ") for line in lines if " | " in line]

    return rows


def test_sft_gets_the_seconds_of_the_default_run(printed, tmp_path, monkeypatch):
    keys = json.dumps(TOY | {"warmup": 2, "sft_batch_size": 2})
    monkeypatch.setattr(sys, "argv", ["", "built-in", str(tmp_path), "--keys", keys])
    beside_sft.main()
    assert [row[0] for row in printed()][2:4] == ["the default", "sft-more-demos"]
    default, sft = (
        float((tmp_path / f"{n}.seconds").read_text()) for n in ("rl", "sft-more-demos")
    )
    assert 0 < default <= sft
    assert log_of(tmp_path / "rl", "metrics.jsonl", "train")[0]["imitated_demos"]


def test_every_trainer_has_a_row(printed, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--seeds", "1"])
    trainers_on_tiny.main()
    assert [row[0] for row in printed()] == list(trainers_on_tiny.RUNS)


def test_task_samplers(printed, tmp_path):
    task_samplers.main(tmp_path, seeds=1)
    assert {row[0]: row[3] for row in printed()[1:]} == dict.fromkeys(task_samplers.SAMPLERS, "1.0")


def test_judged_training(printed, tmp_path):
    judged_training.main(tmp_path, seeds=1)
    assert [row[0] for row in printed()[1:]] == list(judged_training.ARMS)


def test_overreach(printed, tmp_path, monkeypatch):
    def with_two_tasks(name, split):
        env = registry.make(name, split=split)
        env.unwrapped.tasks = env.unwrapped.tasks[:2]
        return env

    monkeypatch.setattr(overreach, "registry", SimpleNamespace(make=with_two_tasks))
    overreach.main(tmp_path, seeds=1)
    assert [row[0] for row in printed()[1:]] == ["before RL", *overreach.ARMS]


def test_two_learners(printed, tmp_path, monkeypatch):
    def config(runs, **_):
        return CrossplayConfig(runs=runs, episodes=1, max_turn_tokens=4)

    monkeypatch.setattr(two_learners, "CrossplayConfig", config)
    two_learners.main(tmp_path, seeds=1)
    assert [row[0] for row in printed()[1:]] == [*two_learners.ARMS, "both-0", "tiny"]


def test_an_outside_agent_learns_beside_the_bundle(printed, tmp_path, capsys):
    outside_agent.learning(tmp_path, seeds=1)
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines] == ["mtrl/search-qa", "bench/search-agent"]


@pytest.mark.slow
def test_the_papers_comparison(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(paper_comparison, "MODEL", tiny)
    flags = "--seeds 1 --rates 1 --scorings 1 --workers 1 --eval-episodes 1 --tasks-per-step 1"
    monkeypatch.setattr(paper_comparison, "FLAGS", f"{flags} --max-turn-tokens 4 --warmup 0")
    monkeypatch.setattr(paper_comparison, "TOKENS_BY_HOPS", {1: 1})
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path)])
    paper_comparison.main()
    runs = list(tmp_path.glob("1-hop/runs/*/result.json"))
    assert len(runs) == len(paper_comparison.TRAINERS.split(","))
