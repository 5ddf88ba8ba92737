"""Token budgets, scorings between steps, and the copies of the metrics."""

import pytest

import mtrl
from mtrl.runs.folder import RunFolder

KEYS = {
    "warmup": 0,
    "tasks_per_step": 2,
    "group_size": 2,
    "eval_episodes": 2,
    "max_turn_tokens": 32,
    "device": "cpu",
}


def log(run, phase):
    records = (record for _, record in RunFolder(run).read_log("metrics.jsonl"))
    return [
        {k: v for k, v in r.items() if "seconds" not in k} for r in records if r["phase"] == phase
    ]


def test_a_budget_can_grow_and_scoring_midway_changes_no_step(warmed, coin, tmp_path):
    keys = KEYS | {"model": warmed}
    plain, whole, parts = (tmp_path / name for name in ("plain", "whole", "parts"))
    mtrl.train(coin, out=plain, token_budget=600, **keys)
    result = mtrl.train(coin, out=whole, token_budget=600, eval_every_tokens=200, **keys)
    mtrl.train(coin, out=parts, token_budget=200, eval_every_tokens=200, **keys)
    mtrl.train(coin, out=parts, token_budget=600, resume=True)

    assert log(plain, "train") == log(whole, "train") == log(parts, "train")
    assert log(whole, "train")[-2]["total_tokens"] < 600 <= result["tokens"]
    assert [record["total_tokens"] // 200 for record in log(whole, "held_out")] == [1, 2]
    assert log(parts, "held_out") == log(whole, "held_out")


def test_a_budget_that_nothing_can_spend_is_refused(warmed, coin, tmp_path):
    with pytest.raises(mtrl.UsageError, match="token_budget is out of reach"):
        mtrl.train(coin, model=warmed, out=tmp_path, token_budget=9, max_context_tokens=2, **KEYS)


def test_tensorboard_shows_each_step_once(warmed, coin, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    mtrl.train(coin, model=warmed, out=tmp_path, steps=1, log_to="tensorboard", **KEYS)
    result = mtrl.train(coin, out=tmp_path, steps=3, resume=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()

    def series(tag):
        return {e.step: make_ndarray(e.tensor_proto).item() for e in events.Tensors(tag)}

    assert len(events.Tensors("train/reward")) == 3
    assert series("train/reward") == pytest.approx(
        {r["step"]: r["reward"] for r in log(tmp_path, "train")}
    )
    scores = result["scores"]
    expected = {0: scores["warmup"]["reward"], 3: scores["final"]["reward"]}
    assert series("held_out/reward") == pytest.approx(expected)


def test_wandb_offline_gets_the_metrics(warmed, coin, tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    import wandb

    try:
        mtrl.train(coin, model=warmed, out=tmp_path / "run", steps=2, log_to="wandb", **KEYS)
    finally:
        wandb.teardown()
    [stored] = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert (tmp_path / "run" / "wandb-id.txt").read_text() in stored.name
    assert stored.read_bytes().count(b"train/reward_std") >= 2


@pytest.mark.parametrize(
    ("keys", "extra"), [({"log_to": "wandb"}, "wandb"), ({"trainer": "trl-sft"}, "trl")]
)
def test_a_missing_extra_is_named(coin, tmp_path, monkeypatch, keys, extra):
    monkeypatch.setattr("mtrl.config.base.find_spec", lambda name: None)
    with pytest.raises(mtrl.UsageError, match=rf"pip install '.\[{extra}\]'"):
        mtrl.train(coin, out=tmp_path, **keys)
