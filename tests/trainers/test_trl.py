"""The TRL adapters, and our gradients against TRL's."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from peft import LoraConfig
from tiny_models import load
from training import algorithm_for, gradient_of, learn, take_step, trainer_for, weights_of
from trl import GRPOConfig, GRPOTrainer

import mtrl
from mtrl.rows import row_of
from mtrl.trainers import for_trl
from mtrl.trainers.trl import algorithms
from mtrl.types import Turn

KEYS = {"tasks_per_step": 3, "max_turn_tokens": 32, "max_grad_norm": 1e9, "temperature": 0.8}


@pytest.fixture(scope="module")
def batch(warmed, coin):
    """Episodes of unequal lengths, one of them failed."""
    episodes = trainer_for(load(f"{warmed}/model"), coin, **KEYS).collector.batch(0).episodes
    episodes[0].turns.pop()
    episodes[5].failure = "down"
    return episodes


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("grpo", {}),
        ("grpo", {"scale_rewards": False, "lora_rank": 4}),
        ("mt-grpo", {"micro_batch_tokens": 1}),
        ("mt-grpo", {"normalise": "sequence", "discount": 0.9}),
        ("mt-grpo", {"normalise": "constant"}),
    ],
)
def test_our_gradient_equals_trls(warmed, coin, batch, name, keys):
    def gradient(trainer):
        episodes = deepcopy(batch)
        if "normalise" in keys:  # TRL counts a failed episode in these two divisors
            episodes[5].failure = None
        policy = load(f"{warmed}/model", keys.get("lora_rank", 0))
        return gradient_of(algorithm_for(policy, trainer=trainer, **KEYS, **keys), episodes)

    ours, theirs = gradient(name), gradient(f"trl-{name}")
    assert ours.norm() > 1e-3
    assert (ours - theirs).norm() < 1e-4 * ours.norm()


def test_sft_takes_the_same_step_in_trl(warmed):
    rows = [row_of([Turn([5, 6], [7, 8]), Turn([9], [10])]), row_of([Turn([5], [11] * 1100)])]

    def step(name):
        trainer = algorithm_for(load(f"{warmed}/model"), trainer=name, micro_batch_tokens=1)
        update = trainer._update(rows, tokens=1103)
        return update.loss, update.grad_norm

    assert step("trl-sft") == pytest.approx(step("sft"), rel=1e-4)


def test_a_rewritten_chat_is_refused(warmed, coin, batch):
    episodes = deepcopy(batch)
    episodes[1].turns[1].new_context = True
    with pytest.raises(mtrl.UsageError, match="rewrites its chat"):
        learn(algorithm_for(load(f"{warmed}/model"), trainer="trl-grpo", **KEYS), episodes)


def test_padding_as_on_an_h100_does_not_change_the_update(warmed, coin, monkeypatch):
    def trained():
        policy = load(f"{warmed}/model", 4)
        before = weights_of(policy)
        take_step(trainer_for(policy, coin, trainer="trl-mt-grpo", **KEYS), 0)
        return weights_of(policy) - before

    plain, padding = trained(), partial(GRPOConfig, pad_to_multiple_of=128)
    monkeypatch.setattr("mtrl.trainers.trl.algorithms.GRPOConfig", padding)
    assert (trained() - plain).norm() < 0.01 * plain.norm()


def test_trl_sends_nothing_and_leaves_the_model_as_our_sampler_needs_it(warmed, coin, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._start_telemetry_thread", pytest.fail)
    policy = load(f"{warmed}/model", 4)
    trainer = trainer_for(policy, coin, trainer="trl-mt-grpo", learning_rate=1e-2, **KEYS)
    before = weights_of(policy)
    assert [take_step(trainer, number).metrics["ratio_gap"] < 1e-4 for number in range(2)] == [
        True
    ] * 2
    assert not weights_of(policy).equal(before)
    assert not policy.model.training


@pytest.mark.parametrize("lora", [None, LoraConfig(r=4, target_modules="all-linear")])
def test_a_users_own_trainer_samples_from_its_current_weights(warmed, coin, tmp_path, lora):
    gaps = []

    class Watched(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            gap = batch["old_per_token_logps"] - batch["sampling_per_token_logps"]
            gaps.append((gap * batch["tool_mask"] * batch["completion_mask"]).abs().max().item())
            return batch

    steps = {"max_steps": 4, "num_iterations": 2, "logging_steps": 1, "save_strategy": "no"}
    config = GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        report_to="none",
        learning_rate=1e-3,
        temperature=0.8,
        **steps,
    )
    trainer = Watched(
        f"{warmed}/model", args=config, peft_config=lora, **for_trl(coin, max_turn_tokens=32)
    )
    before = torch.cat([p.detach().flatten() for p in trainer.model.parameters()])
    trainer.train()
    assert [gap < 1e-3 for gap in gaps] == [True] * 2
    assert 0 < trainer.state.log_history[0]["rewards/outcome/mean"] < 1
    assert not before.equal(torch.cat([p.flatten() for p in trainer.model.parameters()]))


def test_it_trains_on_one_gpu_of_several(warmed, coin, batch, monkeypatch):
    def config_on_two_gpus(**keys):
        with monkeypatch.context() as machine:
            machine.setattr(torch.cuda, "device_count", lambda: 2)
            config = GRPOConfig(**keys | {"use_cpu": False})
        assert config.n_gpu == 2
        return config

    def gradient():
        policy = load(f"{warmed}/model", precision="fp32")
        return gradient_of(algorithm_for(policy, trainer="trl-grpo", **KEYS), deepcopy(batch))

    on_one = gradient()
    monkeypatch.setattr(algorithms, "GRPOConfig", config_on_two_gpus)
    torch.testing.assert_close(gradient(), on_one)
