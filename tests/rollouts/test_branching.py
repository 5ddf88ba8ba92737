"""Snapshots, branching rollouts, and credit among siblings."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import answer, roll_out, scored, search
from tiny_models import load, make_tokenizer
from training import trainer_for

import mtrl
from benchmarks.scripted_inference import WholeTurns
from mtrl.actions import call_text
from mtrl.envs import ChatEnv, Task
from mtrl.renderers.tags import TagRenderer
from mtrl.rollouts.limits import Limits
from mtrl.trainers.credit.groups import Options, merged
from mtrl.trainers.credit.siblings import by_siblings
from mtrl.types import Episode, Turn, rows_of

ROLL = call_text("roll", {})
RUBRIC = {"right": {"score": "mtrl.rewards.answers:answer_is_exact", "per": "outcome"}}


class Dice(ChatEnv):
    """Its state is a running total and its generator, and neither is in the chat."""

    replayable = True

    def load_tasks(self):
        return [Task(str(n), f"Game {n}", ("7",)) for n in range(9)]

    def reset(self, **keywords):
        self.total = 0
        return super().reset(**keywords)

    def tools(self):
        return [self.roll]

    def roll(self) -> int:
        self.total += int(self.np_random.integers(1000))
        return self.total


def near(values):
    return pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize(
    ("make", "first", "later"),
    [
        (partial(Dice, RUBRIC), ROLL, [ROLL, answer("7")]),
        (
            lambda: gym.make("mtrl/search-qa").unwrapped,
            search("town"),
            [search("bank"), answer("x")],
        ),
    ],
)
def test_a_restored_episode_goes_on_as_the_original_did(make, first, later, seed):
    env = make()
    env.reset(seed=seed)
    env.step(first)
    snapshot = env.snapshot()
    expected = [env.step(action) for action in later]
    for other in (env, env, make()):
        other.restore(snapshot)
        other.restore(other.snapshot())
        assert [other.step(action) for action in later] == expected


def test_search_restores_without_searching_again():
    env = gym.make("mtrl/search-qa").unwrapped
    env.reset(seed=0)
    env.step(search("town"))
    env._retriever = None
    env.restore(env.snapshot())
    assert env.transcript.steps[0].tool_ran


def test_a_replay_that_goes_otherwise_is_a_failure():
    class Clock(Dice):
        ticks = count()

        def roll(self) -> int:
            return next(self.ticks)

    env = Clock(RUBRIC)
    env.reset()
    env.step(ROLL)
    with pytest.raises(mtrl.EnvFailure, match="Clock replied differently"):
        env.restore(env.snapshot())


@pytest.mark.parametrize("turns", [1, 4, 40])
@pytest.mark.parametrize("parallel", [3, 64])
@pytest.mark.parametrize("is_unbiased", [True, False])
def test_branches_share_a_trunks_past_and_cost_no_more_than_whole_episodes(
    turns, parallel, is_unbiased
):
    tokenizer = make_tokenizer()
    chat = TagRenderer(tokenizer, None, 200)

    def roll(requests):
        rngs = (np.random.default_rng(params.seed) for _, params in requests)
        texts = (f"{rng.integers(10**8, 10**9)}{ROLL}<|im_end|>" for rng in rngs)
        return [[(token, -1.0) for token in tokenizer.encode(text)] for text in texts]

    make = partial(Dice, RUBRIC, max_turns=turns)
    tree = {"branching": True, "unbiased_branching": is_unbiased}
    episodes = roll_out(make, WholeTurns(roll), chat, Limits(99), [0, 1], 8, parallel, **tree)
    if is_unbiased and turns == 1:  # there is no later state to branch from
        assert [episode.group for episode in episodes] == [0, 0, 1, 1]
        return
    assert [episode.group for episode in episodes] == [0] * 8 + [1] * 8
    assert {(len(e.turns), e.ending) for e in episodes} == {(turns, "turn_limit")}
    for group in (episodes[:8], episodes[8:]):
        assert len({str([m for m in e.messages if m["role"] == "tool"]) for e in group}) == 1
        forks = Counter()
        for branch in group[2:]:
            past = [replace(turn, copied=False) for turn in branch.turns if turn.copied]
            trunk = next(n for n in (0, 1) if group[n].turns[: len(past)] == past)
            assert branch.turns[len(past)].ids != group[trunk].turns[len(past)].ids
            assert branch.sampled_tokens == sum(len(t.ids) for t in branch.turns[len(past) :])
            forks[trunk, len(past)] += 1
            assert branch.trunk == (trunk if past else None)
        if is_unbiased:  # the first trunk only says how deep they may be
            assert {trunk for trunk, _ in forks} == {1}
            assert set(forks.values()) == {2 if turns == 4 else 1}
        else:
            assert forks == {(0, 0): 6} if turns == 1 else set(forks.values()) == {1}


def path(*steps, outcome, copied=0):
    """Each step is an action and its reward. The reply to an action repeats it."""
    replies = [0, *(action for action, _ in steps)]
    turns = [
        Turn(
            [reply],
            [action],
            rewards={"t": reward},
            got_reply=k < len(steps) - 1,
            copied=k < copied,
        )
        for k, (reply, (action, reward)) in enumerate(zip(replies, steps, strict=False))
    ]
    return Episode("task", 0, turns=turns, outcome={"o": outcome})


def tree():
    return [
        path((1, 0.5), (3, 0), outcome=0),
        path((1, 0.5), (4, 0), outcome=1, copied=1),
        path((2, 0), (3, 0), outcome=0.2),
    ]


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        (Options(scale=False), 0.4, 0.5),  # Q is 0.5 + mean(0, 1) against 0.2
        (Options(scale=False, discount=0.5), 0.325, 0.5),
        (Options(scale=False, turn_coef=2), 0.65, 0.5),
        (Options(scale=False, leave_one_out=True), 0.8, 1),
        (Options(), 0.7649, 0.9562),
    ],
)
def test_a_turn_is_judged_by_all_that_followed_it_against_its_siblings(options, first, second):
    expected = [[first, -second], [0, second], [-first, 0]]
    assert by_siblings(tree(), options) == [near(turns) for turns in expected]


def test_a_branch_whose_trunk_was_left_out_still_counts_for_the_others():
    assert by_siblings(tree()[1:], Options()) == [[0, 0], [0, 0]]


def test_equal_turns_are_siblings_without_a_branch():
    group = [path((1, 0), (3, 0), outcome=1), path((1, 0), (4, 0), outcome=0)]
    assert by_siblings(group, Options(scale=False)) == [[0, 0.5], [0, -0.5]]


@given(st.lists(st.integers(-8, 8), min_size=2), st.booleans(), st.booleans())
def test_on_one_turn_siblings_are_grpo(rewards, scale, leave_one_out):
    group, options = (
        [scored([0.5], reward / 4) for reward in rewards],
        Options(scale, leave_one_out),
    )
    assert by_siblings(group, options) == [near(turns) for turns in merged(group, options)]


def test_a_copied_turn_is_trained_once_and_a_branch_in_the_context_it_saw(warmed, coin):
    trainer = trainer_for(load(f"{warmed}/model"), coin, branching=True, kl_coef=0.1)
    result = trainer.step(0)
    assert any(turn.copied for episode in result.episodes for turn in episode.turns)
    assert result.metrics["ratio_gap"] < 1e-4
    assert sum(len(row.positions) for row in rows_of(result.episodes, True)) == result.tokens
