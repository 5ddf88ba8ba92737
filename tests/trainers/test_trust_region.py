"""A step moves the policy no further than max_kl, whatever the learning rate."""

from unittest.mock import Mock

import pytest
import torch
from tiny_models import load
from training import algorithm_for, episode_of, learn, log_of, logprobs_of, weights_of

import mtrl
from mtrl.rows import Row
from mtrl.trainers.trust_region import choices_in, estimated_kl

TURNS = [7, 8, 9], [10, 11, 12]


def step(policy, algorithm):
    """Its metrics, and how far the policy moved, measured apart from the trainer."""
    episodes = [episode_of(policy, ids, n) for n, ids in enumerate(TURNS)]
    metrics = learn(algorithm, episodes)
    before = torch.tensor([episode.turns[0].logprobs for episode in episodes])
    after = torch.tensor([logprobs_of(policy, ids) for ids in TURNS])
    return metrics, ((after - before) ** 2 / 2).mean().item()


@pytest.mark.parametrize("trainer", ["mt-grpo", "ppo"])
@pytest.mark.parametrize("rate", [0.01, 1, 100])
def test_a_step_that_goes_too_far_is_shortened_and_so_are_later_ones(tiny, trainer, rate):
    policy = load(tiny)
    algorithm = algorithm_for(
        policy, trainer=trainer, learning_rate=rate, max_kl=0.01, critic_learning_rate=1e-4
    )
    metrics, moved = step(policy, algorithm)
    assert 0.0005 < moved <= 0.01 and metrics["step_kl"] == pytest.approx(moved, rel=1e-2)
    assert metrics["step_kept"] < 1 and algorithm.learning_rate < 0.01
    assert step(policy, algorithm)[1] <= 0.01


def test_a_step_within_the_limit_is_left_alone_and_the_rate_stays(tiny):
    ends = []
    for max_kl in (0.04, 1e9):
        policy = load(tiny)
        algorithm = algorithm_for(policy, learning_rate=1e-5, max_kl=max_kl)
        assert step(policy, algorithm)[0]["step_kept"] == 1 and algorithm.learning_rate == 1e-5
        ends.append(weights_of(policy))
    assert ends[0].equal(ends[1])


@pytest.mark.parametrize(("rate", "is_measured"), [(1e-6, False), (0.1, True)])
def test_only_a_step_that_may_be_too_long_takes_another_pass(tiny, rate, is_measured):
    policy = load(tiny)
    algorithm = algorithm_for(policy, learning_rate=rate, updates_per_step=4)
    algorithm.trust_region.is_calibrated = True
    measure = algorithm.learner.measure = Mock(wraps=algorithm.learner.measure)
    episodes = [episode_of(policy, [7 + n, *range(20, 50)], n % 2, n // 2) for n in range(8)]
    metrics = learn(algorithm, episodes)
    assert (measure.called, metrics["step_kept"] < 1) == (is_measured, is_measured)
    assert 0 < metrics["step_kl"] <= 0.04


def test_a_step_a_little_over_the_limit_is_measured_only_once(tiny):
    policy = load(tiny)
    _, whole = step(policy, algorithm_for(policy, learning_rate=1e-3, max_kl=1e9))
    policy = load(tiny)
    algorithm = algorithm_for(policy, learning_rate=1e-3, max_kl=whole / 1.5)
    measure = algorithm.learner.measure = Mock(wraps=algorithm.learner.measure)
    metrics, moved = step(policy, algorithm)
    assert measure.call_count == 1 and metrics["step_kept"] == pytest.approx(3**-0.5, rel=1e-2)
    assert moved <= whole / 1.5 and metrics["step_kl"] == pytest.approx(moved, rel=0.2)


def test_the_estimate_scales_what_the_updates_saw_up_to_the_whole_step():
    def seen(tokens):
        """Each of four updates moves every log-prob by 0.05."""
        return [(torch.full([tokens], 0.05 * n).exp(), tokens) for n in range(4)]

    assert estimated_kl(seen(50)) == pytest.approx(4 * 0.2**2 / 2, rel=1e-4)
    assert estimated_kl(seen(30)) is estimated_kl(seen(500)[:1]) is None


@pytest.mark.parametrize("moved", [0, 0.02, 0.05])
def test_the_estimate_does_not_take_rounding_for_movement(moved):
    """Here rounding alone has a KL of 0.002, which the estimate would multiply by 14."""
    noise = 0.063 * torch.randn(4, 5000, generator=torch.Generator().manual_seed(0))
    seen = [((moved * n + noise[n]).exp(), 5000) for n in range(4)]
    assert estimated_kl(seen) == pytest.approx(4 * (4 * moved) ** 2 / 2, abs=0.004)


@pytest.mark.parametrize("updates", [1, 2])
def test_a_sampler_that_rounds_differently_does_not_lower_the_rate(tiny, updates):
    policy, rng = load(tiny), torch.Generator().manual_seed(0)
    algorithm = algorithm_for(policy, learning_rate=1e-6, updates_per_step=updates)
    spread = 0.25 if updates == 1 else 0.07
    for _ in range(3):
        episodes = [episode_of(policy, [7 + n, *range(20, 80)], n % 2, n // 2) for n in range(8)]
        for turn in (episode.turns[0] for episode in episodes):
            noise = spread * torch.randn(len(turn.ids), generator=rng)
            turn.logprobs = (torch.tensor(turn.logprobs) + noise).tolist()
        assert learn(algorithm, episodes)["step_kept"] == 1
    assert algorithm.learning_rate == 1e-6


def test_every_rank_discounts_the_forced_tokens_of_all_ranks():
    own, other = Row([1, 2, 3], [1, 2], masks=[7, None]), Row([1, 2, 3, 4], [1, 2, 3])
    assert choices_in([own, other], Mock(gather=lambda forced: [forced, 2])) == 2


def test_a_rate_that_was_lowered_comes_back_while_steps_are_short(tiny):
    policy = load(tiny)
    algorithm = algorithm_for(policy, learning_rate=1e-5)
    algorithm.trust_region.rate_factor = 0.3
    rates = [step(policy, algorithm)[0]["learning_rate"] for _ in range(4)]
    assert rates == pytest.approx([3e-6, 6e-6, 1e-5, 1e-5])


def test_a_step_that_cannot_be_mended_is_undone(tiny):
    policy = load(tiny)
    before = weights_of(policy)
    metrics, moved = step(policy, algorithm_for(policy, max_kl=1e-30, learning_rate=1e4))
    assert (metrics["step_kept"], moved) == (0, 0) and weights_of(policy).equal(before)


def test_a_run_with_a_wild_rate_still_learns(warmed, coin, tmp_path):
    keys = {"warmup": 0, "lora_rank": 0, "tasks_per_step": 4, "max_turn_tokens": 32}
    result = mtrl.train(coin, model=warmed, out=tmp_path, steps=12, learning_rate=0.1, **keys)
    steps = log_of(tmp_path, "metrics.jsonl", "train")
    assert "fallback" not in result and result["scores"]["final"]["success"] >= 0.9
    assert steps[0]["success"] < 0.8 and max(own.get("step_kl", 0) for own in steps) <= 0.04
