"""Two processes against one."""

import json

import pytest
import torch
from chat_servers import chance, scripted_server
from on_two_ranks import ACCELERATE, train_on_two_ranks
from safetensors.torch import load_file
from training import log_of
from vllm_server import stand_in

import mtrl

KEYS = {
    "warmup": 3,
    "sft_learning_rate": 1e-4,
    "steps": 2,
    "tasks_per_step": 3,
    "updates_per_step": 2,
    "eval_episodes": 3,
    "max_turn_tokens": 32,
    "micro_batch_tokens": 150,
    "max_grad_norm": 0.05,
    "average_weights": True,
    "device": "cpu",
}
PPO = {"trainer": "mt-ppo", "kl_coef": 0.1}
IDLE = {"trainer": "training:first_only", "tasks_per_step": 1, "eval_episodes": 1}
RUNS = {
    "lora": {},
    "full-ppo": {**PPO, "lora_rank": 0},
    "branching": {"branching": True, "normalise": "sequence"},
    "idle-rank": IDLE,
    "no-signal": {"trainer": "training:no_credit", "steps": 1},
    "fsdp-lora-ppo": {**PPO, "fsdp": True},
    "fsdp-full-ppo": {**PPO, "fsdp": True, "lora_rank": 0, "gradient_checkpointing": True},
    "fsdp-idle-rank": {**IDLE, "fsdp": True},
    "fsdp-flat": {"fsdp": True, "lora_rank": 0, "prefix_tree": False, "steps": 1},
}
SAME_ALONE = {"fsdp-full-ppo": "full-ppo", "resumed": "full-ppo", "fsdp-idle-rank": "idle-rank"}
"""In one process, these runs would repeat another."""
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(warmed, coin, tiny, tmp_path_factory):
    """A folder with every run twice: under one/ and under two/."""
    folder = tmp_path_factory.mktemp("ranks")
    plan = {name: {**KEYS, "model": warmed, **keys} for name, keys in RUNS.items()}
    for name in plan.keys() - SAME_ALONE.keys():
        mtrl.train(coin, out=folder / "one" / name, **plan[name])
    mtrl.train(coin, out=folder / "two" / "resumed", **plan["fsdp-full-ppo"] | {"steps": 1})
    plan["resumed"] = plan["fsdp-full-ppo"] | {"resume": True}
    plan["trl"] = plan["lora"] | {"trainer": "trl-grpo"}

    with stand_in(f"{warmed}/model") as server, scripted_server(lambda _: chance(0.5)) as judge:
        served = {"vllm_url": server.url, "max_staleness": 0, "fsdp": True, "tasks_per_step": 2}
        served |= {"eval_episodes": 1}
        plan["served-lora"] = plan["lora"] | served
        plan["served-full"] = plan["lora"] | served | {"lora_rank": 0}
        plan["mixed"] = plan["fsdp-full-ppo"] | {"precision": "bf16", "steps": 1}
        plan = {name: keys | {"out": str(folder / "two" / name)} for name, keys in plan.items()}
        plan["taken"] = plan["lora"]
        capped = {"base_url": judge.url, "model": "m", "max_calls": 9, "cache": False}
        plan["judged"] = plan["lora"] | {"env": "test/judged-coin", "options": {"judge": capped}}
        plan["judged"] |= {
            "out": folder / "judged",
            "warmup": 0,
            "steps": 1,
            "temperature": 3,
            "eval_episodes": 1,
        }
        command = f"train mtrl/search-qa --model {tiny} --device cpu --json --warmup 2 --steps 1"
        command += " --tasks-per-step 2 --eval-episodes 2 --max-turn-tokens 4"
        train_on_two_ranks(plan, folder, ACCELERATE, command, falls_back=False)
    (folder / "judge-calls").write_text(str(len(judge.requests)))
    return folder


def sampled(run):
    episodes = log_of(run, "episodes.jsonl")
    return [(e["phase"], e["task_id"], [turn["ids"] for turn in e["turns"]]) for e in episodes]


def flat(path, part=""):
    return torch.cat([t.flatten() for name, t in sorted(load_file(path).items()) if part in name])


def compared_metrics(phase, keys, has_signal):
    """Each must be there, so that renaming one cannot leave nothing to compare."""
    if phase == "warmup":
        return ["loss", "grad_norm"]
    of_ppo = ["value_loss", "kl_to_reference"] * (keys.get("trainer") == PPO["trainer"])
    return ["reward", *["loss", "grad_norm"] * has_signal, *of_ppo]


@pytest.mark.parametrize("name", [*RUNS, "resumed"])
def test_two_processes_take_the_same_steps_as_one(runs, name):
    one, two = runs / "one" / SAME_ALONE.get(name, name), runs / "two" / name
    assert sampled(two) == sampled(one) or name == "resumed"
    for own, other in zip(*(log_of(run, "metrics.jsonl") for run in (one, two)), strict=True):
        for key in compared_metrics(own["phase"], RUNS.get(name, PPO), name != "no-signal"):
            assert other[key] == pytest.approx(own[key], rel=1e-3, abs=1e-6), key

    start, *_, end = sorted(one.glob("checkpoints/*"), key=lambda p: (p.name[0] == "s", p.name))
    files = {path.name for path in end.glob("*.safetensors")}
    assert files == {path.name for path in (two / end.relative_to(one)).glob("*.safetensors")}
    if name == "no-signal":
        return
    # Adam's first moment is a sum of the gradients themselves.
    for file in (file for file in files if "optimizer" in file):
        own, other = (flat(run / end.relative_to(one) / file, "exp_avg") for run in (one, two))
        assert (own - other).norm() < 1e-3 * own.norm()
    own, other = (flat(run / end.relative_to(one) / "weights.safetensors") for run in (one, two))
    assert (own - other).norm() < 1e-2 * (own - flat(start / "weights.safetensors")).norm()
    own, other = (flat(run / "model" / "model.safetensors") for run in (one, two))
    assert (own - other).norm() < 1e-5 * own.norm()


def test_fsdp_in_bf16_keeps_float32_weights_and_nearly_the_same_gradient(runs):
    mixed, exact = (runs / "two" / name for name in ("mixed", "fsdp-full-ppo"))
    norms = [log_of(run, "metrics.jsonl", "warmup")[0]["grad_norm"] for run in (mixed, exact)]
    assert 1e-5 < abs(norms[0] / norms[1] - 1) < 0.3
    assert log_of(mixed, "metrics.jsonl", "train")[0]["ratio_gap"] < 0.3
    weights = flat(sorted(mixed.glob("checkpoints/*"))[0] / "weights.safetensors")
    assert not weights.bfloat16().float().equal(weights)


def test_a_judges_cap_holds_for_all_ranks_together(runs):
    assert (runs / "judge-calls").read_text() == "9"


def test_every_rank_gets_the_result_or_the_error(runs):
    first, second = (json.loads((runs / f"rank-{n}.json").read_text()) for n in (0, 1))
    assert first == second
    assert first["lora"]["steps"] == 2
    assert "already holds a run" in first["taken"]
    assert "cannot be combined with several ranks" in first["trl"]


@pytest.mark.parametrize("name", ["served-lora", "served-full"])
def test_sharded_weights_reach_the_server_whole(runs, name):
    steps = log_of(runs / "two" / name, "metrics.jsonl", "train")
    assert [(step["ratio_gap"] < 1e-3, step["grad_norm"] > 0) for step in steps] == [
        (True, True)
    ] * 2


def test_the_ranks_of_a_command_line_share_one_folder_and_print_one_result(runs):
    result = json.loads((runs / "stdout").read_text())
    assert [str(run.relative_to(runs)) for run in runs.glob("runs/*")] == [result["out"]]
    assert result["scores"]["final"]["episodes"] == 2


def test_compare_refuses_a_launcher(mtrl_, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    status, _, error = mtrl_("compare mtrl/search-qa")
    assert (status, "without torchrun" in error) == (2, True)
