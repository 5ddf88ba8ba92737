"""On a toy whose true gradient is known, trees give it on average."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product
from random import Random

import numpy as np
import pytest
from scripted import scored

from mtrl.rollouts.branching import trunk_count, unbiased_branches
from mtrl.rollouts.episode_request import EpisodeRequest
from mtrl.rows import rows_of
from mtrl.runs.folder import read_config
from mtrl.trainers.credit.branches import against_siblings, weigh_turns
from mtrl.trainers.credit.groups import Options
from mtrl.types import Episode, Turn

TURNS, GROUP_SIZE, TREES = 3, 9, 2500
CENTRED = Options(scale=False)


def has_ended(actions):
    """The length depends on the actions, which is what makes a careless tree biased."""
    return len(actions) == TURNS or actions == (0, 0)


def outcome(actions):
    return sum(actions) + 0.5 * (actions[0] == actions[-1])


@cache
def value(actions):
    if has_ended(actions):
        return outcome(actions)
    return (value((*actions, 0)) + value((*actions, 1))) / 2


def finish(rng, member, past=(), trunk=None):
    actions = past
    while not has_ended(actions):
        actions += (rng.randrange(2),)
    turns = [Turn([9], [action], copied=k < len(past)) for k, action in enumerate(actions)]
    outcomes = {"o": outcome(actions)}
    return Episode("t", 0, turns=turns, outcome=outcomes, member=member, trunk=trunk), actions


def gradient_over_the_truth():
    """For each state, of the logit of action 1, under a policy that tosses a coin."""
    rng, summed = Random(0), Counter()
    for tree in range(TREES):
        seed = np.random.SeedSequence(tree)
        starts = [EpisodeRequest(None, 0, 0, member, 0, seed) for member in range(GROUP_SIZE)]
        count = trunk_count(GROUP_SIZE)
        played = [finish(rng, member) for member in range(count)]
        snapshots = [[(own[:k], e.member) for k in range(1, len(own))] for e, own in played]
        branches = unbiased_branches(starts[count:], snapshots)
        played += [finish(rng, start.member, *start.snapshot or ()) for start in branches]
        group = [episode for episode, _ in played]
        weigh_turns(group, GROUP_SIZE)
        advantages = against_siblings(group, CENTRED)
        for (episode, actions), own in zip(played, advantages, strict=True):
            for k, turn in enumerate(episode.turns):
                summed[actions[:k]] += turn.weight * own[k] * (actions[k] - 0.5)
    states = [s for k in range(TURNS) for s in product((0, 1), repeat=k) if not has_ended(s)]
    true = {s: 0.5 ** len(s) * (value((*s, 1)) - value((*s, 0))) / 4 for s in states}
    return [summed[state] / TREES / GROUP_SIZE / true[state] for state in states]


def test_every_state_gets_its_true_gradient():
    assert gradient_over_the_truth() == [pytest.approx(1, abs=0.15)] * 6


def test_a_stored_config_that_names_the_removed_setting_opens(tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "version: 2\nbranching: true\nunbiased_branching: false"
    )
    assert read_config(path) == {"branching": True}


def worked_tree():
    trunk, other = scored([0.5, 0, 0], 0, member=0), scored([0, 0], 0.2, member=1)
    branch = scored([0.5, 0.25, 0], 1, member=2, trunk=0)
    branch.turns[0] = replace(branch.turns[0], copied=True)
    return [trunk, other, branch]


def test_a_lone_turn_takes_over_its_parents_baseline():
    # The trunk's first turn has Q = 0.5 + mean(0, 1.25), and the other trunk's has 0.2.
    expected = [[0.925, -1.25, -1.25], [-0.925, -0.925], [0, 1.25, 1.25]]
    assert against_siblings(worked_tree(), CENTRED) == [pytest.approx(own) for own in expected]


def test_siblings_share_their_parents_weight_and_the_loss_uses_it():
    weigh_turns(group := worked_tree(), group_size=4)
    assert [[turn.weight for turn in e.turns] for e in group] == [[2, 1, 1], [2, 2], [1, 1, 1]]
    for turn in group[0].turns:
        turn.advantage = 3
    assert rows_of(group[:1])[0].advantages == [6, 3, 3]


def test_a_branch_whose_trunk_was_left_out_is_compared_as_a_trunk():
    _, *rest = worked_tree()
    assert against_siblings(rest, CENTRED)[0] == pytest.approx([-1.55, -1.55])
