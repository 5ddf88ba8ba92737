"""GAE, the critic, and how PPO joins them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import load
from training import algorithm_for, logprobs_of, weights_of

from mtrl.models.policy import Critic
from mtrl.rows import Row
from mtrl.trainers.credit.gae import gae, step_rewards
from mtrl.trainers.losses import clipped_value_loss
from mtrl.types import Episode, Turn


def near(values):
    return pytest.approx(values, abs=1e-4)


def turn(prompt_ids, ids, reward=0.0, **fields):
    return Turn(prompt_ids, ids, [0.0] * len(ids), rewards={"t": reward}, **fields)


def credited(policy, episode, value_before, **keys):
    """The critic's targets less its values, and the whitened advantages. Values are scripted."""
    trainer, trained = algorithm_for(policy, **keys), []
    trainer._critic_learner.measure = lambda rows: [
        [value_before[row.ids[position - 1]] for position in row.positions] for row in rows
    ]
    trainer._train_critic = lambda by_group: trained.extend(by_group[0]) or {}
    trainer.give_credit([[episode]])
    raw = [t - v for row in trained for t, v in zip(row.targets, row.old_values, strict=True)]
    return raw, [a for t in episode.turns for a in t.token_advantages or [t.advantage] * len(t.ids)]


@pytest.fixture(scope="module")
def policy(tiny):
    return load(tiny)


WORKED = [
    ({}, False, [0.8, 0.7, 0.6, 0.2], [0.8, 0.6, 0.2]),
    (
        {"discount": 0.9, "gae_lambda": 0.8},
        False,
        [0.3237, 0.3941, 0.464, 0.2],
        [0.4941, 0.464, 0.2],
    ),
    (
        {"discount": 0.9, "gae_lambda": 0.8},
        True,
        [0.4917, 0.6274, 0.788, 0.65],
        [0.7274, 0.788, 0.65],
    ),
]


@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize(("keys", "truncated", "by_token", "by_turn"), WORKED)
def test_the_worked_examples(policy, keys, truncated, by_token, by_turn, rewritten):
    values = {1: 0.5, 2: 0.6, 3: 9, 4: 9, 5: 0.4, 6: 0.8, 7: 9, 8: 0.5}
    last = Turn([4, 8], new_context=rewritten) if truncated else None

    turns = [turn([1], [2, 3], 0.3), turn([4, 5], [6, 7], 1, new_context=rewritten)]
    episode = Episode("task", 0, turns=turns, next_turn=last)
    raw, whitened = credited(policy, episode, values, trainer="mt-ppo", **keys)
    assert raw == near(by_token)
    assert whitened == near(list((raw - np.mean(raw)) / np.std(raw)))

    turns = [turn([1], [2, 3], 0.3), turn([4, 5], [7]), turn([6], [7], 1, new_context=rewritten)]
    episode = Episode("task", 0, turns=turns, next_turn=last)
    assert credited(policy, episode, values, trainer="mt-ppo", gae="turn", **keys)[0] == near(
        by_turn
    )


def test_credit_steps_over_observations(policy):
    episode = Episode("t", 0, turns=[turn([1], [2], 5), turn([3, 4], [1, 2], 5)], outcome={"o": 1})
    values = {1: 0, 2: 50, 3: 50, 4: 0}
    assert credited(policy, episode, values, trainer="ppo", discount=0.5)[0] == [0.25, 0.5, 1]


def test_a_truncated_episode_ends_on_the_critics_value_or_on_its_outcome(policy):
    def first(**keys):
        episode = Episode("t", 0, turns=[turn([1], [2])], outcome={"o": -1}, next_turn=Turn([3, 4]))
        return credited(policy, episode, {1: 0, 3: 0.25, 4: 0.75}, trainer="ppo", **keys)[0]

    assert (first(), first(bootstrap=False), first(max_context_tokens=3)) == ([0.75], [-1], [0.25])


def test_a_reward_sits_on_its_turns_last_token():
    episode = Episode("t", 0, turns=[turn([1], [2, 3], 0.2), turn([4], [5, 6])], outcome={"o": 1})
    assert step_rewards(episode, True, True, True) == [0, 0.2, 0, 1]


@given(st.lists(st.tuples(st.floats(-2, 2), st.floats(-2, 2)), min_size=1), st.floats(0.1, 1))
def test_lambda_one_is_the_return_less_the_value(steps, discount):
    rewards, values = zip(*steps, strict=True)
    returns = [sum(r * discount**n for n, r in enumerate(rewards[k:])) for k in range(len(steps))]
    assert gae(rewards, values, 0, discount, 1) == near(list(np.subtract(returns, values)))


def test_the_value_loss_takes_the_larger_error():
    values, old, targets = torch.tensor([[1.0, 1.0, 0.1], [0, 0, 0], [1, 0, 1]])
    assert clipped_value_loss(values, old, targets, 0.2).tolist() == near([0.32, 0.5, 0.405])


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_critic_learns_values_and_leaves_the_policy_alone(tiny, lora_rank):
    policy = load(tiny, lora_rank)
    before, logprobs = weights_of(policy), logprobs_of(policy, [7, 8])
    trainer = algorithm_for(policy, trainer="ppo", critic_learning_rate=5e-3)
    for _ in range(40):
        group = [Episode("t", 0, turns=[turn([5, n], [9])], outcome={"o": n - 6}) for n in (6, 7)]
        metrics = trainer.give_credit([group])
    assert metrics["value_explained"] > 0.9
    assert metrics["value_loss"] < 0.02
    assert weights_of(policy).equal(before)
    assert logprobs_of(policy, [7, 8]) == logprobs
    assert any(not trainer._critic.trainable[n].equal(w) for n, w in policy.trainable.items())


def test_the_tree_gives_the_flat_values_and_their_gradients(tiny):
    rows = [Row([5, 6, 7, 8], [2, 3]), Row([5, 6, 9, 10, 11], [2, 4])]

    def values_and_gradient(prefix_tree):
        critic = Critic(load(tiny, prefix_tree=prefix_tree))
        critic.trainable["value_head.weight"].data.copy_(torch.linspace(-1, 1, 32))
        values = torch.cat([values for _, values, _ in critic.outputs(rows, 1, 100)])
        values.square().sum().backward()
        return values, [w.grad for w in critic.trainable.values() if w.grad is not None]

    torch.testing.assert_close(
        values_and_gradient(True), values_and_gradient(False), atol=1e-4, rtol=1e-4
    )
