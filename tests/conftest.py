import gc
import os
import shutil
from pathlib import Path
from unittest.mock import patch

os.environ["OMP_NUM_THREADS"] = "1"  # the test files run side by side
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    """Most tests hold results to the rounding of a CPU, so only `-m gpu` gets to see a GPU."""
    if config.option.markexpr != "gpu" or not shutil.which("nvidia-smi"):
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no process ends the run alone."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MTRL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Or the garbage collector walks through every imported library, again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def short_endings():
    """The curve and the check of the last weights take longer than a small run does."""
    from mtrl.training.selection import find_fallback

    no_check = patch("mtrl.training.selection.find_fallback", lambda *_: None)
    with patch("mtrl.training.loop.draw_curve", lambda *_: None), no_check:
        yield find_fallback


@pytest.fixture
def with_curves(monkeypatch):
    from mtrl.runs.plots import draw_curve

    monkeypatch.setattr("mtrl.training.loop.draw_curve", draw_curve)


@pytest.fixture
def with_a_full_check(monkeypatch, short_endings):
    monkeypatch.setattr("mtrl.training.selection.find_fallback", short_endings)


@pytest.fixture(scope="session")
def data():
    """Samples of public datasets, which the repository does not hold."""
    folder = os.environ.get("MTRL_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MTRL_TEST_DATA names no folder")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random model."""
    from tiny_models import save_model

    return str(save_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def coin():
    """The name of a registered two-turn environment that a small model can learn."""
    import mtrl

    mtrl.register(Path(__file__).parent / "helpers" / "coin.yaml")
    return "test/coin"


@pytest.fixture(scope="session")
def warmed(coin, tmp_path_factory):
    """A finished sft run on `coin`: its model keeps the format, and calls either side."""
    from tiny_models import save_model

    import mtrl

    folder = tmp_path_factory.mktemp("warmed")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    model = save_model(folder / "random", initializer_range=0.08, **sizes)
    keys = {"lora_rank": 0, "sft_learning_rate": 6e-3, "sft_batch_size": 8, "max_turn_tokens": 32}
    keys["average_weights"] = True  # the last step's weights may lean far to one side
    mtrl.train(coin, trainer="sft", model=model, out=folder / "run", warmup=8, steps=200, **keys)
    return str(folder / "run")


@pytest.fixture
def no_backoff(monkeypatch):
    """A failed request is retried at once, unless the server asks for a pause."""
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0)


@pytest.fixture
def llama_url(tmp_path):
    """Of SmolLM2 on a real OpenAI-compatible server."""
    from chat_servers import SMOLLM2, llama_cpp

    with llama_cpp(SMOLLM2, tmp_path) as url:
        yield url


@pytest.fixture
def mtrl_(capsys, tmp_path, monkeypatch):
    """Run a command line; give its exit status, stdout and stderr."""
    from mtrl.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")

    def run(line):
        try:
            main(line.split())
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def quick_agent_runs(tmp_path, monkeypatch):
    from mtrl.errors import log_once

    monkeypatch.chdir(tmp_path)
    log_once.cache_clear()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("mtrl.envs.agent.env._shown_errors", set())
