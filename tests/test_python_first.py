"""Classes, functions, rows and loaded models, given straight to train, evaluate and compare."""

import inspect
import sys
import threading
from functools import partial
from pathlib import Path
from typing import get_type_hints

import gymnasium as gym
import pandas as pd
import pytest
from chat_servers import completion, scripted_server
from coin_env import Coin
from datasets import Dataset
from gymnasium.wrappers import TimeLimit, TransformReward
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from scripted import answer
from training import by_parity, log_of
from transformers import AutoModelForCausalLM, AutoTokenizer

import mtrl
from mtrl.comparison.config import CompareConfig
from mtrl.config import keywords
from mtrl.config.commands import EvalConfig, TrainConfig
from mtrl.envs import ChatEnv
from mtrl.envs.core.spaces import ChatSpace, ReplySpace
from mtrl.registry import BUNDLES
from scripts import write_keywords

ROWS = [{"question": f"Q{n}?", "answer": str(n), "level": n % 2} for n in range(10)]
SMALL = {"warmup": 0, "steps": 2, "tasks_per_step": 2, "eval_episodes": 2, "max_turn_tokens": 2}


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Talk(ChatEnv):
    def on_reply(self, text):
        return "Go on." if len(self.transcript.steps) < 2 else None


def length(transcript):
    return len(transcript.steps[-1].action.text) / 10


def served(env, reply=lambda body: completion(answer("3")), **keys):
    with scripted_server(reply) as server:
        return mtrl.evaluate(env, model="m", base_url=server.url, split="all", **keys)


@pytest.mark.parametrize("kind", [list, tuple, Dataset.from_list, pd.DataFrame])
def test_rows_of_any_kind_are_data(kind):
    def level(transcript):
        return transcript.task.info["level"]

    scores = served(ChatEnv, data=kind(ROWS), rubric=[level, mtrl.Part(level, "turn", 3, name="b")])
    assert (scores["episodes"], scores["success"], scores["reward"]) == (10, 0.1, 2)


def test_registering_from_python_again_replaces_the_bundle():
    mtrl.register("me/again", options={"data": ROWS})
    assert list(gym.make("me/again").unwrapped.rubric.parts) == ["solved"]
    mtrl.register("me/again", env=Talk, options={"data": ROWS}, rubric=[length])
    env = gym.make("me/again", max_turns=7)
    part = env.unwrapped.rubric.parts["length"]
    assert (type(env.unwrapped), part.per, part.weight) == (Talk, "outcome", 1)
    assert served(env)["turns"] == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mtrl.register("CartPole-v1", env=Talk), "already registered"),
        (lambda: mtrl.register("a b", env=Talk), "name is like me/shop"),
        (
            lambda: mtrl.register("me/x", rubric=[length, length]),
            "two reward functions are called 'length'",
        ),
        (lambda: mtrl.register("me/x", rubric=[3]), "neither a function nor a path"),
        (lambda: mtrl.Part(length, per="step"), "'length': per"),
        (lambda: served(7), "env must be a name"),
        (lambda: served(lambda: 7), "no Gymnasium Env"),
        (lambda: served(partial(lambda env: env, Talk(data=ROWS))), "a new environment each time"),
        (lambda: served(lambda: gym.make("CartPole-v1")), "must observe a list of chat messages"),
        (lambda: served(Talk, data=ROWS, options={"max_turn": 1}), "did you mean 'max_turns'"),
        (lambda: mtrl.train(Talk, data=ROWS, callbacks=print), "a list of functions"),
        (lambda: mtrl.train(Talk, data=ROWS, model=object()), "model must be a name"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(mtrl.UsageError, match=message):
        call()


def test_a_class_trains_with_callbacks_and_resumes_when_given_its_objects_again(
    tiny, capsys, mtrl_
):
    keys, seen = SMALL | {"data": ROWS, "rubric": [length], "model": tiny, "steps": 3}, []
    whole = mtrl.train(Talk, out="whole", progress=False, **keys)
    assert "step" not in capsys.readouterr().err
    early = mtrl.train(Talk, out="cut", callbacks=[seen.append, lambda m: m["step"] < 2], **keys)
    assert "step   2  success" in capsys.readouterr().err
    assert seen == [m | {} for m in log_of("cut", "metrics.jsonl", "train")]
    assert (early["steps"], list(early["scores"])) == (2, ["base", "warmup", "final"])

    for changed, message in [
        ({"data": ROWS[1:]}, "its data is <from Python: 10 rows"),
        ({"rubric": [by_parity]}, "its options is"),
    ]:
        with pytest.raises(mtrl.UsageError, match=message):
            mtrl.train(Talk, out="cut", resume=True, **keys | changed)
    with pytest.raises(mtrl.UsageError, match="was given data from Python"):
        mtrl.train(Talk, out="cut", resume=True)
    assert mtrl.train(Talk, out="cut", resume=True, **keys)["scores"] == whole["scores"]
    models = (Path(run, "model/model.safetensors").read_bytes() for run in ("cut", "whole"))
    assert len(set(models)) == 1
    assert mtrl.evaluate(Talk, model="cut", data=ROWS)["episodes"] == 2

    del BUNDLES["python/Talk"], gym.registry["python/Talk"]  # as in another process
    assert mtrl_("export cut --checkpoint last --out exported")[0] == 0
    assert (
        Path("exported/model.safetensors").read_bytes()
        == Path("cut/model/model.safetensors").read_bytes()
    )

    frame = pd.read_json("cut/episodes.jsonl", lines=True).query("phase == 'train'")
    assert list(frame.groupby("step")["reward"].mean())[:2] == pytest.approx(
        [metrics["reward"] for metrics in seen]
    )


def test_a_notebook_gets_bars_and_no_cursor_movements(tiny, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    mtrl.train(Talk, data=ROWS, model=tiny, **SMALL)
    out = capsys.readouterr().out
    assert "mt-grpo: 100%" in out and "step   2  success" in out and "\x1b" not in out


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_loaded_model_is_trained_from_its_own_weights_and_left_alone(tiny, with_lora):
    model, name = AutoModelForCausalLM.from_pretrained(tiny), "model.norm.weight"
    model.get_parameter(name).data.fill_(0.5)  # as it is nowhere on disk
    given = model
    if with_lora:
        given = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False))
    before = {key: weights.clone() for key, weights in given.state_dict().items()}
    keys = SMALL | {"data": ROWS, "rubric": [length], "model": given, "out": "run"}
    mtrl.train(Talk, tokenizer=AutoTokenizer.from_pretrained(tiny), **keys | {"steps": 0})
    assert all(before[key].equal(weights) for key, weights in given.state_dict().items())
    exported = load_file("run/model/model.safetensors")
    assert mtrl.train(Talk, resume=True, **keys)["steps"] == 2
    expected = (given.merge_and_unload() if with_lora else given).state_dict()
    assert all(expected[key].allclose(weights, atol=1e-6) for key, weights in exported.items())


class Shout(gym.ObservationWrapper):
    def observation(self, chat):
        chat[-1]["content"] = chat[-1]["content"].upper()
        return chat


def wrapped():
    return TransformReward(TimeLimit(Shout(Talk()), 2), lambda reward: reward + 1)


@pytest.mark.parametrize("as_an_instance", [False, True])
def test_wrappers_shape_what_is_trained_on_also_in_branches(tiny, as_an_instance):
    env = wrapped
    if as_an_instance:
        env = TransformReward(TimeLimit(Shout(Talk(data=ROWS[:2])), 2), lambda reward: reward + 1)
    keys = {"data": ROWS, "rubric": [length], "model": tiny, "branching": True, "out": "run"}
    mtrl.train(env, **SMALL, **keys)
    episodes = log_of("run", "episodes.jsonl", "train")
    assert any(turn["copied"] for episode in episodes for turn in episode["turns"])
    for episode in episodes:
        assert (len(episode["turns"]), episode["ending"]) == (2, "turn_limit")
        assert episode["messages"][-1]["content"] == "GO ON."
        assert episode["reward"] == pytest.approx(2 + episode["outcome"]["length"])
    held_out = {e["task_id"] for e in log_of("run", "episodes.jsonl", "final")}
    assert len(held_out) == 2 and not held_out & {e["task_id"] for e in episodes}


def test_a_wrapped_bundle_keeps_its_split_and_its_training_settings(tiny):
    mtrl.train(lambda: Shout(gym.make("mtrl/search-qa")), model=tiny, out="run", **SMALL)
    assert "entropy_bonus: 0.01" in Path("run/config.yaml").read_text()
    test = {task.id for task in gym.make("mtrl/search-qa", split="test").unwrapped.tasks}
    assert {e["task_id"] for e in log_of("run", "episodes.jsonl", "final")} < test


class Plain(gym.Env):
    """It meets the contract on its own."""

    observation_space, action_space, tasks = ChatSpace(), ReplySpace(), tuple("0123456789")

    def reset(self, *, seed=None, options=None):
        self.task = self.tasks[options["task"]]
        self.chat = [{"role": "user", "content": f"Say {self.task}."}]
        return self.chat, {}

    def step(self, action):
        again = {"role": "user", "content": "Again."}
        self.chat = [*self.chat, {"role": "assistant", "content": action}, again]
        ends, is_right = len(self.chat) > 3, self.task in action
        info = {"success": is_right} if ends else {}
        return self.chat, float(is_right) if ends else 0.25, ends, False, info


@pytest.mark.parametrize("env", [Plain, Plain()])
def test_any_gymnasium_environment_that_meets_the_contract_is_played(env):
    scores = served(env, out="run")
    assert (scores["success"], scores["turns"], scores["reward"]) == (0.1, 2, 0.35)
    episode = next(e for e in log_of("run", "episodes.jsonl") if e["success"])
    assert [sum(turn["rewards"].values()) for turn in episode["turns"]] == [0.25, 0]


@pytest.mark.slow
def test_compare_takes_local_classes_closures_and_trainers(tiny):
    class Local(Coin):
        demonstrate = ChatEnv.demonstrate

    keys = SMALL | {"seeds": 1, "rates": 1, "scorings": 1, "model": tiny, "workers": 1}
    keys |= {"trainers": [by_parity], "test_data": ROWS}
    del keys["warmup"]
    result = mtrl.compare(Local, rubric=[lambda transcript: 0.75], **keys)
    assert (result["warm_start"]["reward"], list(result["trainers"])) == (0.75, ["by_parity"])
    lock = threading.Lock()
    with pytest.raises(mtrl.UsageError, match=r"cannot copy the environment.*lock"):
        mtrl.compare(Local, rubric=[lambda transcript: lock.locked()], **keys)


@pytest.mark.parametrize(
    ("function", "typed", "config"),
    [
        (mtrl.train, keywords.TrainKeywords, TrainConfig),
        (mtrl.evaluate, keywords.EvalKeywords, EvalConfig),
        (mtrl.compare, keywords.CompareKeywords, CompareConfig),
    ],
)
def test_every_setting_is_a_typed_keyword(function, typed, config):
    hints = get_type_hints(typed)
    assert hints.keys() == {*config.model_fields, "rubric", "tokenizer"}
    assert hints.keys() <= inspect.signature(function).parameters.keys()


def test_the_typed_keywords_are_up_to_date():
    stored = write_keywords.FILE.read_text(encoding="utf-8")
    assert stored == write_keywords.source(), "run python scripts/write_keywords.py"
