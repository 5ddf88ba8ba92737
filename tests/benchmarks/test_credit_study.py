"""The exact values behind the study of credit rules."""

import gymnasium as gym
import numpy as np
import pytest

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
