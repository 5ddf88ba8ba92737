"""Stand-ins for the programs and GPUs of a server that mtrl starts itself."""

import os

import pytest
from server_programs import KEYS, installed_in, is_alive
from tiny_models import save_model
from training import log_of

import mtrl
from mtrl.models.serving import inference as serving
from mtrl.sampling.servers import client as inference
from mtrl.sampling.servers.process import Gpus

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
