"""The life of a server that mtrl starts itself: its start, its work, its faults and its end."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from server_programs import is_alive
from tiny_models import save_model
from training import log_of

import mtrl
from mtrl import EnvFailure, UsageError
from mtrl.runs.checkpoints import Checkpoints
from mtrl.runs.folder import RunFolder
from mtrl.sampling.servers import process as server_process
from mtrl.trainers.learner import Learner

pytestmark = pytest.mark.skipif(os.name != "posix", reason="mtrl starts no server on Windows")


def is_of_training(body):
    asked = body.get("sampling_params", body)
    return asked.get("temperature") and not asked.get("ignore_eos")


@pytest.mark.parametrize("lora_rank", [6, 0])
@pytest.mark.parametrize("sampler", ["vllm", "sglang"])
def test_a_server_on_the_trainers_gpu_sleeps_through_every_update(
    train, programs, gpus, monkeypatch, caplog, sampler, lora_rank
):
    gpus(["0"])
    asleep, update, events = [], Learner.update, []

    def watched_update(*args):
        asleep.append(programs.started[0].asleep)
        return update(*args)

    def watch(server):
        server.before = lambda route, body: events.append(route)

    programs.on_start = watch
    monkeypatch.setattr(Learner, "update", watched_update)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("freed"))
    keys = {"warmup": 2, "steps": 2, "temperature": 0.7, "max_staleness": 1}
    steps = train(sampler=sampler, lora_rank=lora_rank, **keys)

    assert [(step["staleness"], step["ratio_gap"] < 1e-3) for step in steps] == [(0, True)] * 2
    assert len(asleep) >= 3 and all(asleep)
    wakings = [n for n, e in enumerate(events) if e in ("/wake_up", "/resume_memory_occupation")]
    assert [events[n - 1] for n in wakings] == ["freed"] * len(wakings)
    assert len(wakings) >= 5  # three scorings and two steps
    assert "max_staleness has no effect" in caplog.text
    [server] = programs.started
    if sampler == "vllm":  # 60 GB less a tenth of the GPU
        assert server.flags.gpu_memory_utilization == pytest.approx(52 / 80, abs=1e-3)
    else:
        assert server.flags.mem_fraction_static == pytest.approx(0.85 * 52 / 60, abs=1e-3)


def test_requests_to_its_own_server_bypass_a_proxy(train, programs, monkeypatch):
    monkeypatch.setenv("http_proxy", programs.url)  # which would fail on such a request
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert len(train(sampler="vllm")) == 1
    assert programs.started[0].environment["no_proxy"] == "127.0.0.1"


def test_a_failed_start_shows_the_log_and_leaves_the_folder_free(mtrl_, coin, model, programs):
    line = f"train {coin} --model {model} --out run --steps 0 --warmup 0 --eval-episodes 1"
    line += f" --max-turn-tokens 2 --sampler vllm --server-program {programs.folder}/vllm"
    status, _, error = mtrl_(f"{line} --server-args=--no-such-flag")
    assert status == 1
    assert "exited with status 3 before it was ready" in error
    assert "unrecognized arguments: --no-such-flag" in error
    assert mtrl_(line)[0] == 0


def test_the_first_error_of_a_long_log_is_shown(train, programs):
    programs.fate, programs.log = "exit", "torch.OutOfMemoryError: no room\n" + "frame\n" * 40
    with pytest.raises(EnvFailure, match=r"OutOfMemoryError: no room\n  \.\.\.(\n  frame){15}$"):
        train(sampler="vllm")


def test_a_server_that_never_gets_ready_is_stopped(train, programs, monkeypatch):
    programs.fate = "hang"
    monkeypatch.setattr(server_process, "monotonic", lambda: 1e4 * bool(programs.pids))
    with pytest.raises(EnvFailure, match="not ready after 1800 s"):
        train(sampler="sglang")
    assert len(programs.pids) == 2


@pytest.mark.parametrize("fault", ["exits", "ignores the LoRA"])
def test_auto_falls_back_with_a_notice(train, programs, gpus, caplog, fault):
    gpus(["0"])
    programs.fate = "exit" if fault == "exits" else "serve"
    programs.on_start = lambda server: setattr(server, "ignored", "lora")
    [step] = train()
    assert "staleness" not in step
    assert "using the built-in sampler, because the vLLM server" in caplog.text


def kill_in_training(server):
    def kill_once(route, body):
        if is_of_training(body) and is_alive(server.pid):
            os.kill(server.pid, signal.SIGKILL)

    server.before = kill_once


def test_a_server_that_dies_is_restarted_and_no_episode_is_lost(train, programs, gpus, caplog):
    gpus(["0"])
    programs.on_start = lambda server: len(programs.started) == 1 and kill_in_training(server)
    steps = train(sampler="vllm", steps=2, warmup=2)
    assert [(s["failed_episodes"], s["ratio_gap"] < 1e-3) for s in steps] == [(0, True)] * 2
    assert len(programs.started) == 2
    assert "exited with status 137" in caplog.text


def test_a_second_death_ends_the_run_which_can_go_on_without_a_server(train, programs):
    programs.on_start = kill_in_training
    with pytest.raises(EnvFailure, match=r"status 137\. Its log, .*server\.log, ends:\n  Loading"):
        train(sampler="sglang")
    assert len(programs.started) == 2
    assert len(train(sampler="local", resume=True)) == 1


def test_an_interrupt_stops_the_server(train, programs, monkeypatch):
    def interrupt(*args):
        assert all(map(is_alive, programs.pids))
        raise KeyboardInterrupt

    monkeypatch.setattr(Learner, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(sampler="vllm")
    assert len(programs.pids) == 2 and not any(map(is_alive, programs.pids))


OWNER = """
import pathlib, sys
from mtrl.sampling.servers.client import ServerSpec
from mtrl.sampling.servers.process import ServerProcess
from mtrl.sampling.servers.vllm import VLLM
program, model, log = sys.argv[1:]
ServerProcess(VLLM, program, ServerSpec(model, "float32", None), [], pathlib.Path(log)).start()
print("torch" in sys.modules, flush=True)
input()
"""


def test_the_server_does_not_outlive_an_owner_that_is_killed(programs, model, tmp_path):
    command = [sys.executable, "-c", OWNER, programs.folder / "vllm", model, tmp_path / "log"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"False\n"
        pids = [child.pid for child in psutil.Process(owner.pid).children(recursive=True)]
        assert set(programs.pids) < set(pids)
        owner.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("sampler", ["vllm", "sglang"])
def test_eval_starts_a_server_for_each_model(train, coin, programs, gpus, tmp_path, sampler):
    train(steps=2, learning_rate=0.1)
    run = tmp_path / "run"
    gpus(["0"])

    checkpoint, running = Checkpoints(RunFolder(run)).latest(), []
    programs.on_start = lambda _: running.append(sum(map(is_alive, programs.pids)))

    def turns(name, **keys):
        keys |= {"episodes": 2, "max_turn_tokens": 8, "device": "cpu", "precision": "fp32"}
        mtrl.evaluate(coin, model=run, sampler=name, out=tmp_path / name, **keys)
        episodes = log_of(tmp_path / name, "episodes.jsonl")
        return [[turn["ids"] for turn in episode["turns"]] for episode in episodes]

    assert turns(sampler, against=checkpoint) == 2 * turns("local")
    assert running == [2, 2]  # the first server and its worker have ended before the second starts
    of_the_run, of_the_checkpoint = programs.started
    assert (of_the_run.flags.model, of_the_run.flags.enable_lora) == (str(run / "model"), False)
    assert of_the_checkpoint.flags.enable_lora


def test_a_lora_on_a_mixture_of_experts_is_served_whole(train, programs, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = save_model(tmp_path / "moe", "qwen3_moe", initializer_range=0.2, **experts)
    keys = {"model": model, "lora_rank": 8, "max_staleness": 0}
    with pytest.raises(UsageError, match="SGLang cannot load a LoRA on the fused experts"):
        train(sampler="sglang", **keys)
    programs.on_start = lambda server: setattr(server, "ignored", "experts")
    with pytest.raises(UsageError, match="ignores all or part of the LoRA"):
        train(sampler="vllm", **keys)
    programs.on_start = lambda server: None
    steps = train(sampler="vllm", steps=2, **keys)
    assert [step["ratio_gap"] < 1e-3 for step in steps] == [True] * 2
