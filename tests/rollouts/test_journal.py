import json
import multiprocessing
import os
import signal
from datetime import date
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import gymnasium as gym
import pytest
import torch
from safetensors.torch import load_file
from scripted import (
    CHAT,
    END,
    HELPERS,
    ScriptedSampler,
    answer,
    needs_namespaces,
    roll_out,
    said,
    search,
)
from tiny_models import PLAIN, make_tokenizer
from training import log_of

import mtrl
from mtrl import UsageError
from mtrl.chat.actions import call_text
from mtrl.chat.renderers.tags import TagRenderer
from mtrl.envs.search.bm25 import BM25
from mtrl.rollouts.limits import Limits

QUEST = "test/posted-quest"
SLOW_TO_IMPORT = ["mtrl.training.api", "transformers.models.llama.modeling_llama", "peft", "pytest"]
mtrl.register(HELPERS / "outside.yaml")


def _call(name, variables, keys):
    os.environ.update(variables)
    getattr(mtrl, name)(QUEST, **keys)


def run(name, out, kills, **keys):
    """Killed at each point in turn, and then to its end. It returns what was posted."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(SLOW_TO_IMPORT)
    mailbox = out.with_suffix(".mail")
    keys = {"out": out, "resume": True, "device": "cpu", "max_turn_tokens": 2, **keys}
    with patch.dict(os.environ, MAILBOX=str(mailbox)):
        for point in kills:
            variables = {"MAILBOX": str(mailbox), "KILL_AT": point}
            process = processes.Process(target=_call, args=(name, variables, keys))
            process.start()
            process.join()
            assert process.exitcode == -signal.SIGKILL
        _call(name, {}, keys)
    return mailbox.read_text().splitlines()


def assert_same_episodes(one, other):
    """A context that is computed again in one pass rounds differently."""
    first, second = (log_of(out, "episodes.jsonl") for out in (one, other))
    logprobs = [
        [p for e in log for t in e["turns"] for p in t.pop("logprobs")] for log in (first, second)
    ]
    assert first == second
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
    return first


def test_a_long_episode_that_is_killed_again_and_again_equals_the_unbroken_one(tiny, tmp_path):
    kills = ["0+", "37", "120+"]
    keys = {"model": tiny, "episodes": 1, "temperature": 1, "options": {"length": 150}}
    unbroken = run("evaluate", tmp_path / "a", [], **keys)
    assert run("evaluate", tmp_path / "b", kills, **keys) == unbroken
    [episode] = assert_same_episodes(tmp_path / "a", tmp_path / "b")
    assert len(episode["turns"]) == len(unbroken) == 150
    assert len({turn["text"] for turn in episode["turns"]}) > 75


@pytest.mark.parametrize(
    "own",
    [{"segment_turns": 4, "steps": 5}, {"steps": 1, "journal": True}],
    ids=["segments", "whole"],
)
def test_training_goes_on_in_the_turn_where_it_was_killed(tiny, tmp_path, own):
    keys = {"model": tiny, "options": {"length": 14}, "warmup": 0, "eval_episodes": 1, **own}
    keys |= {"tasks_per_step": 1, "group_size": 2, "checkpoint_seconds": 0, "trainer": "mt-grpo"}
    unbroken = run("train", tmp_path / "a", [], **keys)
    run("train", tmp_path / "b", [], **keys | {"steps": 0})
    posted = run("train", tmp_path / "b", ["2", "9+"], **keys)
    assert sorted(posted) == sorted(unbroken)
    assert_same_episodes(tmp_path / "a", tmp_path / "b")
    one, other = (load_file(tmp_path / out / "model" / "model.safetensors") for out in "ab")
    torch.testing.assert_close(one, other, atol=1e-4, rtol=0)
    assert len(list((tmp_path / "b" / "journals").iterdir())) == (
        2 if "segment_turns" in own else 0
    )


def roll(name, turns, folder, **options):
    make, sampler = partial(gym.make, name, **options), ScriptedSampler(map(said, turns))
    return roll_out(make, sampler, CHAT, Limits(99), journals=folder / "j")[0]


def interrupt(name, turns, folder, **options):
    with pytest.raises(IndexError):  # the script runs out
        roll(name, turns, folder, **options)
    return folder / "j-0-0.jsonl"


@needs_namespaces
def test_a_sandbox_is_rebuilt_and_the_chat_keeps_its_first_output(tmp_path):
    def python(code):
        return call_text("python", {"code": code})

    journal = interrupt("mtrl/math", [python("import time; x = 6; time.time_ns()")], tmp_path)
    first = json.loads(journal.read_text().splitlines()[1])["result"]["text"]
    episode = roll("mtrl/math", [python("x * 7"), answer("1")], tmp_path)
    assert [m["content"] for m in episode.messages if m["role"] == "tool"] == [first, "42"]


def test_a_search_is_not_made_again_and_a_torn_line_is_dropped(tmp_path, monkeypatch):
    useful = search(gym.make("mtrl/search-qa").unwrapped.tasks[0].evidence[0].title)
    journal = interrupt("mtrl/search-qa", [useful], tmp_path)
    journal.write_bytes(journal.read_bytes() + b'{"version": 1, "tu')
    monkeypatch.delattr(BM25, "retrieve")
    episode = roll("mtrl/search-qa", [answer("x")], tmp_path)
    assert episode.turns[0].rewards["evidence"] > 0
    assert roll("mtrl/search-qa", [], tmp_path) == episode


def test_a_journal_serves_on_the_next_day_though_the_prompt_has_the_date(tmp_path, monkeypatch):
    def on(day, turns):
        clock = SimpleNamespace(now=lambda: date(2026, 1, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        tokenizer = make_tokenizer("{{ strftime_now('%d') }}" + PLAIN)
        renderer = TagRenderer(tokenizer, END, 200, {})
        sampler, make = ScriptedSampler(map(said, turns)), partial(gym.make, "mtrl/search-qa")
        return roll_out(make, sampler, renderer, Limits(99), journals=tmp_path / "j")[0]

    with pytest.raises(IndexError):
        on(1, [search("town")])
    first, _ = on(2, [answer("x")]).turns
    assert (first.text, CHAT.decode(first.prompt_ids)[:2]) == (search("town"), "01")


def test_another_episodes_journal_is_dropped_and_another_version_refused(tmp_path):
    journal = interrupt("mtrl/search-qa", [search("town")], tmp_path)
    assert len(roll("mtrl/search-qa", [answer("x")], tmp_path, world_seed=1).turns) == 1
    journal.write_text(journal.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UsageError, match="line 1: not a journal entry of version 1"):
        roll("mtrl/search-qa", [], tmp_path)


def test_an_evaluations_folder_is_neither_overwritten_nor_resumed_with_other_keys(tiny, tmp_path):
    evaluate = partial(mtrl.evaluate, "mtrl/search-qa", out=tmp_path)
    result = evaluate(model=tiny, episodes=2, max_turn_tokens=4)
    assert evaluate(resume=True) == result
    with pytest.raises(UsageError, match="already holds an evaluation"):
        evaluate(model=tiny)
    with pytest.raises(UsageError, match="its episodes is 2, not 3"):
        evaluate(resume=True, episodes=3)
