"""The benchmarks that measure one part of mtrl, each at toy size."""

import json
import shutil
import sys
from functools import partial

import pytest

import mtrl
from benchmarks import judges, million_passages, sandbox_start, scaling, tiny_sizes, versus_checkout
from benchmarks.speed import side


def test_the_index_finds_the_passages():
    assert million_passages.figures(million_passages.QUERIES)["passage found"] == 1


def test_a_sandboxs_start(monkeypatch, capsys):
    monkeypatch.setattr(sandbox_start, "_ROUNDS", 1)
    sandbox_start.main()
    assert capsys.readouterr().out.count(" ms |") == 5


def test_scaling_counts_more_tokens_in_the_larger_step(tiny, monkeypatch, capsys):
    sizes = ({"tasks_per_step": tasks, "max_turn_tokens": 4} for tasks in (1, 3))
    monkeypatch.setattr(scaling, "CASES", {"toy": ("speed/eight-turn", *sizes)})
    monkeypatch.setattr(scaling, "warmed_up", str)
    monkeypatch.setattr(scaling, "take_step", side.run)
    monkeypatch.setattr(sys, "argv", ["", "--json", "--model", tiny])
    scaling.main()
    assert json.loads(capsys.readouterr().out)["toy"]["Distinct tokens"]["ratio"] > 1


def test_a_size_of_tiny(monkeypatch, capsys):
    monkeypatch.setattr(tiny_sizes.Pretraining, "learn_the_task", lambda _: None)
    monkeypatch.setattr(sys, "argv", ["", "16,1,32"])
    tiny_sizes.main()
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["16", "1"]


@pytest.mark.slow
def test_a_checkout_beside_itself_samples_the_same(tiny, monkeypatch, capsys):
    keys = json.dumps({"model": tiny, "tasks_per_step": 1, "max_turn_tokens": 4})
    argv = ["", str(versus_checkout.ROOT), "--steps", "1", "--keys", keys]
    monkeypatch.setattr(sys, "argv", argv)
    versus_checkout.main()
    figures = json.loads(capsys.readouterr().out)
    assert figures["this"]["sampled_tokens"] == figures["other"]["sampled_tokens"] > 0


@pytest.mark.pretrained
def test_a_judge_is_scored_on_both_datasets(data, monkeypatch, capsys):
    monkeypatch.setattr(judges, "JudgeConfig", partial(judges.JudgeConfig, episodes=6))
    judges.main(models=judges.MODELS[:1])
    _, *rows = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    assert [row[2] for row in rows] == list(judges.SAMPLES)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_viewer_is_timed_on_two_sizes(coin, warmed, tmp_path, monkeypatch, capsys):
    viewer = pytest.importorskip("benchmarks.viewer")
    monkeypatch.setattr(viewer, "_SMALL", 48)
    monkeypatch.setattr(viewer, "_REPEATS", 1)
    keys = {"warmup": 0, "steps": 1, "eval_episodes": 1, "max_turn_tokens": 32}
    mtrl.train(coin, model=warmed, out=tmp_path, **keys)
    viewer.main(tmp_path, episodes=96)
    assert "reading all 96" in capsys.readouterr().out
