"""Every RL trainer learns `coin`, and unlearns it when its advantages change sign."""

import pytest
from tiny_models import load
from training import take_step, trainer_for

import mtrl

VARIANTS = {
    "grpo": {},
    "grpo-merged": {},
    "mt-grpo": {},
    "mt-grpo+lora": {"lora_rank": 8, "learning_rate": 2e-3},
    "mt-grpo+branching": {"branching": True},
    "gigpo": {},
    "ppo": {},
    "mt-ppo": {},
    "mt-ppo+turns": {"gae": "turn", "lora_rank": 8, "learning_rate": 2e-3},
    "trl-grpo": {},
    "trl-mt-grpo": {},
}
STEPS = 10
FLIPPED = {"mt-grpo", "mt-ppo", "trl-grpo"}  # the others share the loss of one of these


def flip(trainer, monkeypatch):
    if trainer.config.trainer.startswith("trl-"):
        from trl import GRPOTrainer

        plain = GRPOTrainer._compute_loss
        monkeypatch.setattr(
            GRPOTrainer,
            "_compute_loss",
            lambda self, model, batch: plain(
                self, model, batch | {"advantages": -batch["advantages"]}
            ),
        )
    else:
        plain = trainer.token_loss
        trainer.token_loss = lambda ratio, advantages: plain(ratio, -advantages)


@pytest.mark.parametrize("name", VARIANTS)
def test_success_rises_with_the_advantage_and_falls_against_it(warmed, coin, name, monkeypatch):
    keys = {"trainer": name.split("+")[0], "lora_rank": 0, "learning_rate": 6e-4} | VARIANTS[name]

    def trained(flipped):
        policy = load(f"{warmed}/model", keys["lora_rank"])
        trainer = trainer_for(policy, coin, max_turn_tokens=32, micro_batch_tokens=9000, **keys)
        if flipped:
            flip(trainer.states[0].algorithm, monkeypatch)
        steps = [take_step(trainer, n).episodes for n in range(STEPS // 2 if flipped else STEPS)]
        return [e for step in steps[:1] for e in step], [e for step in steps[-3:] for e in step]

    def rate(episodes, did=lambda episode: episode.success):
        return sum(map(did, episodes)) / len(episodes)

    first, last = trained(flipped=False)
    assert rate(last) > rate(first) + 0.15
    if name in FLIPPED:
        assert rate(trained(flipped=True)[1]) < rate(first) - 0.1
    if "mt-" in name or "merged" in name:
        before, after = (rate(some, lambda e: e.turns[0].reward > 0) for some in (first, last))
        assert after > before + 0.1


@pytest.mark.parametrize(
    "keys",
    [
        {"trainer": "mt-ppo", "kl_coef": 0.1, "lora_rank": 4},
        {"trainer": "mt-grpo", "branching": True, "passes": 2},
        {"trainer": "trl-mt-grpo", "passes": 2},
        {"trainer": "trl-sft"},
    ],
    ids=lambda keys: keys["trainer"],
)
def test_a_resumed_run_equals_an_unbroken_one(warmed, coin, tmp_path, keys):
    keys |= {"model": warmed, "warmup": 2, "tasks_per_step": 2, "eval_episodes": 1, "device": "cpu"}
    keys["max_turn_tokens"] = 32
    mtrl.train(coin, out=tmp_path / "whole", steps=2, **keys)
    mtrl.train(coin, out=tmp_path / "parts", steps=1, **keys)
    stopped = (tmp_path / "parts/model/model.safetensors").read_bytes()
    mtrl.train(coin, out=tmp_path / "parts", steps=2, resume=True)
    whole, parts = (tmp_path / run / "model/model.safetensors" for run in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes() != stopped
