"""Servers that mtrl starts itself: choosing one, placing it, and its life from start to stop."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import yaml
from server_programs import installed_in
from tiny_models import save_model
from training import log_of

import mtrl
from mtrl import EnvFailure, UsageError
from mtrl.models.serving import inference as serving
from mtrl.progress import Progress
from mtrl.rollouts.servers import client as inference
from mtrl.rollouts.servers import process as server_process
from mtrl.rollouts.servers.process import Gpus
from mtrl.runs.checkpoints import Checkpoints
from mtrl.runs.folder import RunFolder
from mtrl.trainers import api, loop
from mtrl.trainers.learner import Learner

pytestmark = pytest.mark.skipif(os.name != "posix", reason="mtrl starts no server on Windows")

KEYS = {
    "trainer": "training:by_parity",
    "warmup": 0,
    "steps": 1,
    "tasks_per_step": 1,
    "eval_episodes": 1,
    "max_turn_tokens": 4,
    "learning_rate": 1e-2,
    "device": "cpu",
}
GB = 10**9


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    hidden = {"do_sample": True, "top_k": 2, "temperature": 0.1}
    folder = tmp_path_factory.mktemp("served")
    return str(save_model(folder, generation=hidden, initializer_range=0.2))


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """They are first on the PATH. None of their processes may outlast a test."""
    monkeypatch.setattr(inference, "RETRIES", 0)
    with installed_in(tmp_path / "bin") as programs:
        monkeypatch.setenv("PATH", f"{programs.folder}{os.pathsep}{os.environ['PATH']}")
        yield programs
    assert not any(map(is_alive, programs.pids))


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing them would take most of these tests' time."""
    monkeypatch.setattr(loop, "draw_curve", lambda *_: None)


@pytest.fixture
def gpus(monkeypatch):
    """Pretend that the machine has GPUs, each with 60 of its 80 GB free."""

    def pretend(training, spare=()):
        monkeypatch.setattr(serving, "find_gpus", lambda device: Gpus(training, spare))
        monkeypatch.setattr(serving, "free_memory", lambda: (60 * GB, 80 * GB))

    return pretend


@pytest.fixture
def train(coin, model, tmp_path):
    def run(**keys):
        mtrl.train(coin, out=tmp_path / "run", **{"model": model, **KEYS, **keys})
        return log_of(tmp_path / "run", "metrics.jsonl", "train")

    return run


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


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
    assert [events[n - 1] for n in wakings] == ["freed"] * 5  # three scorings and two steps
    assert "max_staleness has no effect" in caplog.text
    [server] = programs.started
    if sampler == "vllm":  # 60 GB less a tenth of the GPU
        assert server.flags.gpu_memory_utilization == pytest.approx(52 / 80, abs=1e-3)
    else:
        assert server.flags.mem_fraction_static == pytest.approx(0.85 * 52 / 60, abs=1e-3)


def test_auto_starts_vllm_on_spare_gpus_and_samples_ahead(
    train, programs, gpus, model, tmp_path, monkeypatch
):
    gpus(["4"], ["5", "6", "7"])
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    steps = train(steps=2, server_args="--max-model-len '300'")

    assert [step["staleness"] for step in steps] == [0, 1]
    [server] = programs.started
    flags, environment = server.flags, server.environment
    assert (flags.model, flags.host, flags.max_model_len) == (model, "127.0.0.1", "300")
    assert (environment["CUDA_VISIBLE_DEVICES"], flags.tensor_parallel_size) == ("5,6", 2)
    assert (flags.enable_sleep_mode, environment["VLLM_NO_USAGE_STATS"]) == (False, "1")
    unwanted = {"TORCHELASTIC_USE_AGENT_STORE", "LOCAL_RANK", "VLLM_SERVER_DEV_MODE"}
    assert not unwanted & environment.keys()
    run = tmp_path / "run"
    assert len(server.key) >= 32 and server.key not in (run / "config.yaml").read_text()
    assert [path.name for path in run.glob("serve*")] == ["server.log"]
    assert (run / "server.log").read_text() == "Loading the model.\n"


def test_requests_to_its_own_server_bypass_a_proxy(train, programs, monkeypatch):
    monkeypatch.setenv("http_proxy", programs.url)  # which would fail on such a request
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert len(train(sampler="vllm")) == 1
    assert programs.started[0].environment["no_proxy"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("training", "spare", "wanted", "heads", "taken"),
    [
        ("0", "", None, [28, 4], "0"),
        ("0", "1234567", None, [28, 4], "1234"),
        ("0", "1234567", None, [9, 3], "1"),
        ("0", "1234567", 3, [9, 3], "123"),
        ("0", "1", 0, [28, 4], "0"),
        ("012345", "67", None, [28, 4], "67"),
        ("01234567", "", None, [28, 4], "0123"),
    ],
)
def test_the_server_gets_as_many_gpus_as_its_heads_allow(training, spare, wanted, heads, taken):
    assert Gpus(training, spare).for_server(wanted, heads) == taken


def test_spare_gpus_are_the_visible_ones_without_a_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,2, GPU-ab")
    assert serving.find_gpus("auto") == Gpus(["7"], ["2", "GPU-ab"])
    assert serving.find_gpus("cpu") == Gpus()
    launched = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    assert serving.find_gpus("cuda") == Gpus(["7", "2"], ["GPU-ab"])


def test_a_gpu_that_the_trainer_fills_is_not_shared(train, gpus, monkeypatch):
    gpus(["0"])
    monkeypatch.setattr(serving, "free_memory", lambda: (500_000, 10**6))
    with pytest.raises(UsageError, match="leaves no memory for a server"):
        train(sampler="vllm", lora_rank=0, trainer="ppo")


@pytest.mark.parametrize(
    "keys",
    [{"trainer": "sft"}, {"trainer": "trl-grpo"}, {"precision": "fp32"}],
    ids=str,
)
def test_auto_keeps_the_built_in_sampler_where_a_server_does_not_suit(
    train, programs, gpus, caplog, keys
):
    gpus(["0"])
    train(steps=0, server_gpus=0, **keys)
    assert programs.pids == []
    assert "server_gpus has no effect" in caplog.text


def test_auto_starts_nothing_on_a_cpu_without_vllm_or_in_a_comparison(
    coin, model, programs, gpus, tmp_path, monkeypatch
):
    def samples_on_a_server(**options):
        keys = KEYS | {"model": model}
        with api.open_run(coin, keys, tmp_path / "run", True, Progress(), **options):
            return bool(programs.pids)

    assert not samples_on_a_server(is_alone=True)
    gpus(["0"])
    assert not samples_on_a_server()
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert not samples_on_a_server(is_alone=True)


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (None, {"trainer": "trl-grpo"}, "trl-grpo cannot be combined with sampler vllm"),
        ("mtrl/ask-and-tell", {"models": {"teller": "other"}}, "a server holds one model"),
        (None, {"server_program": "missing/vllm"}, "missing/vllm is not a program"),
        (None, {"server_gpus": 1}, "no rank trains on is 0"),
        (None, {"server_args": "--api_key=secret"}, "leave out --api-key"),
        (None, {"server_args": "--port 1"}, "leave out --port"),
        (None, {"server_args": "'--seed"}, "No closing quotation"),
        (None, {"sglang_url": "http://127.0.0.1:1"}, "does not go with the sampler vllm"),
        (None, dict.fromkeys(["vllm_url", "sglang_url"], "http://127.0.0.1:1"), "not both"),
    ],
)
def test_a_choice_that_cannot_work_is_refused_before_a_model_loads(
    coin, tmp_path, env, keys, message
):
    with pytest.raises(UsageError, match=message):
        mtrl.train(env or coin, model=tmp_path, out=tmp_path / "run", sampler="vllm", **keys)


def test_a_server_that_is_not_installed_is_named(train, programs, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(UsageError, match="install SGLang, or name its program in server_program"):
        train(sampler="sglang")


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
from mtrl.rollouts.servers.client import ServerSpec
from mtrl.rollouts.servers.process import ServerProcess
from mtrl.rollouts.servers.vllm import VLLM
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


def test_a_run_from_before_these_keys_resumes_on_the_built_in_sampler(
    train, programs, gpus, tmp_path
):
    train()
    path = tmp_path / "run" / "config.yaml"
    stored = yaml.safe_load(path.read_text())
    old = {k: v for k, v in stored.items() if not k.startswith(("sampler", "server_", "sglang_"))}
    path.write_text(yaml.safe_dump(old | {"version": 1}))
    gpus(["0"])
    assert len(train(steps=2, resume=True)) == 2
    assert programs.pids == []


@pytest.mark.parametrize("sampler", ["vllm", "sglang"])
def test_eval_on_a_server_gives_the_same_turns(train, coin, programs, gpus, tmp_path, sampler):
    train(steps=2, learning_rate=0.1)
    run = tmp_path / "run"
    gpus(["0"])

    def turns(model, name):
        out = tmp_path / f"{name}-{model.name}"
        keys = {"episodes": 2, "max_turn_tokens": 8, "device": "cpu", "precision": "fp32"}
        mtrl.evaluate(coin, model=model, sampler=name, out=out, **keys)
        return [[turn["ids"] for turn in e["turns"]] for e in log_of(out, "episodes.jsonl")]

    checkpoint = Checkpoints(RunFolder(run)).latest()
    assert turns(run, sampler) == turns(checkpoint, sampler) == turns(run, "local")
    of_the_run, of_the_checkpoint = programs.started
    assert (of_the_run.flags.model, of_the_run.flags.enable_lora) == (str(run / "model"), False)
    assert of_the_checkpoint.flags.enable_lora


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"against": "other"}, "one model"), ({"base_url": "http://127.0.0.1:1"}, "running server")],
)
def test_eval_refuses_a_server_that_it_cannot_use(coin, tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        mtrl.evaluate(coin, model=tmp_path, sampler="vllm", **keys)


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
