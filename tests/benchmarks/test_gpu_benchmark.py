"""Without a GPU, benchmarks/gpu.py takes every path at toy sizes."""

import json
import subprocess
import sys

import pytest
from scripted import ROOT

import mtrl
from benchmarks.gpu_parts import host, runs
from benchmarks.gpu_parts.__main__ import main
from benchmarks.speed import jobs, meter, side
from benchmarks.speed.trl_settings import ROWS

pytestmark = pytest.mark.slow


@pytest.fixture
def part(capsys):
    """The figures of a part that runs in this process, which saves importing torch again."""

    def run(name):
        main(name)
        lines = map(json.loads, capsys.readouterr().out.splitlines())
        return {job: figures for line in lines for job, figures in line.items()}

    return run


def test_it_checks_and_times_a_model():
    """1.5B and 7B differ from 0.5B only in their shapes."""
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--json", "--minutes=30"]
    done = subprocess.run([*command, "--parts=0.5B"], capture_output=True, text=True)
    figures = json.loads(done.stdout)
    assert (figures["failed"], done.returncode) == ([], 0), done.stderr[-3000:]
    assert figures["0.5B"]["decoding"]["tokens_per_second"] > 0


def test_it_times_the_host(part, monkeypatch):
    monkeypatch.setattr(host, "SHAPES", [(4, 120)])
    figures = part("host")
    assert figures["host_ms_per_step"]["4x120"] > 0 and "torch" in figures["machine"]


@pytest.mark.parametrize("name", ["trl", "hybrid", "mamba"])
def test_it_takes_the_same_step_as_trl(part, monkeypatch, name):
    def take_step(env, keys, trl):
        keys = keys | {"tasks_per_step": 1}
        if trl or name != "trl":
            return side.run(env, keys, trl and {ROWS: 8})
        return jobs.take_step(env, keys)

    monkeypatch.setattr(runs, "take_step", take_step)
    monkeypatch.setattr(meter, "matmul_rate", lambda *_: 1e9)
    step = part(name)["step"]
    assert step["mtrl"]["turns"] == step["trl"]["turns"] > 0


def test_it_fails_a_run_that_learns_nothing(part, tiny, monkeypatch):
    """A random model takes the place of `tiny`, whose learning has a test of its own."""
    train = mtrl.train
    small = {"model": tiny, "warmup": 0, "steps": 0, "eval_episodes": 1, "max_turn_tokens": 2}
    monkeypatch.setattr(mtrl, "train", lambda env, **keys: train(env, **keys | small))
    assert part("tiny")["learning"] == {
        "success_before": 0,
        "success_after": 0,
        "error": "it gained under 10 points",
    }
