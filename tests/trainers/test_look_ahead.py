"""The default rule credits a turn with the rewards that follow it."""

from itertools import product
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import look_ahead_alone, scored
from tiny_models import load
from training import algorithm_for

from mtrl.trainers.credit.groups import Options

PLAIN = Options(scale=False)


def near(rows):
    return [pytest.approx(row, abs=1e-4) for row in rows]


def credit_of(policy, group, **keys):
    algorithm_for(policy, **keys).give_credit([group])
    return [[turn.advantage for turn in episode.turns] for episode in group]


@pytest.fixture(scope="module")
def policy(tiny):
    return load(tiny)


def test_a_turn_is_compared_with_those_of_episodes_that_were_paid_as_often():
    group = [scored(r, 0) for r in ([0.1, 0, 0], [0, 1, 0], [0, 1, 0.5], [0.1, 0])]
    expected = [[-0.7667, 0, -0.25], [0.4333, -0.5, -0.25], [1.1, 0.5, 0.5], [-0.7667, 0]]
    assert look_ahead_alone(group, PLAIN) == near(expected)


def test_a_turn_with_no_peer_in_its_group_finds_one_in_the_batch(policy):
    """The second turn only reports what the first has found, and so deserves no credit."""
    groups = [[scored([0.2, 0], 1), scored([0, 0], 0), scored([0, 0], 0)] for _ in range(2)]
    assert credit_of(policy, groups[0])[0] == pytest.approx([1.2, 1])
    algorithm_for(policy).give_credit(groups)
    assert [turn.advantage for turn in groups[0][0].turns] == pytest.approx([1.2, 0])

    for episode in groups[1]:
        episode.env = "another"
    algorithm_for(policy).give_credit(groups)
    assert [turn.advantage for turn in groups[0][0].turns] == pytest.approx([1.2, 1])


@given(st.integers(0, 4), st.integers(1, 4), st.floats(0.01, 0.9))
def test_by_default_a_large_reward_later_beats_a_small_one_now(policy, before, delay, small):
    hasty = [0] * before + [small] + [0] * delay
    patient = [0] * (before + delay) + [1]
    first, second = credit_of(policy, [scored(hasty, 0), scored(patient, 0)])
    assert (first[before], second[before]) == pytest.approx((small - 1, 1 - small))


def test_by_default_a_small_charge_stays_small_where_nothing_is_solved(policy):
    group = [scored([-0.1, 0], 0), scored([0, 0], 0)]
    assert credit_of(policy, group) == near([[-0.1, 0], [0.1, 0]])
    assert credit_of(policy, group, scale_rewards=True)[0][0] < -1


def test_the_papers_rule_is_there_by_name(policy):
    group = [scored([0.7, 0], 1.9), scored([0.2, 0], 0.4), scored([0.7, 0], 0.4), scored([0], 0.9)]
    expected = [[2.2567, 1.4140], [-1.2688, -0.7070], [0.1357, -0.7070], [-0.4490]]
    assert credit_of(policy, group, trainer="mt-grpo-paper") == near(expected)


def test_a_discount_and_a_turn_coefficient_weigh_what_follows():
    group = [scored([0.2, 0.4, 0], 1), scored([0], 0)]
    options = Options(scale=False, turn_coef=2, discount=0.5)
    assert look_ahead_alone(group, options)[0] == pytest.approx([0.4 + 0.5 * 1.3, 0.8 + 0.5, 1])


@pytest.mark.parametrize("size", [1, 3])
def test_equal_episodes_get_exact_zeros(size):
    for options in (PLAIN, Options()):
        assert look_ahead_alone([scored([0.1, 0.2], 0.3)] * size, options) == [[0, 0]] * size


@given(st.lists(st.sampled_from([0, 0.1, 1]), min_size=6, max_size=6), st.floats(0.1, 0.9))
def test_the_expected_gradient_of_every_state_is_the_true_one(rewards, p):
    """Two choices in a row, each of which is 1 with the chance p. Every group of 3 is counted."""
    paths = list(product((0, 1), repeat=2))
    paid = {(a, b): [rewards[a], rewards[2 + 2 * a + b]] for a, b in paths}
    chance = {path: prod(p if own else 1 - p for own in path) for path in paths}
    estimate, exact = (dict.fromkeys([(), (0,), (1,)], 0.0) for _ in range(2))
    for path, k in product(paths, (0, 1)):
        exact[path[:k]] += chance[path] * sum(paid[path]) * (path[k] - p)
    for group in product(paths, repeat=3):
        advantages = look_ahead_alone([scored(paid[path], 0) for path in group], PLAIN)[0]
        for k, advantage in enumerate(advantages):
            estimate[group[0][:k]] += prod(map(chance.get, group)) * advantage * (group[0][k] - p)
    assert estimate == pytest.approx(exact, abs=1e-7)
