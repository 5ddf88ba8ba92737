"""Tests that start Ray. `test_workers.py` runs them in a network namespace with no way out."""

import os
import socket
import threading

import numpy as np
import psutil
import pytest
from scripted import CHAT, HELPERS, answer, said
from tally_env import Tally
from training import log_of

import mtrl
from benchmarks import env_workers
from benchmarks.scripted_inference import OneSampler, WholeTurns
from mtrl import UsageError
from mtrl.chat.actions import call_text
from mtrl.config.commands import ModelConfig
from mtrl.errors import collected_warnings
from mtrl.rollouts.collector import play
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.remote.cluster import actors_on

ADD, POST, DIE = (call_text(name, {}) for name in ("add", "post", "die"))
mtrl.register(HELPERS / "coin.yaml")
mtrl.register("test/tally", env=Tally, options={"max_turns": 5})


@pytest.fixture(scope="module", autouse=True)
def one_ray():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with actors_on(2, None):
        yield


def played(
    folder, workers, turns=(ADD, POST), options=(), repeatable=True, count=2, address=None, **fields
):
    """The episodes, and the sampler's batches. A turn is drawn from its seed and its context."""
    batches = []

    def generate(asked):
        batches.append([(*params.seed, len(context)) for context, params in asked])
        picks = (np.random.default_rng(key).integers(len(turns)) for key in batches[-1])
        return [[(token, -1.0) for token in said(turns[pick])] for pick in picks]

    folder.mkdir(exist_ok=True)
    options = {"folder": str(folder), **dict(options)}
    where = {"env_workers": workers, "ray_address": address}
    config = ModelConfig(options=options, parallel_episodes=5, **where)
    requests = requests_for(range(count), fields.pop("size", 4), [0], Limits(200), **fields)
    with pool_of("test/tally", config, "all") as envs:
        return play(requests, envs, OneSampler(CHAT, WholeTurns(generate), repeatable)), batches


def with_a_fuse(folder):
    folder.mkdir()
    (folder / "fuse").touch()
    return folder


def posters(folder):
    return (folder / "posts").read_text().split()


def test_ray_listens_only_on_the_loopback_and_has_no_dashboard():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listeners = [c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listeners} == {"127.0.0.1"}
    assert not [p for p in family if "dashboard/dashboard.py" in " ".join(p.cmdline())]
    [server] = (process.environ() for process in family if process.name() == "gcs_server")
    assert (server["RAY_AUTH_MODE"], server["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")


@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("branching", [False, True])
def test_workers_give_the_same_episodes_in_the_same_batches(tmp_path, slow, branching):
    keys = {"turns": (ADD, ADD, ADD, POST, POST, answer("1"), "crash"), "count": 4}
    keys |= {"options": {"slow": slow}, "branching": branching}
    with collected_warnings() as warnings:
        remote = played(tmp_path / "there", 2, **keys)
    assert remote == played(tmp_path / "here", 0, **keys)
    assert {episode.ending for episode in remote[0]} == {"terminated", "turn_limit"}
    assert any(episode.errors for episode in remote[0])
    assert len(set(posters(tmp_path / "there")) - {str(os.getpid())}) == 2
    assert warnings == ["the post is slow."]


def test_a_worker_that_is_killed_changes_no_episode_no_batch_and_no_journal(tmp_path):
    here, there = tmp_path / "here", with_a_fuse(tmp_path / "there")
    assert played(there, 2, journals=there / "j") == played(here, 0, journals=here / "j")
    assert not (there / "fuse").exists()
    assert len(posters(there)) == len(posters(here))
    journals = [{p.name: p.read_text() for p in f.glob("j-*")} for f in (here, there)]
    assert len(journals[0]) == 8
    assert journals[0] == journals[1]


def test_workers_resume_from_journals_and_make_no_call_twice(tmp_path):
    keys = {"turns": (POST,), "journals": tmp_path / "j"}
    unbroken, _ = played(tmp_path, 0, **keys)
    for journal in tmp_path.glob("j-*"):
        journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:4]))
    (tmp_path / "posts").unlink()
    assert played(tmp_path, 2, **keys)[0] == unbroken
    assert len(posters(tmp_path)) == 8 * 3


def test_an_episode_that_cannot_be_replayed_starts_again(tmp_path):
    keys = {"options": {"declared": False, "slow": True}, "repeatable": False}
    there = with_a_fuse(tmp_path / "there")
    episodes, batches = played(there, 2, **keys)
    expected, fewer = played(tmp_path / "here", 0, **keys)
    assert episodes == expected
    assert sum(map(len, batches)) > sum(map(len, fewer))


def test_an_episode_that_always_kills_its_worker_is_left_unscored(tmp_path):
    [episode], _ = played(tmp_path, 2, turns=(DIE,), count=1, size=1)
    assert (episode.ending, episode.failure) == ("failed", "its worker died 3 times in a row")


def test_training_and_evaluation_equal_those_in_one_process(warmed, tmp_path):
    keys = {"model": f"{warmed}/model", "device": "cpu", "max_turn_tokens": 32}
    steps = {"steps": 2, "warmup": 0, "tasks_per_step": 2, "group_size": 4, "eval_episodes": 2}
    logs = []
    for workers in (0, 2):
        run, scored = tmp_path / f"run-{workers}", tmp_path / f"scored-{workers}"
        mtrl.train("test/coin", out=run, env_workers=workers, **keys, **steps)
        mtrl.evaluate("test/coin", out=scored, env_workers=workers, episodes=4, **keys)
        assert any(step.get("grad_norm") for step in log_of(run, "metrics.jsonl", "train"))
        logs.append([log_of(out, "episodes.jsonl") for out in (run, scored)])
    assert all(logs[0])
    assert logs[0] == logs[1]


def test_what_cannot_reach_a_worker_is_named(tiny):
    lock, rows = threading.Lock(), [{"question": "Locked?", "answer": "no"}]
    keys = {"model": tiny, "env_workers": 2, "split": "all"}
    mtrl.register("test/locked", options={"data": rows}, rubric={"free": lambda: lock.locked()})
    with pytest.raises(UsageError, match=r"cannot be sent to env_workers.*lock"):
        mtrl.evaluate("test/locked", **keys)

    class OfThisProcess(mtrl.envs.ChatEnv):
        def load_tasks(self):
            return [mtrl.envs.Task("0", f"Is it {os.getpid()}?")]

    with pytest.raises(UsageError, match="its tasks there are not those that the trainer has"):
        mtrl.evaluate(OfThisProcess, **keys)


def test_the_benchmark_runs_at_a_toy_size(tiny, capsys):
    env_workers.main(episodes=4, turns=2, seconds=0.01, workers=(2,), repeats=1, model=tiny)
    assert capsys.readouterr().out.splitlines()[-1].startswith("| 2 | ")
