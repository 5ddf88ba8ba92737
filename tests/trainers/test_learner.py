"""Losses, optimiser steps, and that the trainers learn."""

from types import SimpleNamespace

import pytest
import torch
from tiny_models import load, save_model
from training import (
    algorithm_for,
    episode_of,
    learn,
    logprobs_of,
    take_step,
    trainer_for,
    weights_of,
)

import mtrl
from mtrl.config.commands import TrainConfig
from mtrl.rows import Row, rows_of
from mtrl.trainers.learner import Learner, WeightAverage
from mtrl.trainers.losses import clipped_policy_loss, importance_ratio
from mtrl.types import Episode, Turn


def negative(_, logprobs):
    return -logprobs


def test_the_worked_example_of_the_clipped_loss():
    ratio, advantages = torch.tensor([[1.5, 1, 0.5, 1.1, 1.3], [1, 1, -1, -1, -1]])
    losses = clipped_policy_loss(ratio, advantages, 0.2)
    assert losses.tolist() == pytest.approx([-1.2, -1, 0.8, 1.1, 1.3])


def test_a_huge_log_ratio_gives_finite_gradients():
    logprobs = torch.zeros(3, requires_grad=True)
    ratio = importance_ratio(logprobs, torch.full([3], -200.0))
    loss = clipped_policy_loss(ratio, torch.tensor([1.0, 0, -1]), 0.2).sum()
    loss.backward()
    assert loss.isfinite()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize("micro_batch_tokens", [1, 100])
def test_the_token_mean_covers_the_whole_step(tiny, micro_batch_tokens):
    def losses(rows, logprobs):
        values = [value for row in rows for value in row.advantages]
        return logprobs * 0 + logprobs.new_tensor(values)

    rows = [Row([5, 6], [1], [4]), Row([7, 8, 9, 10], [1, 2, 3], [0, 0, 0])]
    learner = Learner(load(tiny), TrainConfig(micro_batch_tokens=micro_batch_tokens))
    assert learner.backward(rows, losses, tokens=4).loss == 1


def test_a_gradient_that_is_not_finite_changes_nothing(tiny):
    policy = load(tiny)
    before, learner = weights_of(policy), Learner(policy, TrainConfig())
    assert learner.update([Row([5, 6], [1])], lambda _, p: p * torch.inf, 1, 0.1).skipped
    assert weights_of(policy).equal(before)
    assert not learner.update([Row([5, 6], [1])], negative, 1, 0.1).skipped


def test_small_updates_are_not_rounded_away_under_bf16(tiny):
    policy = load(tiny, precision="bf16")
    learner = Learner(policy, TrainConfig())
    for _ in range(100):
        learner.update([Row([5, 6], [1])], negative, 1, 1e-6)
    assert (policy.model.model.norm.weight - 1).abs().max() > 5e-5


def test_the_average_leans_on_late_steps():
    weights = {"w": torch.zeros(1)}
    average = WeightAverage(SimpleNamespace(trainable=weights))
    for step, value in enumerate([21, 0, 42], 1):
        weights["w"].fill_(value)
        average.add(step)
    average.apply()
    assert weights["w"].item() == pytest.approx((1 * 21 + 5 * 0 + 15 * 42) / 21)


def test_a_loss_of_zero_still_favours_the_winner(tiny):
    policy = load(tiny)
    winner, loser = episode_of(policy, [7, 8], 1), episode_of(policy, [9, 10], 0)
    metrics = learn(algorithm_for(policy, learning_rate=1e-3), [winner, loser])
    assert metrics["loss"] == pytest.approx(0, abs=1e-5)
    assert sum(logprobs_of(policy, [7, 8])) > sum(winner.turns[0].logprobs)
    assert sum(logprobs_of(policy, [9, 10])) < sum(loser.turns[0].logprobs)


def test_the_entropy_bonus_pays_each_token_its_surprise(tiny):
    policy = load(tiny)
    batch = [episode_of(policy, [7, 8], 1), episode_of(policy, [9, 10], 0)]
    mean_logprob = sum(sum(episode.turns[0].logprobs) for episode in batch) / 4
    loss = learn(algorithm_for(policy, entropy_bonus=0.1), batch)["loss"]
    assert loss == pytest.approx(0.1 * mean_logprob, abs=1e-5)


def test_an_excluded_episode_changes_no_gradient(tiny):
    def norm(with_excluded):
        policy = load(tiny)
        batch = [episode_of(policy, [7, 8], 1), episode_of(policy, [9, 10], 0)]
        excluded = [episode_of(policy, [7, 9], 0, failure="down"), episode_of(policy, [8, 9], 0)]
        excluded[1].turns[0].invalid = True
        trainer = algorithm_for(policy, skip_invalid_episodes=True)
        return learn(trainer, batch + excluded * with_excluded)["grad_norm"]

    assert norm(with_excluded=True) == norm(with_excluded=False) > 0


def test_a_batch_with_no_advantage_is_not_computed(tiny):
    policy = load(tiny)
    before = weights_of(policy)
    batch = [episode_of(policy, [7, 8], 1), episode_of(policy, [9, 10], 1)]
    batch[0].turns[0].logprobs[1] += 0.1  # a disagreement shows all the same
    metrics = learn(algorithm_for(policy), batch)
    assert (metrics["trained_tokens"], metrics["ratio_gap"]) == (0, pytest.approx(0.0952, abs=1e-4))
    assert weights_of(policy).equal(before)


def test_a_row_ends_with_its_last_turn_that_has_an_advantage():
    turns = [Turn([1], [n], [-1.0], advantage=a) for n, a in ((2, 0.0), (3, 0.5), (4, 0.0))]
    assert rows_of([Episode("task", 0, turns=turns)]) == [
        Row([1, 2, 1, 3], [3], [0.5], [-1.0], [0])
    ]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_sampler_and_trainer_agree_through_turns_and_updates(warmed, coin, lora_rank):
    policy = load(f"{warmed}/model", lora_rank)
    trainer = trainer_for(policy, coin, temperature=0.8, learning_rate=1e-3, tasks_per_step=3)
    for number in range(3):
        result = take_step(trainer, number)
        assert result.metrics["turns"] >= 1.5
        assert result.metrics["ratio_gap"] < 1e-4


def test_dropout_in_a_checkpoint_parts_neither(tmp_path):
    policy = load(save_model(tmp_path, attention_dropout=0.5, initializer_range=0.3))
    assert logprobs_of(policy, [7, 8]) == logprobs_of(policy, [7, 8])


def test_a_group_shares_its_task_but_not_its_samples(warmed, coin):
    def tokens(parallel):
        keys = {"tasks_per_step": 2, "group_size": 32, "parallel_episodes": parallel}
        episodes = trainer_for(load(f"{warmed}/model"), coin, **keys).collector.batch(0).episodes
        assert len({(episode.group, episode.task_id) for episode in episodes}) == 2
        return [tuple(token for turn in e.turns for token in turn.ids) for e in episodes]

    assert len(set(tokens(64)[:32])) > 1
    assert tokens(64) == tokens(11)


def test_sft_teaches_the_format(warmed, coin):
    scores = mtrl.evaluate(coin, model=warmed, temperature=1, split="all")
    assert scores["tool_use"] > 0.7
    assert 0.1 < scores["success"] < 0.8
