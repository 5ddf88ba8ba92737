import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import scored

from mtrl.evaluation.scores import paired_gain
from mtrl.evaluation.stats import bootstrap_interval, wilson_interval
from mtrl.rollouts.tasks import Order
from mtrl.trainers.credit.groups import Options, scored_groups, standardise, two_turn_rule
from mtrl.training.health import batch_metrics

CENTRED = Options(scale=False)
PAPER = [scored([0.7, 0], 1.9), scored([0.2, 0], 0.4), scored([0.7, 0], 0.4), scored([0], 0.9)]


def near(values):
    return pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize(
    ("coef", "first_turns"),
    [(1, [2.2567, -1.2688, 0.1357, -0.4490]), (0.5, [1.8354, -0.9879, -0.2857, -0.4490])],
)
def test_two_turns_give_the_papers_advantages(coef, first_turns):
    advantages = two_turn_rule(PAPER, Options(turn_coef=coef))
    assert [turns[0] for turns in advantages] == near(first_turns)
    assert [turns[1] for turns in advantages[:3]] == near([1.4140, -0.7070, -0.7070])


def test_a_later_turn_gets_its_own_credit():
    group = [scored([0.2, 0.4, 0], 0), scored([0.2, 0, 0], 0)]
    assert two_turn_rule(group, CENTRED) == [near([0, 0.2, 0]), near([0, -0.2, 0])]


def test_a_long_episode_counts_once_in_the_baseline():
    assert two_turn_rule([scored([0, 0, 0], 1), scored([0], 0)], CENTRED) == [[0.5] * 3, [-0.5]]


@pytest.mark.parametrize("rewards", [[1, 1, 1, 1], [0.1 + 0.2, 0.3], [5]])
def test_no_spread_gives_exact_zeros(rewards):
    assert standardise(rewards) == [0] * len(rewards)


def test_groups_follow_the_task_and_not_the_row():
    batch = [scored([0], 5, 1), scored([0], 1, 0), scored([0], 5, 1), scored([0], 0, 0)]
    advantages = [two_turn_rule(group, CENTRED) for group in scored_groups(batch)]
    assert advantages == [[[0.5], [-0.5]], [[0], [0]]]


def test_a_failed_episode_is_left_out_and_counted():
    batch = [scored([0], 1), scored([0], 0, failure="down"), scored([0], 0), scored([0], 1)]
    [group] = scored_groups(batch)
    assert [turns[0] for turns in two_turn_rule(group, CENTRED)] == near([1 / 3, -2 / 3, 1 / 3])
    metrics = batch_metrics(batch)
    assert (metrics["failed_episodes"], metrics["reward"]) == (1, near(2 / 3))


def test_invalid_episodes_are_reported_and_can_be_left_out():
    batch = [scored([0], n) for n in range(4)]
    batch[0].turns[0].invalid = True
    assert batch_metrics(batch)["invalid_episodes"] == 0.25
    assert scored_groups(batch, skip_invalid=True) == [batch[1:]]


quarters = st.integers(-8, 8).map(lambda n: n / 4)


@given(st.lists(st.tuples(st.lists(quarters, min_size=1), quarters), min_size=2), quarters)
def test_advantages_ignore_order_and_a_shift_of_the_outcome(episodes, shift):
    plain = two_turn_rule([scored(*episode) for episode in episodes], Options())
    moved = two_turn_rule(
        [scored(turns, outcome + shift) for turns, outcome in reversed(episodes)], Options()
    )
    assert moved[::-1] == [near(turns) for turns in plain]


def test_intervals():
    assert bootstrap_interval([0.2, 0, 0.4, -0.1]) == near((-0.05, 0.30))
    assert wilson_interval(8, 10) == near((0.4902, 0.9433))
    assert wilson_interval(0, 10) == near((0, 0.2775))
    gain = paired_gain([False, None, False], [True, True, True])
    assert gain == {"success": 1, "interval": near([-0.3152, 1]), "p": 0.5, "tasks": 2}


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=8))
def test_a_gain_on_few_tasks_is_never_certain(pairs):
    gain = paired_gain(*zip(*pairs, strict=True))
    low, high = gain["interval"]
    assert -1 <= low <= gain["success"] <= high <= 1 and high - low > 0.3


@given(st.integers(0, 1000))
def test_a_pass_holds_every_task_once_and_each_batch_every_kind(seed):
    kinds = list("abc" * 8)
    order = Order(kinds, [seed])
    assert sorted(order.take(24, 24)) == list(range(24))
    assert sorted(kinds[i] for i in order.take(6, 6)) == list("aabbcc")


@given(st.integers(0, 1000))
def test_tasks_that_share_a_context_come_eight_at_a_time(seed):
    contexts = list("abc" * 8)
    order = Order([""] * 24, [seed], contexts=contexts)
    assert sorted(order.take(24, 24)) == list(range(24))
    assert [len({contexts[n] for n in order.take(at, 8)}) for at in range(0, 48, 8)] == [1] * 6
    unshared = Order([""] * 24, [seed], contexts=[""] * 24)
    assert unshared.take(0, 48) == Order([""] * 24, [seed]).take(0, 48)
