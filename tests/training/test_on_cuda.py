"""Whole runs and every family on a GPU, in its default precision unless a test says otherwise."""

from importlib.util import find_spec

import pytest
import torch
from model_kinds import OFF_THE_TREE, ON_THE_TREE
from scripted import HELPERS
from tiny_models import save_model
from training import log_of
from trees import ARCHITECTURES, branching_rows, draw, gradients, policy_of

import mtrl
from mtrl.models.engine import FlatEngine
from mtrl.rows import Row

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device, or no -m gpu"),
]
FAMILIES = {name: (name, keys) for name, keys in (ARCHITECTURES | OFF_THE_TREE).items()}
FAMILIES |= {f"{name}-special": (name, keys) for name, keys in ON_THE_TREE.items()}
SMALL = {"warmup": 0, "steps": 2, "tasks_per_step": 4, "eval_episodes": 4, "max_turn_tokens": 32}
SMALL |= {"lora_rank": 4}


@pytest.mark.parametrize(("precision", "rounding"), [("fp32", 1e-4), ("auto", 0.1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_samples_and_learns_as_itself(tmp_path, caplog, family, precision, rounding):
    kind, settings = FAMILIES[family]
    folder = save_model(tmp_path, kind, initializer_range=0.05, **settings)
    policy, rows = policy_of(folder, device="cuda", precision=precision), branching_rows()

    def flat(rows):
        return policy.autocasting(FlatEngine(policy.model).score(rows, 1, 1))

    expected = gradients(policy.model, flat(rows), rows)
    for max_tokens in (10_000, 230):
        actual = gradients(policy.model, policy.outputs(rows, 1, max_tokens), rows)
        assert (actual - expected).norm() < rounding * expected.norm()

    for weights in (weights for weights in policy.trainable.values() if weights.grad is None):
        weights.data.zero_()  # as in a run: Jamba reads one layer's weight past its LoRA
    prompts = [[5, 6, 7], [5, 6, 9, 8]]
    with policy.sampler() as sampler:
        drawn = draw(sampler, prompts, 6)
    for prompt, draws in zip(prompts, drawn, strict=True):
        tokens, sampled = zip(*draws, strict=True)
        row = Row([*prompt, *tokens], list(range(len(prompt), len(prompt) + 6)))
        [(_, scored, _)] = flat([row])
        assert scored.tolist() == pytest.approx(sampled, abs=rounding)
    assert "kernel is not used" not in caplog.text and "kernels are not used" not in caplog.text
    assert kind in OFF_THE_TREE or "prefix tree" not in caplog.text


@pytest.mark.parametrize(
    "keys",
    [
        {"precision": "fp32"},
        {"lora_rank": 0},
        {"trainer": "mt-ppo"},
        {"trainer": "trl-mt-grpo"},
        {"trainer": "trl-grpo", "precision": "fp32"},
        {"gradient_checkpointing": True, "lora_dropout": 0.01},
        {"kl_coef": 0.1, "branching": True, "average_weights": True},
        {"segment_turns": 1, "kv_cache_gb": 1e-4},
        {"prefix_tree": False},
        pytest.param(
            {"load_in_4bit": True},
            marks=pytest.mark.skipif(not find_spec("bitsandbytes"), reason="no bitsandbytes"),
        ),
    ],
    ids=str,
)
def test_a_run_trains_on_what_it_sampled_and_resumes(warmed, coin, tmp_path, keys):
    out = tmp_path / "run"
    mtrl.train(coin, model=f"{warmed}/model", out=out, **SMALL | keys)
    assert mtrl.train(coin, out=out, resume=True, steps=3)["steps"] == 3
    steps = log_of(out, "metrics.jsonl", "train")
    gaps = [step["ratio_gap"] for step in steps if step.get("ratio_gap") is not None]
    assert gaps and max(gaps) < (1e-3 if "precision" in keys else 0.25)


def test_a_run_learns_and_its_model_is_as_good_on_a_cpu(warmed, coin, tmp_path):
    keys = SMALL | {"steps": 12, "eval_episodes": 16, "learning_rate": 3e-3, "imitation": 0}
    result = mtrl.train(coin, model=f"{warmed}/model", out=tmp_path / "run", **keys)
    assert result["scores"]["final"]["success"] >= 0.9
    on_a_cpu = mtrl.evaluate(coin, model=tmp_path / "run/model", device="cpu", split="all")
    assert on_a_cpu["success"] >= 0.9


def test_the_roles_of_a_game_share_the_gpu(tiny, tmp_path):
    mtrl.register(HELPERS / "signals.yaml")
    keys = SMALL | {"max_turn_tokens": 2, "partner_pool": 2, "pool_every": 1}
    assert mtrl.train("test/relay", model=tiny, out=tmp_path / "run", **keys)["steps"] == 2
