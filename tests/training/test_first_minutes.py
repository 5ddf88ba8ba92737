"""A run takes its defaults from the model, says what to expect, and stops if it cannot learn."""

import re
from pathlib import Path

import pytest
from scripted import scored, search
from tiny_models import save_model
from training import log_of

import mtrl
from mtrl import UsageError
from mtrl.config.commands import TrainConfig
from mtrl.envs import ChatEnv
from mtrl.runs.folder import read_config
from mtrl.training.first_look import can_act, limit_for
from mtrl.training.health import Stall

ROWS = [{"question": f"Toss {n}?", "answer": "edge"} for n in range(40)]


class Wordy(ChatEnv):
    def demonstrate(self):
        return "Q" * 150


def config_of(env, out, **keys):
    mtrl.train(env, out=out, steps=0, eval_episodes=1, sft_batch_size=50, **keys)
    return read_config(out / "config.yaml")


def test_a_model_that_can_act_gets_no_warm_up_unless_it_is_asked_for(warmed, coin, tmp_path):
    config = config_of(coin, tmp_path / "a", model=warmed)
    assert (config["warmup"], config["max_turn_tokens"]) == (0, 128)
    assert config_of(coin, tmp_path / "b", model=warmed, warmup=2)["warmup"] == 2
    assert config_of(coin, tmp_path / "c", model=warmed, max_demos=2)["warmup"] == 96


def test_one_that_cannot_gets_a_warm_up_and_room_for_what_that_teaches(tiny, tmp_path):
    config = config_of(Wordy, tmp_path, model=tiny, data=ROWS)
    assert (config["warmup"], config["max_turn_tokens"]) == (96, 320)


@pytest.mark.parametrize(
    ("lengths", "limit"),
    [
        ([], 128),
        ([20] * 9, 128),
        ([50] * 19 + [256], 128),
        ([50] * 8 + [140] * 2, 320),
        ([700], 1408),
    ],
)
def test_the_limit_is_twice_a_long_turn_and_ignores_a_rare_endless_one(lengths, limit):
    assert limit_for(lengths) == limit


def episode(text="No.", success=False, reward=0.0, ids=(2,), stop="end_of_turn", tools=True):
    own = scored([reward], 0, success=success, answers=["edge"])
    own.tools = [{"function": {"name": "search"}}] * tools
    own.turns[0].text, own.turns[0].ids, own.turns[0].stop = text, list(ids), stop
    return own


def test_acting_is_calling_a_tool_that_exists_or_succeeding():
    assert can_act([episode(search("a")), episode()])
    assert can_act([episode(success=True), *[episode()] * 3])
    assert not can_act([episode(search("a"), tools=False), episode()])
    assert not can_act([episode(search("a")), episode(success=True), *[episode()] * 3])


def test_the_first_batch_says_what_to_expect(warmed, coin, mtrl_):
    flags = "--steps 2 --tasks-per-step 3 --eval-episodes 2 --out run"
    status, _, err = mtrl_(f"train {coin} --model {warmed} {flags}")
    first = log_of("run", "metrics.jsonl", "train")[0]
    with_signal = round(3 * (1 - first["groups_without_signal"]))
    told = rf"{with_signal} of 3 groups have signal, and 0 of \d+ turns were cut off\. Expect about"
    assert status == 0 and re.search(rf"{told} 1 more minute, and [\d.]+ GB", err)


def test_a_run_without_signal_stops_with_a_reply_and_can_go_on(tiny, tmp_path):
    keys = {"data": ROWS, "model": tiny, "max_turn_tokens": 3, "eval_episodes": 1, "out": tmp_path}
    with pytest.raises(UsageError, match=r"(?s)nothing can be learned.*cut off.*last reply.*edge"):
        mtrl.train(ChatEnv, steps=3, **keys)
    assert len(log_of(tmp_path, "metrics.jsonl", "train")) == 2
    assert mtrl.train(ChatEnv, resume=True, **keys)["steps"] == 3


def test_a_run_with_nothing_left_to_learn_ends_in_good_order(tiny, tmp_path):
    class Easy(ChatEnv):
        def solved(self):
            return True

    result = mtrl.train(
        Easy, data=ROWS, model=tiny, max_turn_tokens=1, eval_episodes=1, out=tmp_path
    )
    assert result["steps"] == 2 and "solves every task" in str(result["warnings"])
    assert Path(tmp_path, "model").is_dir()


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ([episode(stop="token_limit")] * 2, "raise max_turn_tokens"),
        ([episode(success=True), episode()], "add an outcome reward"),
        ([episode(reward=1), episode()], "Only turn rewards differ"),
        ([episode(), episode(ids=[3])], "never calls a tool"),
        ([episode(search("a"))] * 2, "raise temperature"),
        ([episode(search("a")), episode(ids=[3])], "No episode was solved"),
    ],
)
def test_it_names_the_likely_cause(group, cause):
    stall = Stall()
    assert [stall.is_certain(group, {}) for _ in range(24)] == [False] * 23 + [True]
    assert cause in stall.explained(TrainConfig())


@pytest.mark.parametrize(
    ("size", "keys", "rate"),
    [
        (0.017, {}, 1e-4),
        (0.017, {"precision": "bf16"}, 1e-4),
        (0.3, {}, 1e-3),
        (0.017, {"sft_learning_rate": 5e-3}, 5e-3),
        (0.017, {"lora_rank": 0}, None),
    ],
)
def test_a_loras_supervised_rate_follows_the_size_of_the_weights(coin, tmp_path, size, keys, rate):
    model = save_model(tmp_path / "model", initializer_range=size)
    short = {"warmup": 2, "steps": 0, "eval_episodes": 1, "max_turn_tokens": 4}
    mtrl.train(coin, model=model, out=tmp_path / "run", **short, **keys)
    assert read_config(tmp_path / "run" / "config.yaml")["sft_learning_rate"] == rate
