import json
import threading
from functools import partial

import gymnasium as gym
import pytest
from coin_env import Coin
from gymnasium.utils.env_checker import check_env
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scripted import CHAT, HELPERS, ScriptedSampler, play, roll_out, said, search, total
from training import log_of

import mtrl
from mtrl.chat.actions import call_text, message_text
from mtrl.envs import FoldResults, KeepLastTurns, Summarise
from mtrl.envs.quest.env import road
from mtrl.rollouts import session
from mtrl.rollouts.collector import Collector
from mtrl.rollouts.demonstrations import demonstration
from mtrl.rollouts.limits import Limits
from mtrl.rows import row_of, rows_of

QUEST, WALK = "mtrl/long-quest", call_text("walk", {})
POLICIES = {
    "keep": lambda env: KeepLastTurns(env, 2),
    "fold": lambda env: FoldResults(env, 1),
    "summarise": lambda env: Summarise(env, 3),
    "all": lambda env: FoldResults(KeepLastTurns(Summarise(env, 4), 3), 1),
}
mtrl.register(HELPERS / "outside.yaml")


def expert(env, task=0):
    """Its actions, and the observation before each."""
    (chat, info), actions, seen = env.reset(options={"task": task}), [], []
    while "success" not in info:
        actions.append(env.get_wrapper_attr("demonstrate")())
        seen.append(chat)
        chat, *_, info = env.step(actions[-1])
    return actions, seen, info


@settings(max_examples=10)
@example(1000, 0)
@given(st.integers(10, 200), st.integers(0, 99))
def test_the_expert_ends_a_quest_of_any_length_on_its_last_turn(length, task):
    env = KeepLastTurns(gym.make(QUEST, length=length), 1)
    actions, seen, info = expert(env, task)
    assert (len(actions), info["success"], info["metrics"]["milestones"]) == (length, True, 1)
    assert env.unwrapped.tasks[task].answers[0] not in json.dumps(seen[0])


def test_a_word_is_long_out_of_sight_when_its_gate_comes():
    scenes = road(0, "0", 1000)
    shown = {scene.name: turn for turn, scene in enumerate(scenes) if scene.kind == "sign"}
    assert min(turn - shown[s.name] for turn, s in enumerate(scenes) if s.kind == "gate") > 50


def test_without_notes_no_gate_opens_and_one_shut_gate_is_no_success():
    actions = expert(gym.make(QUEST, length=20))[0]
    missed = next(n for n, action in enumerate(actions) if "unlock" in action)
    wrong_then_right = call_text("unlock", {"word": "x"}) + actions[missed]
    infos = play(
        [*actions[:missed], wrong_then_right, *actions[missed + 1 :]], name=QUEST, length=20
    )
    assert (infos[-1]["success"], total(infos, "progress")) == (False, pytest.approx(5 / 6))
    with gym.make(QUEST, length=20) as env:
        env.reset(options={"task": 0})
        replies = [
            env.step(WALK if '"note"' in a else a)[0][-1]["content"] for a in actions[:missed]
        ]
    assert replies[-1].startswith("No such note.")


@pytest.mark.parametrize(("walks", "paid"), [(2, 0), (17, 0), (18, 1), (19, 1)])
def test_the_right_answer_is_a_milestone_at_the_door_even_with_every_gate_shut(walks, paid):
    answer = expert(gym.make(QUEST, length=20))[0][-1]
    right, wrong = (
        play([WALK] * walks + [last], name=QUEST, length=20)[-1]
        for last in (answer, "<answer>x</answer>")
    )
    assert (right["rewards"]["milestone"], right["success"]) == (0.1 * paid, False)
    assert right["metrics"]["milestones"] == pytest.approx(paid / 6)
    assert wrong["rewards"]["milestone"] == wrong["metrics"]["milestones"] == 0


def test_what_each_policy_shows():
    def shown(policy):
        env = POLICIES[policy](gym.make("mtrl/search-qa", max_turns=9))
        env.reset(seed=0)
        chat = [env.step(search(f"town {n}"))[0] for n in range(3)][-1]
        if policy == "summarise":
            assert "Write down" in chat[-1]["content"]
            chat = env.step("<think>hm</think>Three towns.")[0]
        return [message_text(message) for message in chat[2:]]

    assert shown("keep")[::2] == [search("town 1"), search("town 2")]
    assert [text == "[folded]" for text in shown("fold")[1::2]] == [True, True, False]
    assert shown("summarise")[:2] == [
        "Your summary of earlier turns: Three towns.",
        search("town 2"),
    ]


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("policy", POLICIES)
def test_each_turn_is_trained_in_the_context_that_sampled_it(policy):
    def make():
        return POLICIES[policy](gym.make(QUEST, length=12))

    check_env(make())
    actions, _, _ = expert(make())
    sampler = ScriptedSampler(map(said, actions))
    [episode] = roll_out(make, sampler, CHAT, Limits(999))
    trained = [(row.ids, set(row.positions)) for row in rows_of([episode])]
    for context, turn in zip(sampler.contexts, episode.turns, strict=True):
        whole = context + turn.ids
        assert sum(ids[: len(whole)] == whole and len(context) in at for ids, at in trained) == 1
    assert episode.success
    assert len(trained) > 1
    assert [message_text(m) for m in episode.messages if m["role"] == "assistant"] == actions

    for seed in range(5):  # a demonstration is one of these very contexts
        row = row_of(CHAT.turns(chat := demonstration(make(), 0, seed), chat.tools))
        assert (row.ids, set(row.positions)) in trained


def test_a_long_episodes_opening_is_demonstrated_now_and_then():
    env = KeepLastTurns(gym.make("mtrl/long-quest", length=40), 2)
    chats = [demonstration(env, task) for task in range(160)]
    assert 6 <= sum(all(m.get("weight", 1) for m in chat) for chat in chats) <= 24


def test_a_summary_gets_credit_and_a_branch_can_start_around_one(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MAILBOX", str(tmp_path / "mail"))
    env = Summarise(gym.make("test/posted-quest", length=10), every=3)
    keys = {"warmup": 0, "steps": 1, "tasks_per_step": 1, "group_size": 12, "eval_episodes": 1}
    mtrl.train(env, model=tiny, out=tmp_path / "run", max_turn_tokens=2, branching=True, **keys)
    episodes = log_of(tmp_path / "run", "episodes.jsonl", "train")
    assert {(len(e["turns"]), e["failure"]) for e in episodes} == {(13, None)}
    assert any(e["turns"][summary]["advantage"] for e in episodes for summary in (3, 7, 11))
    assert log_of(tmp_path / "run", "metrics.jsonl", "train")[0]["ratio_gap"] < 1e-4


@pytest.mark.parametrize(
    ("limits", "ending", "turns"),
    [
        ({"cost": 2.5, "call_price": 1}, "cost", 3),
        ({"cost": 1e-9, "input_price": 1}, "cost", 1),
        ({"seconds": 35}, "seconds", 4),
        ({"episode": 2 * len(said(WALK))}, "episode_tokens", 2),
        ({}, "turn_limit", 10),
    ],
)
def test_each_limit_truncates_and_is_named(limits, ending, turns, monkeypatch):
    monkeypatch.setattr(session, "monotonic", iter(range(0, 999, 10)).__next__)
    make, sampler = partial(gym.make, QUEST, length=10), ScriptedSampler([said(WALK)] * 10)
    [episode] = roll_out(make, sampler, CHAT, Limits(99, **limits))
    assert (episode.ending, len(episode.turns), episode.outcome["progress"]) == (ending, turns, 0)
    assert episode.next_turn.prompt_ids


@pytest.mark.parametrize(("trainer", "keep_turns"), [("mt-grpo", 0), ("mt-ppo", 2)])
def test_an_episode_spans_updates(tiny, tmp_path, monkeypatch, trainer, keep_turns):
    monkeypatch.setenv("MAILBOX", str(tmp_path / "mail"))
    keys = {"warmup": 0, "steps": 4, "tasks_per_step": 1, "eval_episodes": 1, "max_turn_tokens": 2}
    keys |= {"segment_turns": 4, "keep_turns": keep_turns, "options": {"length": 10}}
    mtrl.train("test/posted-quest", trainer=trainer, model=tiny, out=tmp_path / "run", **keys)
    firsts = log_of(tmp_path / "run", "episodes.jsonl", "train")[::4]
    assert [(e["group"], e["first_turn"], len(e["turns"]), e["ending"]) for e in firsts] == [
        (0, 0, 4, "segment"),
        (0, 4, 4, "segment"),
        (0, 8, 2, "turn_limit"),
        (1, 0, 4, "segment"),
    ]
    assert [{turn["version"] for turn in e["turns"]} for e in firsts] == [{0}, {1}, {2}, {3}]
    steps = log_of(tmp_path / "run", "metrics.jsonl", "train")
    assert all(step["ratio_gap"] < 1e-4 and step["grad_norm"] > 0 for step in steps)
    assert ["success" in step for step in steps] == [False, False, True, False]


def test_a_slow_episode_holds_up_no_batch_and_its_stale_turns_are_corrected(
    coin, warmed, tmp_path, monkeypatch
):
    released, stuck, step, batch, batches = threading.Event(), [], Coin.step, Collector.batch, []

    def slow_once(env, action):
        stuck.extend([env] * is_training)
        if is_training and stuck[0] is env:
            assert released.wait(60)
        return step(env, action)

    def counted(collector, number):
        collected = batch(collector, number)
        batches.append({episode.group for episode in collected.episodes})
        if len(batches) == 3:
            released.set()
        return collected

    keys = {"model": warmed, "warmup": 0, "tasks_per_step": 3, "eval_episodes": 1, "out": tmp_path}
    keys |= {
        "segment_turns": 3,
        "straggler_seconds": 0.3,
        "learning_rate": 3e-3,
        "max_turn_tokens": 32,
    }
    monkeypatch.setattr(Coin, "step", slow_once)
    is_training = False
    mtrl.train(coin, steps=0, **keys)
    is_training = True
    monkeypatch.setattr(Coin, "slow_tools", True)
    monkeypatch.setattr(Collector, "batch", counted)
    mtrl.train(coin, steps=4, resume=True, **keys)
    assert list(map(len, batches)) == [2, 2, 2, 3]
    *fresh, late = log_of(tmp_path, "metrics.jsonl", "train")
    assert ([step["staleness"] for step in fresh], late["staleness"]) == ([0, 0, 0], 3)
    assert late["kl_to_sampler"] > 0
