"""Following docs/tutorial.md in an empty folder.

With MTRL_TEST_WHEEL set to a built wheel, it is also followed word for word, which takes minutes.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from pages import DOCS, blocks_of
from tiny_models import save_model

PAGE = DOCS / "tutorial.md"
pytestmark = pytest.mark.slow


def follow(folder, changes, variables):
    """Give the last command's output. `changes` maps patterns in the page's code to new text."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join(map(str, [folder / ".venv/bin", Path(sys.executable).parent]))
    env = variables | {"PATH": path + os.pathsep + variables["PATH"], "no_proxy": "127.0.0.1"}
    with ExitStack() as servers:
        for _, code, file in blocks_of(PAGE):
            for pattern, text in (changes | {r"\b8000\b": str(port)}).items():
                code = re.sub(pattern, text, code)
            if file:
                (folder / file).write_text(code)
            elif code.startswith("transformers serve"):
                servers.enter_context(serving(code, port, folder, env))
            else:
                command = ["bash", "-e", "-c", code]
                done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
                assert done.returncode == 0, done.stdout + done.stderr
    assert "me/parcels" in (folder / "run.html").read_text(encoding="utf-8")
    return done.stdout


@contextmanager
def serving(code, port, folder, env):
    log, env = folder / "server.log", env | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(
            ["bash", "-c", code], cwd=folder, env=env, stdout=file, stderr=file, process_group=0
        )
    try:
        deadline = time.monotonic() + 180
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                    break
            time.sleep(0.1)
        else:
            pytest.fail(log.read_text())
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_with_a_small_model_it_ends_on_a_served_call_and_an_answer(tmp_path):
    """A random model has time to learn the form of both turns, but not which number to copy."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    model = save_model(tmp_path / "random", initializer_range=0.08, **sizes)
    small = f"--model {model} --lora-rank 0 --warmup 320 --sft-learning-rate 5e-3 --steps 1"
    changes = {
        r".*(venv|pip install).*\n": "",
        r"(?s)--model .*--eval-episodes 40": f"{small} --tasks-per-step 1 --eval-episodes 2",
        r'(--max-turn-tokens|"max_tokens":) 40': r"\1 96",
    }
    out = follow(tmp_path, changes, dict(os.environ))
    assert str(model) in (tmp_path / "run/config.yaml").read_text()
    assert re.fullmatch(r'\{"number": \d+\} -> .+\n<answer>\w+</answer>\n', out)


@pytest.mark.pretrained
@pytest.mark.skipif("MTRL_TEST_WHEEL" not in os.environ, reason="MTRL_TEST_WHEEL names no wheel")
def test_word_for_word_it_ends_on_the_answer_that_it_promises(tmp_path):
    wheel = str(Path(os.environ["MTRL_TEST_WHEEL"]).resolve())
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    out = follow(tmp_path, {r"\bMTRL\b": wheel}, variables)
    call, answer = out.splitlines()
    assert f"It prints `{call}`, and then `{answer}`." in PAGE.read_text(encoding="utf-8")
    scores = json.loads((tmp_path / "run/result.json").read_text())["scores"]
    assert scores["final"]["success"] > scores["warmup"]["success"]
