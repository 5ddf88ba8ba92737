"""Run folders: what they hold, and that nothing finished is ever lost."""

import errno
import json
import multiprocessing
import os
import signal
import time
from unittest.mock import patch

import gymnasium as gym
import pytest
import torch
from scripted import HELPERS
from training import settled
from transformers import AutoModelForCausalLM, AutoTokenizer

import mtrl
from mtrl.cli import main
from mtrl.comparison.workers import PRELOADED
from mtrl.config.commands import ModelConfig
from mtrl.models import loading
from mtrl.models.sources import load_policy
from mtrl.rows import Row
from mtrl.runs.folder import RunFolder
from mtrl.runs.plots import draw_curve

KEYS = {
    "warmup": 4,
    "sft_batch_size": 2,
    "steps": 4,
    "tasks_per_step": 2,
    "group_size": 3,
    "eval_episodes": 2,
    "max_turn_tokens": 32,
    "checkpoint_seconds": 0,
    "device": "cpu",
}


def log(run, name):
    records = (record for _, record in RunFolder(run).read_log(name))
    return [{k: v for k, v in record.items() if "seconds" not in k} for record in records]


def contents(run):
    weights = (run / "model" / "model.safetensors").read_bytes()
    trained = [record for record in log(run, "episodes.jsonl") if record["phase"] == "train"]
    return log(run, "metrics.jsonl"), trained, weights


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(warmed, coin, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    with patch("mtrl.training.loop.draw_curve", draw_curve):
        mtrl.train(coin, model=warmed, out=run, **KEYS)
    return run


def test_a_run_holds_its_config_logs_curve_and_result(unbroken, coin):
    result = json.loads((unbroken / "result.json").read_text())
    assert list(result["scores"]) == ["base", "warmup", "final"]
    assert (unbroken / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert (unbroken / "config.yaml").read_text().startswith("version: 3\n")
    steps = [record for record in log(unbroken, "metrics.jsonl") if record["phase"] == "train"]
    assert [record["ratio_gap"] < 1e-4 for record in steps] == [True] * 4

    tasks = {}
    for episode in log(unbroken, "episodes.jsonl"):
        tasks.setdefault(episode["phase"], []).append(episode["task_id"])
    assert tasks["base"] == tasks["warmup"] == tasks["final"]
    held_out = {task.id for task in gym.make(coin, split="test").unwrapped.tasks}
    assert set(tasks["final"]) <= held_out
    assert not set(tasks["train"]) & held_out


def test_plain_transformers_loads_the_model_with_its_lora_merged(unbroken):
    model = AutoModelForCausalLM.from_pretrained(unbroken / "model")
    assert AutoTokenizer.from_pretrained(unbroken / "model").chat_template
    merged = model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(-1)[8].item()

    def scored(checkpoint):
        policy = load_policy(
            "test/coin", ModelConfig(model=unbroken / "checkpoints" / checkpoint, device="cpu")
        )
        return next(policy.engine.score([Row([5, 6, 7, 8], [3])], 1, 10))[1].item()

    assert merged == pytest.approx(scored("step-000004"), abs=1e-5)
    assert merged != pytest.approx(scored("warmup-000002"), abs=1e-5)


def test_scoring_does_not_alter_training_but_the_seed_does(unbroken, warmed, coin, tmp_path):
    mtrl.train(coin, model=warmed, out=tmp_path / "a", **KEYS | {"eval_episodes": 1})
    assert contents(tmp_path / "a") == contents(unbroken)
    mtrl.train(coin, model=warmed, out=tmp_path / "b", seed=1, **KEYS | {"steps": 1})
    other = contents(tmp_path / "b")[1]
    assert other != contents(unbroken)[1][: len(other)]


@pytest.mark.parametrize(
    "keys", [{"average_weights": True}, {"lora_rank": 0}, {"trainer": "sft"}], ids=str
)
def test_four_steps_equal_two_and_two(unbroken, warmed, coin, tmp_path, keys):
    mtrl.train(coin, model=warmed, out=tmp_path / "whole", **KEYS | keys)
    mtrl.train(coin, model=warmed, out=tmp_path / "parts", **KEYS | keys | {"steps": 2})
    mtrl.train(coin, out=tmp_path / "parts", resume=True, steps=4)
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    if "average_weights" in keys:  # the model is then an average that training never sees
        (*logs, weights), (*plain_logs, plain) = contents(tmp_path / "whole"), contents(unbroken)
        assert (logs, weights != plain) == (plain_logs, True)


@pytest.mark.parametrize("writes", [0, 3, 6, 11])
def test_a_full_disk_loses_no_checkpoint(unbroken, warmed, coin, tmp_path, monkeypatch, writes):
    save, room = loading.save_file, iter(range(writes))

    def save_until_full(tensors, path):
        if next(room, None) is None:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(loading, "save_file", save_until_full)
        mtrl.train(coin, model=warmed, out=tmp_path, **KEYS)
    assert b"half" not in files(tmp_path).values()
    mtrl.train(coin, out=tmp_path, resume=True)
    assert contents(tmp_path) == contents(unbroken)


def train_until_the_third_step(arguments, stderr):
    """It waits there, so that a signal finds it inside a step."""
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    append = RunFolder.append

    def append_or_wait(run, name, records):
        if (run.path / "checkpoints" / "step-000002").exists():
            time.sleep(600)
        append(run, name, records)

    mtrl.register(HELPERS / "coin.yaml")
    with patch.object(RunFolder, "append", append_or_wait), patch("mtrl.training.loop.draw_curve"):
        main(arguments)


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_resumes_to_the_same_end(unbroken, warmed, coin, tmp_path, name):
    run, stderr = tmp_path / "run", tmp_path / "stderr"
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in KEYS.items()]
    arguments = ["train", coin, *flags, f"--model={warmed}", f"--out={run}"]
    context = multiprocessing.get_context("forkserver")  # the one that comparisons use too
    context.set_forkserver_preload(PRELOADED)
    child = context.Process(target=train_until_the_third_step, args=(arguments, stderr))
    child.start()
    try:
        while not (run / "checkpoints" / "step-000002").exists():
            assert child.is_alive(), stderr.read_text()
            time.sleep(0.1)
        with pytest.raises(mtrl.UsageError, match="in use by another process"):
            mtrl.train(coin, out=run, resume=True)
        os.kill(child.pid, getattr(signal, name))
        child.join(60)
    finally:
        child.kill()
    if name == "SIGINT":
        said = stderr.read_text()
        assert (child.exitcode, "Traceback" in said, "--resume" in said) == (130, False, True)
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"version": 1, "pha')
    mtrl.train(coin, out=run, resume=True)
    assert contents(run) == contents(unbroken)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "already holds a run"),
        ({"resume": True, "seed": 1}, "its seed is 0, not 1"),
        ({"resume": True, "steps": 3}, "has taken 4 steps"),
    ],
)
def test_an_existing_run_is_never_altered_by_accident(unbroken, coin, keys, message):
    before = files(unbroken)
    with pytest.raises(mtrl.UsageError, match=message):
        mtrl.train(coin, out=unbroken, **keys)
    assert files(unbroken) == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_of_other_files_is_left_alone(tmp_path, coin, resume):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(mtrl.UsageError, match="not an empty folder"):
        mtrl.train(coin, out=tmp_path, resume=resume)
    assert list(files(tmp_path).values()) == [b"mine"]


def test_a_later_format_is_refused_by_name(tmp_path, coin):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text("version: 99")
    with pytest.raises(mtrl.UsageError, match="format version 99"):
        mtrl.train(coin, out=tmp_path, resume=True)


def test_an_instance_trains_with_its_options(tiny, tmp_path):
    env = gym.make("mtrl/search-qa", max_turns=2, weights={"f1": 0})
    mtrl.train(env, model=tiny, out=tmp_path, **KEYS | {"steps": 0, "warmup": 0})
    config = RunFolder(tmp_path).read_config()
    assert (config["options"], config["weights"]) == ({"max_turns": 2}, {"f1": 0})


def test_given_keys_win_over_a_bundles_and_the_papers_bundle_keeps_its_rule(tmp_path):
    _, ours = settled("mtrl/search-qa", {"turn_coef": 2}, tmp_path, resume=False)
    _, papers = settled("mtrl/search-qa-paper", {}, tmp_path, resume=False)
    assert (ours.turn_coef, ours.scale_rewards) == (2, False)
    assert (papers.trainer, papers.turn_coef, papers.entropy_bonus) == ("mt-grpo-paper", 1, 0)
