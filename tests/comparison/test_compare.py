"""`mtrl compare`: its fairness, its statistics, its files, and resuming."""

import csv
import json
import logging
import os
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import mtrl
from mtrl.comparison.config import Variant, resolve_comparison
from mtrl.comparison.experiment import _best
from mtrl.comparison.report import notes, table
from mtrl.comparison.summary import Entrant, Trial, summarise
from mtrl.comparison.workers import RunJob, _log_under_its_name, _pool
from mtrl.evaluation.stats import seeds_and_tasks_interval
from mtrl.runs.checkpoints import RunState
from mtrl.runs.folder import RunFolder
from mtrl.runs.trends import COLLAPSE_LOG

KEYS = {
    "trainers": "mt-grpo+branching, ppo",
    "seeds": 2,
    "rates": 2,
    "token_budget": 200,
    "scorings": 2,
    "warmup": 2,
    "sft_learning_rate": 1e-3,
    "tasks_per_step": 2,
    "group_size": 3,
    "eval_episodes": 5,
    "max_turn_tokens": 32,
    "workers": 2,
    "device": "cpu",
}


@pytest.fixture(scope="module")
def compared(warmed, coin, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    return out, mtrl.compare(coin, model=warmed, out=out, **KEYS)


def log(run, name, phase):
    return [record for _, record in RunFolder(run).read_log(name) if record["phase"] == phase]


def test_every_run_has_the_same_start_tasks_and_budget(compared):
    out, _ = compared
    runs = sorted((out / "runs").iterdir())
    assert len(runs) == 4
    for run in runs:
        config = RunFolder(run).read_config()
        assert (config["model"], config["warmup"]) == (str(out / "warm-start" / "model"), 0)
        *_, before_last, last = (r["total_tokens"] for r in log(run, "metrics.jsonl", "train"))
        assert before_last < 200 <= last
        sampled = (
            t for e in log(run, "episodes.jsonl", "train") for t in e["turns"] if not t["copied"]
        )
        assert sum(len(turn["ids"]) for turn in sampled) == last

    first, second, third, _ = (
        [e["task_id"] for e in log(r, "episodes.jsonl", "train")][:12] for r in runs
    )
    assert first == third != second


def test_the_search_is_as_large_for_each_and_sees_no_held_out_task(compared):
    out, result = compared
    held_out = {e["task_id"] for e in log(out / "warm-start", "episodes.jsonl", "base")}
    for run in (out / "search").iterdir():
        assert RunFolder(run).read_config()["seed"] not in result["seeds"]
        assert not held_out & {e["task_id"] for e in log(run, "episodes.jsonl", "final")}
    for name, figures in result["trainers"].items():
        assert [tried["learning_rate"] for tried in figures["search"]] == [8.7e-5, 2.6e-4]
        best = max(figures["search"], key=lambda tried: tried["success"])["learning_rate"]
        assert RunFolder(out / "runs" / f"{name}-seed-1").read_config()["learning_rate"] == best


def test_the_three_tables_agree_with_the_runs(compared):
    out, result = compared
    finals = [json.loads((out / f"runs/ppo-seed-{n}/result.json").read_text()) for n in (0, 1)]
    success = np.mean([final["scores"]["final"]["success"] for final in finals])
    assert json.loads((out / "results.json").read_text()) == {"version": 1, **result}
    assert result["trainers"]["ppo"]["success"] == pytest.approx(success)
    assert result["trainers"]["ppo"]["peak_memory_mb"] > 100
    with (out / "results.csv").open() as file:
        assert float(list(csv.DictReader(file))[1]["success"]) == pytest.approx(success)
    assert f"| {100 * success:.1f} [" in (out / "results.md").read_text()
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_resuming_takes_only_what_is_missing(compared, coin, mtrl_):
    out, result = compared
    kept = out / "runs" / "ppo-seed-0" / "result.json"
    written = kept.stat().st_mtime_ns
    shutil.rmtree(out / "runs" / "ppo-seed-1")
    (out / "runs" / "mt-grpo+branching-seed-0" / "result.json").unlink()

    status, text, _ = mtrl_(f"compare {coin} --out {out} --resume --json")
    assert (status, kept.stat().st_mtime_ns) == (0, written)
    for name, figures in json.loads(text)["trainers"].items():
        assert figures["curves"] == result["trainers"][name]["curves"]
    assert "within noise" in " ".join(mtrl_(f"compare {coin} --out {out} --resume")[1].split())
    assert (
        "its token_budget is 200"
        in mtrl_(f"compare {coin} --out {out} --resume --token-budget 9")[2]
    )
    assert "already holds a comparison" in mtrl_(f"compare {coin} --out {out}")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainers grpo,mtgrpo", "did you mean 'mt-grpo'"),
        ("--trainers grpo,grpo", "grpo is there twice"),
        ("--trainers grpo+branchng", "did you mean 'branching'"),
        ("--trainers trl-grpo+branching", "cannot be combined with branching"),
        ("--trainers grpo+token_budget=9", "unknown trainer setting 'token_budget'"),
        ("--trainers ppo+gae=word", "ppo+gae=word: gae"),
        ("--trainers ,", "trainers"),
        ("--seeds 0", "seeds"),
        ("--options.hop 3", "did you mean 'hops'"),
    ],
)
def test_a_mistake_shows_before_anything_runs(mtrl_, tmp_path, flags, message):
    status, _, err = mtrl_(f"compare mtrl/search-qa --out out {flags}")
    assert (status, message in err, (tmp_path / "out").exists()) == (2, True, False)


def test_a_workers_error_reaches_the_caller_and_leaves_the_folder_free(coin, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(mtrl.UsageError, match="warm-start: cannot load the model"):
        keys = {"warmup": 2, "max_turn_tokens": 4, "sft_learning_rate": 1e-3}
        mtrl.compare(coin, model=model, out=tmp_path / "out", **keys)
    assert resolve_comparison(coin, {}, tmp_path / "out", resume=False)[1].model == "tiny"


def stay_busy(path, in_c):
    path.with_suffix(".draft").write_text(str(os.getpid()))
    path.with_suffix(".draft").rename(path)
    re.match(r"(a+)+b", "a" * 99) if in_c else time.sleep(600)


@pytest.mark.parametrize("in_c", [False, True], ids=["an interrupt", "Ctrl-C in a stuck call"])
def test_the_workers_end_with_their_pool(tmp_path, in_c):
    with pytest.raises(KeyboardInterrupt), _pool(torch.device("cpu"), 1) as pool:
        job = pool.submit(stay_busy, tmp_path / "pid", in_c)
        while not (tmp_path / "pid").exists():
            assert not job.done()
            time.sleep(0.05)
        worker = psutil.Process(int((tmp_path / "pid").read_text()))
        if in_c:  # a terminal signals every process of the command
            worker.send_signal(signal.SIGINT)
        raise KeyboardInterrupt
    assert not worker.is_running()


def test_each_job_has_a_process_of_its_own_and_one_that_dies_is_an_error():
    with pytest.raises(OSError, match="lower --workers"), _pool(torch.device("cpu"), 1) as pool:
        assert pool.submit(os.getpid).result() != pool.submit(os.getpid).result()
        pool.submit(os._exit, 9).result()


@pytest.mark.parametrize(
    ("searching", "shown"),
    [(False, "ppo-1: notice\nppo-1: collapse\n"), (True, "ppo-1: notice\n")],
)
def test_a_warning_names_its_run_and_a_tried_rate_may_collapse_quietly(
    searching, shown, tmp_path, monkeypatch, capsys
):
    logger = logging.getLogger("mtrl")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(COLLAPSE_LOG, "disabled", False)
    _log_under_its_name(RunJob("", {}, tmp_path / "ppo-1", may_diverge=searching), logger.level)
    logger.warning("notice")
    COLLAPSE_LOG.warning("collapse")
    assert capsys.readouterr().err == shown


def test_no_trainer_gets_the_keys_that_a_bundle_chose_for_one(tmp_path):
    _, config = resolve_comparison("mtrl/search-qa", {"clip": 0.1}, tmp_path, resume=False)
    assert (config.entropy_bonus, config.average_weights, config.clip) == (0, False, 0.1)


def test_every_trainer_gets_a_bundles_scale_rewards_unless_it_has_its_own(tmp_path):
    keys = {"trainers": "grpo,grpo-merged,grpo+scale_rewards"}
    _, config = resolve_comparison("mtrl/search-qa", keys, tmp_path, resume=False)
    scales = [Variant.parse(name).config(config).scale_rewards for name in config.trainers]
    assert scales == [False, False, True]


def test_a_rate_that_diverged_loses():
    assert _best("ppo", {1e-4: 0.1, 3e-4: 0.2, 9e-4: None}) == 3e-4
    with pytest.raises(mtrl.UsageError, match="diverged at every learning rate"):
        _best("ppo", {1e-4: None, 3e-4: None})


def trial(solved, *successes):
    scores = {"final": {"tool_use": 1}}
    state = RunState(solved={"final": solved}, scores=scores, seconds={"train": 1})
    return Trial(state, [(100 * n, {"success": s}) for n, s in enumerate(successes)])


def test_only_a_difference_beyond_noise_is_called_one():
    rng = np.random.default_rng(0)

    def entrant(name, chance, *curves):
        return Entrant(
            name,
            1,
            {1: None},
            [trial([None, *(rng.random(99) < chance).tolist()], *c) for c in curves],
        )

    quick, slow, never = (0, 0.8, 0.4), (0, 0.2, 0.6), (0, 0.1, 0.2)
    entrants = [entrant("a", 0.8, quick, slow, never), entrant("b", 0.8, slow, never, never)]
    result = summarise([*entrants, entrant("c", 0.2, never, never, never)], [0, 100, 200], 0.4)
    assert result["tasks"] == 100  # the unscored one counts as unsolved
    assert [(d["trainer"], d["minus"], d["within_noise"]) for d in result["differences"]] == [
        ("b", "a", True), ("c", "a", False), ("c", "b", False)
    ]  # fmt: skip
    assert result["trainers"]["a"]["tokens_to_threshold_by_seed"] == pytest.approx([50, 150, None])
    result |= {
        "threshold": 0.4,
        "seeds": [0, 1, 2],
        "warm_start": {"success": 0},
        "token_budget": 9,
    }
    assert [row[5] for row in table(result)[1:3]] == ["150 (2/3)", "not reached (1/3)"]
    assert "Learning rates were not searched." in notes(result)


@pytest.mark.parametrize(("seeds", "seed_noise"), [(3, 0.2), (5, 0.05), (5, 0), (20, 0.1)])
def test_intervals_cover_the_truth_with_few_seeds(seeds, seed_noise):
    rng = np.random.default_rng(0)

    def covers():
        effects = rng.normal(0, seed_noise, (seeds, 1)) + rng.normal(0, 0.2, 50)
        low, high = seeds_and_tasks_interval(effects + rng.normal(0, 0.2, (seeds, 50)))
        return low < 0 < high

    assert 0.93 < np.mean([covers() for _ in range(500)]) < 0.995
    assert seeds_and_tasks_interval(np.zeros((1, 50))) is None


def test_a_perfect_score_on_sixty_tasks_is_not_certain():
    assert seeds_and_tasks_interval(np.ones((5, 60)))[0] == pytest.approx(0.9398, abs=1e-4)
    assert seeds_and_tasks_interval(np.zeros((5, 60)))[1] == pytest.approx(0.0602, abs=1e-4)


def test_seconds_stand_beside_tokens_and_an_edge_is_named(compared):
    out, result = compared
    trial = Trial(None, [(0, {"success": 0.2}), (100, {"success": 1.0})], [(50, 1.0), (100, 5.0)])
    assert (trial.tokens_to(0.8), trial.seconds_to(0.8)) == pytest.approx((75, 3))
    real = Trial.read(next((out / "runs").iterdir()))
    assert real.clock[-1] == pytest.approx((real.state.tokens, real.state.seconds["train"]), abs=1)
    for name, figures in result["trainers"].items():  # with two rates, the best is at an edge
        edge = "lowest" if figures["learning_rate"] < 1e-4 else "highest"
        assert figures["rate_at_edge"] == edge
        assert any(name in line and edge in line for line in notes(result))


def test_each_seed_can_have_a_warm_start_of_its_own(warmed, coin, tmp_path):
    keys = KEYS | {"trainers": "grpo", "rates": 1, "token_budget": 1, "warm_starts": True}
    result = mtrl.compare(coin, model=warmed, out=tmp_path, **keys)
    runs = [RunFolder(tmp_path / f"runs/grpo-seed-{seed}").read_config() for seed in (0, 1)]
    first, second = (Path(run["model"], "model.safetensors").read_bytes() for run in runs)
    assert first != second
    assert [run["start_seed"] for run in runs] == [0, 1]
    starts = (Trial.read(Path(run["model"]).parent).state.scores["final"] for run in runs)
    assert result["warm_start_success_by_seed"] == [score["success"] for score in starts]
