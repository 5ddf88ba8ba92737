import json
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from scripted import HELPERS
from tiny_models import save_model
from training import log_of

import mtrl
from mtrl import UsageError
from mtrl.config.commands import TrainConfig
from mtrl.models.sources import load_policies

GAME, ROLES = "test/signals", ("caller", "judge")
mtrl.register(HELPERS / "signals.yaml")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """It keeps the format in both roles, and picks either side."""
    folder = tmp_path_factory.mktemp("start")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    model = save_model(folder / "random", initializer_range=0.08, **sizes)
    chats, env = [], mtrl.registry.make(GAME, partners={}, split="train").unwrapped
    for number in range(80):
        env.reset(seed=number, options={"task": number // 2})
        chats += [env.step(env.demonstrate())[-1] for _ in ROLES][-1]["chats"].values()
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    keys = {"lora_rank": 0, "sft_learning_rate": 6e-3, "sft_batch_size": 8, "average_weights": True}
    keys |= {"demos": folder / "chats.jsonl", "models": {"judge": "scripted"}, "eval_episodes": 1}
    mtrl.train(GAME, trainer="sft", model=model, out=folder / "run", warmup=0, steps=150, **keys)
    return str(folder / "run" / "model")


@pytest.fixture
def train(start, tmp_path):
    keys = {"model": start, "warmup": 0, "lora_rank": 0, "learning_rate": 3e-4, "eval_episodes": 8}
    return partial(mtrl.train, GAME, out=tmp_path, tasks_per_step=6, max_turn_tokens=32, **keys)


def weights(folder):
    return torch.cat(
        [t.flatten() for _, t in sorted(load_file(Path(folder, "model.safetensors")).items())]
    )


@pytest.mark.parametrize("keys", [{}, {"self_play": True}, {"trainer": "mt-ppo"}], ids=str)
def test_both_roles_learn_what_pays_each_of_them(train, tmp_path, keys):
    result = train(steps=12, **keys)
    steps = log_of(tmp_path, "metrics.jsonl", "train")
    for role in ROLES:
        rewards = [step[f"{role}/reward"] for step in steps]
        assert fmean(rewards[-3:]) > rewards[0] + 0.15
        assert steps[0][f"{role}/drift"] < 1e-6 < steps[-1][f"{role}/drift"]
        assert steps[0][f"{role}/ratio_gap"] < 1e-3
        assert result["scores"]["final"]["roles"][role]["reward"] == 1
    assert (tmp_path / "model" / "judge").is_dir() == ("self_play" not in keys)
    assert (
        mtrl.evaluate(GAME, model=tmp_path, episodes=8)["roles"]
        == result["scores"]["final"]["roles"]
    )


def test_a_frozen_role_keeps_its_weights_through_warm_up_and_training(train, start, tmp_path):
    train(steps=2, warmup=4, learners="caller", models={"judge": start})
    assert weights(tmp_path / "model" / "judge").equal(weights(start))
    assert not weights(tmp_path / "model").equal(weights(start))


def test_the_settings_of_games_get_a_notice_where_one_role_has_a_model(train, tmp_path, caplog):
    train(steps=1, self_play=True, partner_pool=2, models={"judge": "scripted"})
    assert [note for note in caplog.messages if "only one role" in note] == [
        f"Note: {name} has no effect, because only one role has a local model."
        for name in ("self_play", "partner_pool")
    ]
    assert not list(tmp_path.rglob("partner-pool.safetensors"))


def test_learners_can_take_turns(train, tmp_path):
    train(steps=5, alternate=2, tasks_per_step=1)
    steps = log_of(tmp_path, "metrics.jsonl", "train")
    learning = [[role for role in ROLES if f"{role}/trained_tokens" in step] for step in steps]
    assert learning == [["caller"]] * 2 + [["judge"]] * 2 + [["caller"]]


def test_two_loras_share_one_base_and_are_exported_apart(train, start, tmp_path):
    caller, judge = load_policies(GAME, TrainConfig(model=start), lora_rank=4).values()
    pairs = zip(caller.model.parameters(), judge.model.parameters(), strict=True)
    assert all((a.data_ptr() == b.data_ptr()) != a.requires_grad for a, b in pairs)
    train(steps=2, lora_rank=4, learners="caller")
    assert weights(tmp_path / "model" / "judge").equal(weights(start))


def test_past_partners_are_met_and_a_resumed_run_equals_an_unbroken_one(train, tmp_path):
    keys = {"partner_pool": 2, "pool_every": 2, "checkpoint_seconds": 0, "average_weights": True}
    keys |= {"tasks_per_step": 2, "eval_episodes": 1}
    train(steps=6, out=tmp_path / "a", **keys)
    train(steps=3, out=tmp_path / "b", **keys)
    train(steps=6, out=tmp_path / "b", resume=True, **keys)
    assert log_of(tmp_path / "a", "episodes.jsonl", "train") == log_of(
        tmp_path / "b", "episodes.jsonl", "train"
    )
    assert weights(tmp_path / "a/model/judge").equal(weights(tmp_path / "b/model/judge"))
    episodes = log_of(tmp_path / "a", "episodes.jsonl", "train")
    assert 6 * 8 < sum(episode["role"] == "caller" for episode in episodes) <= 12 * 8
    assert (
        max(step.get("judge/ratio_gap") or 0 for step in log_of(tmp_path / "a", "metrics.jsonl"))
        < 1e-3
    )


def test_crossplay_takes_each_role_from_its_own_run_or_checkpoint(train, mtrl_, tmp_path):
    keys = {"steps": 10, "trainer": "mt-grpo-paper", "max_kl": 1000}  # so the roles differ soon
    train(out=tmp_path / "a", **keys)
    train(out=tmp_path / "b", weights={"own_side": -1}, **keys)
    runs = "a,b/checkpoints/step-000010"  # b/model fell back, since b was paid to fail
    result = json.loads(mtrl_(f"crossplay {GAME} --runs {runs} --episodes 4 --json")[1])
    assert result["rewards"]["caller"] == [[1, 1], [0, 0]]
    assert result["rewards"]["judge"][0] == result["success"][0] == [1, 0]
    assert result["together"] == (1 + result["success"][1][1]) / 2
    status, out, _ = mtrl_(f"crossplay {GAME} --runs a --checkpoints --episodes 1")
    assert (status, "warmup-000000" in out, "step-000010" in out) == (0, True, True)


def test_trainers_can_be_compared_on_a_game(start, tmp_path):
    keys = {"seeds": 1, "rates": 1, "steps": 1, "scorings": 1, "eval_episodes": 2, "warmup": 2}
    mtrl.compare(GAME, model=start, trainers="ppo", out=tmp_path, tasks_per_step=2, **keys)
    assert "judge/value_loss" in log_of(tmp_path / "runs/ppo-seed-0", "metrics.jsonl", "train")[0]


@pytest.mark.parametrize("game", ["mtrl/ask-and-tell", "mtrl/negotiation"])
def test_the_built_in_games_train_and_their_runs_can_be_audited(tiny, tmp_path, game):
    keys = {"warmup": 2, "steps": 1, "tasks_per_step": 2, "eval_episodes": 2, "max_turn_tokens": 4}
    assert mtrl.train(game, model=tiny, out=tmp_path, **keys)["scores"]["final"]["episodes"] == 2
    assert mtrl.audit(tmp_path)["episodes"] >= 8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learners": "jugde"}, "did you mean 'judge'"),
        ({"models": {"jugde": "scripted"}}, "did you mean 'judge'"),
        ({"trainer": "trl-grpo"}, "several roles"),
    ],
)
def test_senseless_teams_are_refused(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        mtrl.train(GAME, out=tmp_path, **keys)
