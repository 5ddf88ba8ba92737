"""In a long episode, the rule with a horizon spares a turn most of the luck of distant ones."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import scored

from benchmarks import horizons
from benchmarks.credit_study.horizon import HORIZON, distant_luck, with_horizon
from mtrl.trainers.credit.groups import Options
from mtrl.trainers.credit.returns import look_ahead

PLAIN = Options(scale=False)
AMOUNTS = st.sampled_from([-0.1, 0, 0.1, 1])


def batches(longest):
    episodes = st.builds(scored, st.lists(AMOUNTS, min_size=1, max_size=longest), AMOUNTS)
    return st.lists(st.lists(episodes, min_size=1, max_size=4), min_size=1, max_size=3)


def flat(by_group):
    return [value for by_episode in by_group for by_turn in by_episode for value in by_turn]


def alone(group):
    return with_horizon([group], PLAIN)[0]


def pair(rewards, outcome=0):
    """An episode, and one as long that earned nothing."""
    return [scored(rewards, outcome), scored([0] * len(rewards), 0)]


@pytest.mark.parametrize(("count", "share"), [(1, 1), (2, 1), (4, 0.25), (10, 0.2)])
def test_the_more_distant_rewards_there_are_the_less_each_counts(count, share):
    group = pair([0] * HORIZON + [1] * count)
    assert alone(group)[0][0] == pytest.approx(share * count)


def test_the_rewards_within_the_horizon_count_in_full():
    assert alone(pair([0] + [1] * 10))[0][0] == pytest.approx(3 + 0.2 * 7)


def test_an_outcome_that_no_reward_predicts_reaches_every_turn_in_full():
    batch = [pair([0] * 7, 1), pair([0] + [1] * 10)]
    assert with_horizon(batch, PLAIN)[0][0] == pytest.approx([1] * 7)


def test_an_outcome_fades_with_the_rewards_that_predict_it_in_the_other_groups():
    """18 other episodes against a ridge of 2 put 0.9 of the outcome on the ten rewards."""
    batch = [pair([0] + [0.1] * 10 + [0], outcome=1) for _ in range(10)]
    assert with_horizon(batch, PLAIN)[0][0][0] == pytest.approx(0.1 + 3 * 0.19 + 0.2 * 7 * 0.19)
    assert distant_luck(batch, turn_coef=1)[0][0][-1] == pytest.approx(0.9 / 2)


def test_a_small_reward_that_spoils_many_distant_ones_is_charged_for_them():
    group = pair([0] * 20 + [0.1] * 10)
    group[1].turns[0].rewards["bait"] = 0.5
    assert alone(group)[1][0] == pytest.approx(0.5 - 1, abs=0.03)


@given(batches(HORIZON))
def test_short_episodes_get_exactly_the_advantages_of_mt_grpo(batch):
    assert with_horizon(batch, PLAIN) == look_ahead(batch, PLAIN)


@given(st.lists(st.tuples(st.integers(1, 12), AMOUNTS), min_size=2, max_size=4))
def test_a_cost_that_every_turn_pays_is_no_luck(played):
    group = [scored([-0.05] * length, outcome) for length, outcome in played]
    assert not any(flat(distant_luck([group, group[::-1]], turn_coef=1)))


@given(batches(12), st.sampled_from([0.01, 100]))
def test_the_unit_of_the_rewards_does_not_matter(batch, unit):
    def in_unit(episode):
        return scored([unit * turn.reward for turn in episode.turns], unit * episode.outcome_reward)

    expected = unit * np.array(flat(with_horizon(batch, PLAIN)))
    given_credit = flat(with_horizon([list(map(in_unit, group)) for group in batch], PLAIN))
    assert given_credit == pytest.approx(expected, abs=1e-4 * unit)


@given(batches(12))
def test_a_batch_without_turn_rewards_has_no_luck(batch):
    for turn in (turn for group in batch for episode in group for turn in episode.turns):
        turn.rewards = {}
    assert not any(flat(distant_luck(batch, turn_coef=1)))


def test_a_ratio_has_students_interval_on_its_logarithms():
    assert horizons.ratio([1, 1, 1], [1, 2, 4]) == "0.50 [0.09, 2.80]"


def test_the_sweep_stops_a_run_at_its_threshold_and_keeps_it(tiny, tmp_path, monkeypatch, capsys):
    keys = {"model": str(tiny), "steps": 4, "tasks_per_step": 2, "max_turn_tokens": 16}
    task = horizons.Task("Toy", "mtrl/search-qa", "success", threshold=0, keys=keys)
    monkeypatch.setattr(horizons, "TASKS", {"toy": task})
    for _ in range(2):
        horizons.main(tmp_path, ["toy"], horizons.TRAINERS[-1:], seeds=1)
    _, first, _, second = capsys.readouterr().out.splitlines()
    run = json.loads((tmp_path / "toy-Horizon-0.json").read_text(encoding="utf-8"))
    assert (len(run["scores"]), run["reached"], first) == (task.window, True, second)
    assert (tmp_path / "horizons.png").read_bytes().startswith(b"\x89PNG")
