"""Snapshots and branching rollouts."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count

import gymnasium as gym
import pytest
from scripted import answer, roll_out, search
from tiny_models import load, make_tokenizer
from training import take_step, trainer_for

import mtrl
from benchmarks.scripted_inference import WholeTurns
from mtrl.chat.actions import call_text
from mtrl.chat.renderers.tags import TagRenderer
from mtrl.envs import ChatEnv, Task
from mtrl.rollouts.limits import Limits
from mtrl.rows import rows_of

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
def test_branches_share_a_trunks_past_and_cost_no_more_than_whole_episodes(turns, parallel):
    tokenizer = make_tokenizer()
    chat = TagRenderer(tokenizer, None, 200)

    def roll(requests):
        rngs = (params.rng() for _, params in requests)
        texts = (f"{rng.integers(10**8, 10**9)}{ROLL}<|im_end|>" for rng in rngs)
        return [[(token, -1.0) for token in tokenizer.encode(text)] for text in texts]

    make = partial(Dice, RUBRIC, max_turns=turns)
    tree = {"branching": True}
    episodes = roll_out(make, WholeTurns(roll), chat, Limits(99), [0, 1], 8, parallel, **tree)
    if turns == 1:  # there is no later state to branch from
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
        assert {trunk for trunk, _ in forks} == {1}  # the first only says how deep they may be
        assert set(forks.values()) == {2 if turns == 4 else 1}


def test_a_copied_turn_is_trained_once_and_a_branch_in_the_context_it_saw(warmed, coin):
    trainer = trainer_for(load(f"{warmed}/model"), coin, branching=True, kl_coef=0.1)
    result = take_step(trainer, 0)
    assert any(turn.copied for episode in result.episodes for turn in episode.turns)
    assert result.metrics["ratio_gap"] < 1e-4
    sampled = sum(episode.sampled_tokens for episode in result.episodes)
    assert sum(len(row.positions) for row in rows_of(result.episodes, True)) == sampled
