"""Whether mtrl starts a server, and on which GPUs."""

import os
import re
import sys

import pytest
import torch
import yaml
from chat_servers import scripted_server
from server_programs import KEYS
from sums_env import agent, register

import mtrl
from mtrl import UsageError
from mtrl.models.serving import inference as serving
from mtrl.runtime.progress import Progress
from mtrl.sampling.servers.process import Gpus
from mtrl.training import api

pytestmark = pytest.mark.skipif(os.name != "posix", reason="mtrl starts no server on Windows")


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


def test_a_run_from_before_these_keys_resumes_on_the_built_in_sampler(
    train, programs, gpus, tmp_path
):
    train()
    path = tmp_path / "run" / "config.yaml"
    stored = yaml.safe_load(path.read_text())
    old = {k: v for k, v in stored.items() if not k.startswith(("sampler", "server_", "sglang_"))}
    path.write_text(yaml.safe_dump(old | {"version": 1}))
    (tmp_path / "run" / "fingerprint.json").unlink()  # which that release did not write
    gpus(["0"])
    assert len(train(steps=2, resume=True)) == 2
    assert programs.pids == []


def test_a_chat_api_ignores_the_settings_of_a_local_model_with_a_notice(tmp_path, programs, caplog):
    keys = {"sampler": "vllm", "server_gpus": 1, "load_in_4bit": True}
    with scripted_server(agent) as server:
        result = mtrl.evaluate(
            register(tmp_path), model="m", base_url=server.url, episodes=2, **keys
        )
    assert (result["success"], programs.pids) == (1, [])
    noted = re.findall(r"Note: (\w+) has no effect, because base_url", caplog.text)
    assert sorted(noted) == sorted(keys)
