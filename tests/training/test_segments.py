"""Credit for episodes that span steps, at their limits, and in games."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import fmean, pstdev

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import HELPERS, look_ahead_alone, scored
from tiny_models import load
from training import log_of, trainer_for

import mtrl
from mtrl.trainers.credit.groups import Options, merged, outcome_only, standardise, two_turn_rule
from mtrl.trainers.credit.segments import credit_segments
from mtrl.types import Turn

mtrl.register(HELPERS / "signals.yaml")
ALONE = {"second": "scripted"}
rewards = st.integers(-4, 4).map(lambda quarters: quarters / 4)


@pytest.fixture
def train(tiny, tmp_path):
    def run(**keys):
        small = {"warmup": 0, "eval_episodes": 1, "max_turn_tokens": 2, "tasks_per_step": 2}
        mtrl.train("test/relay", model=tiny, out=tmp_path, **small | keys)
        return (log_of(tmp_path, log, "train") for log in ("metrics.jsonl", "episodes.jsonl"))

    return run


def give_credit(rule, group):
    for episode, advantages in zip(group, rule(group, Options()), strict=True):
        for turn, advantage in zip(episode.turns, advantages, strict=True):
            turn.advantage = advantage


@given(
    st.lists(st.tuples(st.lists(rewards, min_size=1, max_size=6), rewards), min_size=2, max_size=4),
    st.integers(1, 3),
    st.sampled_from([outcome_only, merged, two_turn_rule, look_ahead_alone]),
)
def test_over_its_steps_a_turn_is_trained_on_the_credit_of_the_whole_episode(played, size, rule):
    group = [scored(*own, member=member) for member, own in enumerate(played)]
    expected, longest = rule(group, Options()), max(len(episode.turns) for episode in group)
    trained, earlier = [[0.0] * len(episode.turns) for episode in group], []
    for first in range(0, longest, size):
        new = []
        for episode in (episode for episode in group if len(episode.turns) > first):
            new.append(replace(episode, turns=episode.turns[first:][:size], first_turn=first))
            if len(episode.turns) > first + size:
                new[-1] = replace(new[-1], ending="segment", outcome={}, next_turn=Turn([1]))
        is_open = first + size < longest
        for segment in credit_segments(new, earlier, [0] * is_open, partial(give_credit, rule)):
            for k, turn in enumerate(segment.turns, segment.first_turn):
                trained[segment.member][k] += turn.advantage
                assert not (is_open and rule is outcome_only and turn.advantage)
        earlier += new
    assert trained == [pytest.approx(own, abs=1e-6) for own in expected]
    assert [[turn.advantage for turn in episode.turns] for episode in group] == expected


def test_the_outcome_waits_for_the_group_and_then_reaches_every_turn(train):
    steps, segments = train(trainer="grpo", segment_turns=1, steps=3, models=ALONE, group_size=8)
    assert [step["trained_tokens"] > 0 for step in steps] == [False, False, True]
    advantages, outcomes = defaultdict(list), defaultdict(list)
    for segment in segments:
        advantages[segment["group"], segment["member"]] += [
            t["advantage"] for t in segment["turns"]
        ]
        outcomes[segment["group"]] += segment["outcome"].values()
    for (group, member), own in advantages.items():
        assert own == [standardise(outcomes[group])[member]] * 3


@pytest.mark.slow
def test_a_first_turn_learns_from_an_outcome_that_comes_segments_later(train):
    keys = {"trainer": "grpo", "group_size": 32, "lora_rank": 0, "learning_rate": 3e-2}
    keys |= {"max_turn_tokens": 1, "max_kl": 1000}
    _, segments = train(segment_turns=2, steps=24, models=ALONE, updates_per_step=1, **keys)
    outcomes = [s["outcome"]["opening"] for s in segments if s["outcome"]]
    assert fmean(outcomes[:64]) < 0.7 < 0.85 < fmean(outcomes[-64:])


@pytest.mark.parametrize("models", [ALONE, {}], ids=["one role", "a game"])
def test_ppo_counts_the_outcome_at_the_turn_limit(train, models):
    """A new critic's values are all 0, so a turn's advantage is its outcome, whitened."""
    _, episodes = train(trainer="ppo", gae="turn", steps=1, models=models, group_size=8)
    assert {episode["ending"] for episode in episodes} == {"turn_limit"}
    for episode in episodes:
        assert all((t["advantage"] > 0) == episode["outcome"]["opening"] for t in episode["turns"])
    assert any(episode["outcome"]["opening"] for episode in episodes)


def test_every_role_of_a_truncated_game_has_a_next_state(train):
    _, episodes = train(trainer="ppo", steps=1, max_episode_tokens=6)
    assert {(e["role"], e["ending"], bool(e["next_turn"]["prompt_ids"])) for e in episodes} == {
        ("first", "episode_tokens", True),
        ("second", "episode_tokens", True),
    }


def test_a_games_groups_have_signal_where_their_turns_have_advantages(train):
    [step], _ = train(steps=1, group_size=8)
    names = (f"{role}groups_without_signal" for role in ("", "first/", "second/"))
    assert [step[name] for name in names] == [0, 0, 0]


def test_a_task_sampler_learns_of_whole_episodes(warmed, coin):
    keys = {"segment_turns": 1, "task_sampler": "disagreement", "tasks_per_step": 2}
    trainer = trainer_for(load(f"{warmed}/model"), coin, max_turn_tokens=32, **keys)
    collector, segments = trainer.collector, []
    while not collector.tasks.history:
        segments += collector.batch(len(segments)).episodes
    place = next(place for place in collector.in_flight if place.segments_emitted is None)
    episodes = [[s for s in segments if (s.group, s.member) == (place.group, n)] for n in range(4)]
    attempt = collector.tasks.history[0]
    assert max(map(len, episodes)) > 1 and attempt.task == place.task
    assert attempt.success == fmean(parts[-1].success for parts in episodes)
    rewards = [sum(segment.reward for segment in parts) for parts in episodes]
    assert attempt.reward_std == pytest.approx(pstdev(rewards))
