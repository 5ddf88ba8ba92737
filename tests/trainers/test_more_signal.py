"""gigpo, dagger and distill; solved prefixes, information gain, and few demonstrations."""

import json
from importlib.metadata import EntryPoint
from itertools import count
from math import exp
from threading import Event

import gymnasium as gym
import pytest
import torch
from coin_env import Coin
from scripted import HELPERS, answer
from tiny_models import load, make_tokenizer, save_model
from training import algorithm_for, log_of, take_step, trainer_for
from vllm_server import stand_in

import mtrl
from mtrl.chat.actions import call_text
from mtrl.envs import KeepLastTurns
from mtrl.errors import log_once
from mtrl.models.tiny import pretraining
from mtrl.rollouts.demonstrations import Demonstrations
from mtrl.runs.episodes import read_episodes
from mtrl.runs.folder import RunFolder
from mtrl.trainers import catalog
from mtrl.trainers.credit.anchors import anchors_of
from mtrl.types import Episode, Turn, context_ids

QUICK = {"warmup": 0, "lora_rank": 0, "max_turn_tokens": 32, "eval_episodes": 2, "device": "cpu"}
PICK_HEADS = call_text("pick", {"side": "heads"})


class ExpertCoin(Coin):
    def demonstrate(self):
        return answer("heads") if self.transcript.steps else PICK_HEADS


class UnluckyCoin(ExpertCoin):
    def solved(self):
        """Only the expert's first turn, letter for letter, will do."""
        return super().solved() and self.transcript.steps[0].action.text == " " + PICK_HEADS

    def demonstrate(self):
        return " " * (not self.transcript.steps) + super().demonstrate()


def successes(run):
    return [step["success"] for step in log_of(run, "metrics.jsonl", "train")]


@pytest.fixture(scope="module")
def taught(warmed, tmp_path_factory):
    out = tmp_path_factory.mktemp("dagger")
    keys = QUICK | {"steps": 5, "learning_rate": 1e-3}
    mtrl.train(ExpertCoin, trainer="dagger", model=warmed, out=out, **keys)
    return out


def test_gigpo_gives_the_worked_numbers(tiny):
    def episode(states, outcome):
        said = [{"role": role, "content": s} for s in states for role in ("user", "assistant")]
        turns = [Turn([n]) for n in range(len(states))]
        return Episode("t", 0, turns=turns, messages=said, outcome={"o": outcome})

    group = [episode("ab", 1), episode("acdb", 1), episode("ab", 0), episode("ac", 0)]
    expected = [[0.99275, 0.83333], [0.82175, 0.905, 0.5, 0.83333], [-0.90725, -1.16667]]
    gigpo = algorithm_for(load(tiny), trainer="gigpo", scale_rewards=False, step_discount=0.9)
    assert gigpo.credit(group)[:3] == [pytest.approx(own, abs=1e-4) for own in expected]


def test_a_return_to_the_start_is_the_same_anchor():
    with gym.make("mtrl/gymnasium", env_id="CliffWalking-v1", seeds=2) as env:
        env.reset()
        chat = [env.step(move)[0] for move in ("up", "down", "up")][-1]
    first, second, third = anchors_of(Episode("t", 0, turns=[Turn([])] * 3, messages=chat))
    assert first == third != second


def test_dagger_raises_the_reward_by_imitating_the_expert_where_the_model_went(taught):
    assert successes(taught)[-1] > successes(taught)[0] + 0.25
    decode = load(f"{taught}/model").renderer.decode
    for episode in read_episodes(RunFolder(taught), "train"):
        labels = [decode(turn.expert_ids[:-1]) for turn in episode.turns]
        assert labels == [PICK_HEADS, *[answer("heads")] * (len(labels) - 1)]


def test_distill_raises_the_reward_that_it_never_sees(warmed, coin, taught, tmp_path):
    keys = QUICK | {"steps": 6, "learning_rate": 6e-4, "teacher": taught}
    mtrl.train(coin, trainer="distill", model=warmed, out=tmp_path, **keys)
    first, *_, last = log_of(tmp_path, "metrics.jsonl", "train")
    assert last["success"] > first["success"] + 0.25
    assert 0 < last["kl_to_teacher"] < first["kl_to_teacher"] / 2


def test_a_served_teacher_grades_as_a_local_one_and_as_transformers(warmed, coin, taught, tmp_path):
    keys = QUICK | {"trainer": "distill", "model": warmed, "steps": 1, "tasks_per_step": 1}
    with stand_in(taught / "model") as server:
        served = f"{server.url}/v1#{server.name}"
        for name, teacher in (("served", served), ("local", taught)):
            mtrl.train(coin, teacher=teacher, out=tmp_path / name, **keys)
    served, local = (
        next(read_episodes(RunFolder(tmp_path / n), "train")) for n in ("served", "local")
    )
    turn, context = local.turns[-1], context_ids(local.turns[:-1], local.turns[-1])
    logits = server.models[server.name](torch.tensor([context + turn.ids])).logits[0]
    teacher = logits[len(context) - 1 : -1].log_softmax(1)[range(len(turn.ids)), turn.ids]
    expected = pytest.approx((teacher - torch.tensor(turn.logprobs)).tolist(), abs=1e-4)
    assert turn.token_advantages == expected
    assert served.turns[-1].token_advantages == expected


def test_a_teacher_with_another_tokenizer_is_refused(warmed, coin, tmp_path):
    tokenizer = make_tokenizer()
    state = tokenizer.backend_tokenizer.to_str().replace("<|im_end|>", "<|stop|>")
    other = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer.from_str(state),
        eos_token="<|stop|>",
        chat_template=tokenizer.chat_template.replace("<|im_end|>", "<|stop|>"),
    )
    folder = save_model(tmp_path / "other", tokenizer=other)
    keys = QUICK | {"trainer": "distill", "model": warmed, "out": tmp_path / "run"}
    with stand_in(folder) as server:
        for teacher in (folder, f"{server.url}#{server.name}"):
            with pytest.raises(mtrl.UsageError, match="has another tokenizer"):
                mtrl.train(coin, teacher=teacher, **keys)
    with pytest.raises(mtrl.UsageError, match="distill needs the setting teacher"):
        mtrl.train(coin, **keys)


@pytest.mark.parametrize(
    ("teacher", "message"),
    [("http://127.0.0.1:9/v1", "name the served model"), ("http://a:key@127.0.0.1:9#m", "the key")],
)
def test_a_served_teacher_needs_a_name_and_no_secret(teacher, message, warmed, coin, tmp_path):
    with pytest.raises(mtrl.UsageError, match=f"teacher: .*{message}"):
        mtrl.train(coin, trainer="distill", teacher=teacher, model=warmed, out=tmp_path, **QUICK)
    assert not (tmp_path / "config.yaml").exists()


@pytest.mark.parametrize("keys", [{"trainer": "dagger"}, {"solved_prefixes": True}])
def test_a_missing_expert_is_named_before_anything_runs(keys, tmp_path):
    rows = [{"question": str(n), "answer": "a"} for n in range(9)]
    with pytest.raises(mtrl.UsageError, match=r"for its turns, but ChatEnv has no expert$"):
        mtrl.train(mtrl.envs.ChatEnv, data=rows, model="tiny", out=tmp_path, **keys)


@pytest.mark.parametrize("branching", [False, True])
def test_a_group_that_all_fails_learns_from_a_solved_prefix(warmed, tmp_path, branching):
    keys = QUICK | {"steps": 1, "tasks_per_step": 3, "group_size": 6, "solved_prefixes": True}
    result = mtrl.train(
        UnluckyCoin, model=warmed, out=tmp_path, journal=True, branching=branching, **keys
    )
    episodes = list(read_episodes(RunFolder(tmp_path), "train"))
    plain, helped = ([e for e in episodes if e.expert_turns == n] for n in (0, 1))
    assert len(helped) == 18 >= len(plain)
    assert any(episode.trunk is not None for episode in plain) == branching
    assert not any(turn.advantage for episode in plain for turn in episode.turns)
    assert {(e.turns[0].text, e.turns[0].advantage) for e in helped} == {(" " + PICK_HEADS, None)}
    assert any(e.turns[1].advantage > 0 for e in helped if e.success)
    assert result["tokens"] == sum(e.sampled_tokens for e in episodes)
    [step] = log_of(tmp_path, "metrics.jsonl", "train")
    assert step["success"] == 0 < step["prefixed_success"]
    assert step["ratio_gap"] < 1e-4


@pytest.mark.parametrize("hangs_at_once", [True, False])
def test_an_expert_that_hangs_is_given_up_on(hangs_at_once, warmed, tmp_path, monkeypatch, caplog):
    over, asked = Event(), count(2 * hangs_at_once)

    class Stuck(UnluckyCoin):
        def demonstrate(self):
            if next(asked) >= 2:  # the check at the start takes two turns
                over.wait()
            return super().demonstrate()

    for module in ("prefixes", "demonstrations"):
        monkeypatch.setattr(f"mtrl.rollouts.{module}.LEAST_SECONDS_FOR_A_CALL", 0)
    keys = QUICK | {"steps": 1, "tasks_per_step": 1, "solved_prefixes": True, "model": warmed}
    try:
        if hangs_at_once:
            with pytest.raises(mtrl.EnvFailure, match="longer than max_episode_seconds"):
                mtrl.train(Stuck, out=tmp_path, max_episode_seconds=1, **keys)
        else:
            assert mtrl.train(Stuck, out=tmp_path, max_episode_seconds=1, **keys)["steps"] == 1
            assert "no solved prefix, because the environment hung" in caplog.text
    finally:
        over.set()


def test_a_group_with_a_success_gets_no_prefix(warmed, coin):
    policy = load(f"{warmed}/model")
    trainer = trainer_for(policy, coin, solved_prefixes=True, group_size=4, tasks_per_step=8)
    episodes = take_step(trainer, 0).episodes
    solved = {e.group for e in episodes if e.success and not e.expert_turns}
    assert solved and solved.isdisjoint(e.group for e in episodes if e.expert_turns)


def test_information_gain_is_the_rise_in_the_answers_probability(warmed, coin):
    policy, before = load(f"{warmed}/model"), load(f"{warmed}/model")
    trainer = trainer_for(policy, coin, information_gain=2, tasks_per_step=1, max_turn_tokens=32)
    episode = next(e for e in take_step(trainer, 0).episodes if len(e.turns) == 2)
    whole = before.renderer.encode(answer("heads"))
    spans = ((a, b) for a in range(len(whole)) for b in range(a + 1, len(whole) + 1))
    start, end = next(s for s in spans if before.renderer.decode(whole[slice(*s)]) == "heads")

    def belief(k):
        ids = context_ids(episode.turns[:k], episode.turns[k]) + whole[:end]
        logprobs = before.model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
        return exp(logprobs[range(len(ids) - 1), ids[1:]][start - end :].mean().item())

    gains = [turn.rewards.get("information_gain") for turn in episode.turns]
    assert gains == [pytest.approx(2 * (belief(1) - belief(0)), abs=1e-4), None]


@pytest.mark.parametrize("keys", [{"segment_turns": 1}, {"trainer": "trl-mt-grpo"}], ids=str)
def test_information_gain_is_the_same_in_segments_and_with_trl(warmed, coin, keys):
    def gains(**keys):
        keys |= {"information_gain": 2, "tasks_per_step": 1, "max_turn_tokens": 32}
        trainer = trainer_for(load(f"{warmed}/model"), coin, **keys)
        trainer.give_credit(batch := trainer.collect(0))
        firsts = (episode.turns[0] for episode in batch.episodes)
        return {tuple(turn.ids): turn.rewards.get("information_gain") for turn in firsts}

    whole, other = gains(group_size=12), gains(**keys)
    assert any(other.values())
    assert other == pytest.approx({ids: whole[ids] for ids in other}, abs=1e-4)


def test_in_a_game_each_role_gains_information_in_its_own_chat(tiny, tmp_path):
    keys = QUICK | {"steps": 1, "tasks_per_step": 1, "max_turn_tokens": 2, "information_gain": 1}
    mtrl.register(HELPERS / "signals.yaml")
    mtrl.train("test/relay", model=tiny, out=tmp_path, **keys)
    for episode in read_episodes(RunFolder(tmp_path), "train"):
        *earlier, last = ("information_gain" in turn.rewards for turn in episode.turns)
        assert earlier and all(earlier) and not last


def test_few_demonstrations_are_repeated_and_no_others_are_seen():
    with gym.make("mtrl/search-qa", split="train") as env:
        few, many = (Demonstrations(env, (), None, 0, most=most).take(0, 9) for most in (3, None))
    assert few == many[:3] * 3 != many


def test_repeats_of_one_episode_show_each_of_its_contexts_to_sft_and_to_tiny(monkeypatch):
    def distinct(chats):
        return {json.dumps(chat) for chat in chats}

    def stop(chats, size):
        raise StopIteration(distinct(chats))

    monkeypatch.setattr(pretraining, "Pretraining", stop)
    monkeypatch.setattr(pretraining, "_CHATS", 60)
    env = KeepLastTurns(gym.make("mtrl/search-qa", hops=3), turns=1)
    demos = Demonstrations(env, (), None, 0, most=1)
    with pytest.raises(StopIteration) as stopped:
        pretraining.tiny_folder(demos)
    assert len(contexts := distinct(demos.take(0, 60))) == 3  # the first holds two turns
    assert stopped.value.value == contexts
    assert len({json.loads(chat)[1]["content"] for chat in contexts}) == 1


@pytest.mark.parametrize("max_demos", [None, 2])
def test_a_start_seed_without_effect_is_noted(max_demos, warmed, coin, tmp_path, caplog):
    log_once.cache_clear()
    mtrl.train(
        coin, model=warmed, start_seed=1, max_demos=max_demos, steps=0, out=tmp_path, **QUICK
    )
    assert ("start_seed has no effect" in caplog.text) == (max_demos is None)


def test_a_package_cannot_take_a_built_in_trainers_name(monkeypatch):
    points = [EntryPoint(name, "training:no_credit", "mtrl.trainers") for name in ("gigpo", "own")]
    monkeypatch.setattr(catalog, "entry_points", lambda group: points)
    assert catalog.entry_of("own").path == "training:no_credit" != catalog.trainers()["gigpo"].path
