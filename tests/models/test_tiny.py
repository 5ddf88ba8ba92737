"""`tiny`: its tokenizer, that it copies, and that every trainer takes it."""

import json
import logging

import gymnasium as gym
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scripted import answer, search

import mtrl
from mtrl.chat.actions import message_text
from mtrl.envs import KeepLastTurns
from mtrl.models.tiny.pretraining import Pretraining, Size
from mtrl.models.tiny.tokenizer import make_tokenizer
from mtrl.rollouts.demonstrations import demonstration
from mtrl.runs.folder import RunFolder
from mtrl.trainers.catalog import trainers

ONE_HOP = {"model": "tiny", "options": {"hops": 1}, "device": "cpu"}


@pytest.fixture(scope="module")
def tokenizer():
    env = gym.make("mtrl/search-qa", split="train").unwrapped
    chats = (demonstration(env, task) for task in range(400))
    return make_tokenizer([list(map(message_text, chat)) for chat in chats], pieces=128)


def test_boilerplate_is_one_token_and_a_new_name_reads_the_same_everywhere(tokenizer):
    for task in gym.make("mtrl/search-qa", split="test").unwrapped.tasks[:100]:
        name = task.answers[0]
        spelling = tokenizer.encode(name)
        assert tokenizer.encode(search(name))[1:-1] == spelling
        assert tokenizer.encode(answer(name))[1:-1] == spelling
        assert str(spelling)[1:-1] in str(tokenizer.encode(task.evidence[-1].text))


@given(st.text())
def test_any_text_survives_the_tokenizer(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text), clean_up_tokenization_spaces=False) == text


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("tiny-run")
    return out, mtrl.train("mtrl/search-qa", out=out, steps=15, **ONE_HOP)


def test_it_copies_names_that_it_never_saw_and_rl_draws_out_the_rest(trained):
    out, result = trained
    assert result["scores"]["base"]["evidence"] > 0.9  # the query must spell the held-out name
    assert result["scores"]["base"]["success"] < 0.75
    assert result["gain"]["interval"][0] > 0.05
    assert RunFolder(out).read_config()["model"] == "tiny"


def test_it_is_made_once_and_its_checkpoints_load(trained, caplog):
    out, result = trained
    with caplog.at_level(logging.INFO, "mtrl"):
        base = mtrl.evaluate("mtrl/search-qa", **ONE_HOP)
        saved = mtrl.evaluate(
            "mtrl/search-qa", **ONE_HOP | {"model": out / "checkpoints/warmup-000000"}
        )
    assert base["reward"] == saved["reward"] == result["scores"]["base"]["reward"]
    assert "Making" not in caplog.text


@pytest.mark.parametrize("name", trainers())
def test_every_trainer_trains_search_qa_by_its_name_alone(trained, mtrl_, tmp_path, name):
    flags = "--model tiny --options.hops 1 --steps 1 --eval-episodes 1 --tasks-per-step 4"
    flags += " --out run --json"
    flags += f" --teacher {trained[0]}" if name == "distill" else ""
    status, out, _ = mtrl_(f"train mtrl/search-qa --trainer {name} {flags}")
    assert (status, list(json.loads(out)["scores"])) == (0, ["base", "warmup", "final"])
    [(_, metrics)] = RunFolder(tmp_path / "run").read_log("metrics.jsonl")
    assert metrics["grad_norm"] > 0
    before, after = sorted(tmp_path.glob("run/checkpoints/*/weights.safetensors"))
    assert before.read_bytes() != after.read_bytes()


def test_from_single_turns_of_long_episodes_it_learns_the_rarest_action_too():
    env = KeepLastTurns(gym.make("mtrl/long-quest", length=10), turns=2)
    chats = [demonstration(env, task) for task in range(1000)]
    torch.manual_seed(0)
    pretraining = Pretraining(chats[:800], Size())
    pretraining.learn_the_task()
    answers = [chat for chat in chats[800:] if "<answer>" in chat[-1]["content"]]
    assert pretraining.skill(pretraining.rows_of(answers)).imitation > 0.85


def test_longer_chats_do_not_make_it_dearer():
    def work(words):
        chats = [
            [{"role": "user", "content": f"q{n} " * words}, {"role": "assistant", "content": "a"}]
            for n in range(30)
        ]
        pretraining = Pretraining(chats, Size())
        length = len(pretraining.rows_of(chats)[0].ids)
        return pretraining._steps * pretraining._batch_size * length**2

    assert work(1500) < 1.2 * work(150)
    with pytest.raises(mtrl.UsageError, match="no demonstration fits"):
        work(5000)


def test_it_needs_demonstrations(monkeypatch, tmp_path):
    monkeypatch.delattr("mtrl.envs.search.env.SearchQA.demonstrate")
    with pytest.raises(mtrl.UsageError, match="tiny is made from demonstrations"):
        mtrl.train("mtrl/search-qa", out=tmp_path, **ONE_HOP)
