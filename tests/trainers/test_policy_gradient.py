"""The options of RL, against worked numbers."""

from math import log

import pytest
import torch
from scripted import scored
from tiny_models import load
from training import (
    algorithm_for,
    episode_of,
    gradient_of,
    learn,
    logprobs_of,
    weights_of,
)

from mtrl.trainers.losses import k3


def near(values):
    return pytest.approx(values, abs=1e-4)


def paper():
    return [scored([0.7, 0], 1.9), scored([0.2, 0], 0.4), scored([0.7, 0], 0.4), scored([0], 0.9)]


@pytest.fixture(scope="module")
def policy(tiny):
    return load(tiny)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"trainer": "grpo"}, [1.4140, -0.7070, -0.7070, 0]),
        ({"trainer": "grpo-merged"}, [1.4594, -0.7858, -0.2245, -0.4490]),
        ({"trainer": "grpo-merged", "scale_rewards": False}, [1.3, -0.7, -0.2, -0.4]),
        (
            {"trainer": "grpo-merged", "scale_rewards": False, "leave_one_out": True},
            [1.7333, -0.9333, -0.2667, -0.5333],
        ),
    ],
)
def test_an_episodes_advantage_goes_to_all_its_turns(policy, keys, expected):
    advantages = algorithm_for(policy, **keys).credit(paper())
    assert advantages == [near([a] * n) for a, n in zip(expected, [2, 2, 2, 1], strict=True)]


def test_the_discount_fades_the_outcome_but_not_a_turns_own_reward(policy):
    group = [scored([0.4, 0, 0], 2), scored([0, 0], 0)]
    keys = {"discount": 0.9, "scale_rewards": False}
    by_outcome = algorithm_for(policy, trainer="grpo", **keys).credit(group)
    assert by_outcome == [near([0.81, 0.9, 1]), near([-0.9, -1])]
    by_turn = algorithm_for(policy, trainer="mt-grpo-paper", **keys).credit(group)
    assert by_turn == [near([1.01, 0.9, 1]), near([-1.1, -1])]


@pytest.mark.parametrize(
    ("clip_high", "losses"), [(None, [-0.0167, 0.2, 0.125]), (0.28, [-0.0367, 0.184, 0.115])]
)
@pytest.mark.parametrize(
    ("column", "normalise"), list(enumerate(["sequence", "token", "constant"]))
)
def test_clipping_and_the_three_means(tiny, coin, clip_high, losses, column, normalise):
    policy = load(tiny)
    batch = [episode_of(policy, [7, 8], 2), episode_of(policy, [9, 10, 11], 0)]
    for episode, ratios in zip(batch, ([1.5, 1], [0.5, 1.1, 1.3]), strict=True):
        [turn] = episode.turns
        turn.logprobs = [now - log(r) for now, r in zip(turn.logprobs, ratios, strict=True)]
    keys = {"clip_high": clip_high, "normalise": normalise, "max_episode_tokens": 4}
    trainer = algorithm_for(policy, trainer="grpo", scale_rewards=False, **keys)
    assert learn(trainer, batch)["loss"] == near(losses[column])


def test_k3():
    half, quarter = torch.tensor([0.5]).log(), torch.tensor([0.25]).log()
    assert k3(half, quarter).item() == near(0.1931)
    assert k3(torch.tensor([-200.0]), half).isfinite()


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_reference_is_the_warmed_up_policy_and_pulls_back(tiny, lora_rank):
    policy = load(tiny, lora_rank)
    with torch.no_grad():  # as a warm-up would, and so the adapter is no longer neutral
        for weights in policy.trainable.values():
            weights += 0.02 * torch.arange(weights.numel()).sin().view_as(weights)
    trainer = algorithm_for(policy, kl_coef=0.5, learning_rate=3e-3)

    def batch(reward):
        return [episode_of(policy, [7, 8], reward), episode_of(policy, [9, 10], 0)]

    at_start = torch.tensor(logprobs_of(policy, [7, 8]) + logprobs_of(policy, [9, 10]))
    assert learn(trainer, batch(1))["kl_to_reference"] == pytest.approx(0, abs=1e-9)
    gap = at_start - torch.tensor(logprobs_of(policy, [7, 8]) + logprobs_of(policy, [9, 10]))
    kl = (gap.exp() - gap - 1).mean().item()
    assert kl > 1e-4

    trainer.learner.optimizer.state.clear()
    trainer.config = trainer.config.model_copy(update={"learning_rate": 5e-4})
    first, second = learn(trainer, batch(0)), learn(trainer, batch(0))  # no advantage is left
    assert (first["kl_to_reference"], first["loss"]) == pytest.approx((kl, 0.5 * kl), rel=1e-2)
    assert second["kl_to_reference"] < kl


def test_two_passes_are_two_updates_against_the_same_samples(tiny):
    def after(passes, times):
        policy = load(tiny)
        batch = [episode_of(policy, [7, 8], 1), episode_of(policy, [9, 10], 0)]
        trainer = algorithm_for(policy, passes=passes, learning_rate=1e-2, max_kl=1000)
        return [learn(trainer, batch) for _ in range(times)][-1], weights_of(policy)

    (metrics, two_passes), (_, twice), (once_metrics, once) = after(2, 1), after(1, 2), after(1, 1)
    assert two_passes.equal(twice)
    assert not two_passes.equal(once)
    assert (metrics["clipped"], once_metrics["clipped"]) == (0.5, 0)


def test_a_gradient_does_not_depend_on_the_micro_batches(tiny):
    def gradient(micro_batch_tokens):
        policy = load(tiny)
        batch = [episode_of(policy, [7, 8], 1), episode_of(policy, [9, 10, 11], 0)]
        keys = {"normalise": "sequence", "kl_coef": 0.1, "micro_batch_tokens": micro_batch_tokens}
        return gradient_of(algorithm_for(policy, **keys), batch)

    torch.testing.assert_close(gradient(1), gradient(100))
