"""The exact values behind the study of credit rules."""

from itertools import product
from math import prod

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.credit_study import long, roads
from benchmarks.credit_study.world import SKILL, Truth, chances


def test_true_advantages_agree_with_sampled_returns():
    env = gym.make("mtrl/search-qa", hops=3).unwrapped
    truth, rng = Truth.of(env, 0), np.random.default_rng(0)
    env.reset(options={"task": 0})
    first = env.demonstrate()
    page = env.step(first)[0][-1]["content"]
    right, snapshot, policy = env.demonstrate(), env.snapshot(), truth.policy[first,]
    wrong = next(action for action in policy if action != right and "search" in action)
    assert policy == chances(env.tasks[0], page)
    assert (policy[right], sum(policy.values())) == pytest.approx((SKILL + (1 - SKILL) / 6, 1))

    def sampled_return(action):
        env.restore(snapshot)
        total = 0
        while True:
            messages, reward, terminated, truncated, _ = env.step(action)
            total += reward
            if terminated or truncated:
                return total
            choices = chances(env.tasks[0], messages[-1]["content"])
            action = str(rng.choice(list(choices), p=list(choices.values())))

    means = [np.mean([sampled_return(action) for _ in range(600)]) for action in (right, wrong)]
    advantages = truth.advantages[first,]
    assert means[0] - means[1] == pytest.approx(
        (advantages[right] - advantages[wrong])[0], abs=0.08
    )


@pytest.mark.parametrize("name", roads.worlds(8))
def test_a_roads_true_gradient_is_the_sum_over_all_its_episodes(name):
    world, rng = roads.worlds(8)[name], np.random.default_rng(0)
    chance, summed = rng.uniform(0.2, 0.9, 8), np.zeros(8)
    for acts in product((0, 1), repeat=8):
        probability = prod(np.where(acts, chance, 1 - chance))
        summed += probability * roads.play(world, acts, rng).reward * (acts - chance)
    assert roads.true_gradient(world, chance.tolist()) == pytest.approx(summed)


@pytest.mark.parametrize("name", ["key", "bait", "disguised bait", "bait, locks"])
def test_the_default_counts_what_comes_late_and_a_discount_does_not(name):
    trial = long.Trial(roads.worlds(16)[name], batches=60, seed=1)
    (_, share), (_, hasty) = (trial.measure(long.RULES[r]) for r in ("mt-grpo", "discount 0.7"))
    assert hasty < 0.2 < 0.7 < share < 1.3


def test_the_long_study_prints_a_row_for_each_world(capsys):
    long.main(turns=[8], batches=2)
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(roads.worlds(8))
