"""The sandboxes, as an episode of `mtrl/math` meets them."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

import gymnasium as gym
import psutil
import pytest
from e2b_server import e2b_cloud
from scripted import needs_namespaces
from sums_env import register

from mtrl import EnvFailure, UsageError
from mtrl.chat.actions import call_text
from mtrl.config.commands import ModelConfig
from mtrl.envs.sandbox import e2b
from mtrl.envs.sandbox.inside import launcher
from mtrl.rollouts.environments import pool_of

pytestmark = needs_namespaces


@pytest.fixture
def cloud(monkeypatch):
    with e2b_cloud(monkeypatch) as served:
        yield served


@pytest.fixture
def make(cloud):
    """Every test has the stand-in, so that none can reach E2B's own."""
    with ExitStack() as stack:

        def made(kind="local", **options):
            options = {"starts_per_second": 100} | options
            env = stack.enter_context(gym.make("mtrl/math", sandbox=kind, max_turns=9, **options))
            env.reset(seed=0)
            return env

        yield made


def run(env, code):
    messages, _, terminated, truncated, _ = env.step(call_text("python", {"code": code}))
    assert not (terminated or truncated)
    return messages[-1]["content"]


def processes_of(max_disk_mb):
    """A test knows its own sandboxes by a limit that no other test sets."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "inside.server" in " ".join(process.info["cmdline"] or ())
        and f'"max_disk_mb": {max_disk_mb}' in " ".join(process.info["cmdline"])
    ]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize("kind", ["local", "unconfined", "e2b"])
def test_it_runs_code_as_a_notebook_does(make, kind):
    env = make(kind)
    assert run(env, "x = 6") == "(no output)"
    assert run(env, "print('é', end=' '); x * 7") == "é 42"
    assert run(env, "print(1)\n1 / 0") == (
        "Error: ZeroDivisionError: division by zero (line 2)\nIt printed:\n1"
    )
    assert run(env, "def f(:").startswith("Error: SyntaxError")
    assert run(env, "raise SystemExit(3)").startswith("Error: SystemExit: 3")
    assert run(env, "x") == "6"


@pytest.mark.parametrize("kind", ["local", "unconfined"])
def test_state_lasts_for_an_episode_and_reaches_no_other(make, kind):
    env, beside = make(kind), make(kind)
    look = "import os; 'x' in dir(), os.path.exists('note')"
    run(env, "x = 1; open('note', 'w').close()")
    assert (run(env, look), run(beside, look)) == ("(True, True)", "(False, False)")
    env.reset(seed=0)
    assert run(env, look) == "(False, False)"


SILENT, CHATTY = "while True: pass", "import time\nwhile True: print(1); time.sleep(0.05)"
FLOOD, EXIT = "while True: print('x' * 1000)", "import os; os._exit(0)"
ERRORS = {
    SILENT: "ran for more than 1 s",
    CHATTY: "ran for more than 1 s",
    FLOOD: "printed more than 100,000 bytes",
    EXIT: "ended its interpreter",
}


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        *product(["local", "unconfined", "e2b"], [FLOOD, EXIT]),
        *[("local", SILENT), ("unconfined", CHATTY), ("e2b", SILENT), ("e2b", CHATTY)],
    ],
)
def test_code_that_must_be_stopped_gets_an_error_and_a_new_sandbox(make, kind, code):
    error = ERRORS[code]
    env = make(kind, max_seconds=1 if "ran for" in error else 20)
    assert run(env, code).startswith(f"Error: the code {error}. Its variables and files are lost.")
    assert run(env, "1 + 1") == "2"


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("x = bytearray(300_000_000)", "MemoryError: the memory limit"),
        ("x = []\nwhile True: x.append(bytes(range(250)) * 1000)", "MemoryError"),
        ("for n in range(9): open(str(n), 'wb').write(bytes(900_000))", "No space left"),
        ("open('big', 'wb').write(bytes(9_000_000))", "OSError"),
        ("input()", "EOFError"),
        ("import os; open(os.__file__, 'a')", "Error: "),
    ],
)
def test_a_hog_gets_an_error(make, code, error):
    env = make(max_memory_mb=200, max_disk_mb=2)
    assert error in run(env, code)
    assert run(env, "x = None; 1 + 1") == "2"


def test_runaway_children_are_limited_and_end_with_the_call(make):
    env = make(max_processes=5, max_disk_mb=61)
    code = "import os, time\nfor n in range(50):\n    if not os.fork(): os.setsid(); time.sleep(60)"
    assert run(env, code).startswith("Error: BlockingIOError")
    assert run(env, "n") == "4"
    assert len(processes_of(61)) == 3  # the one that forks them, a keeper and a worker
    env.close()
    env.close()
    assert eventually(lambda: not processes_of(61))


def test_it_sees_no_file_variable_or_port_of_the_users(make, tmp_path, monkeypatch):
    secret = tmp_path / "secret"
    secret.write_text("hidden")
    for path in (tmp_path, secret):
        path.chmod(0o755)
    monkeypatch.setenv("DUMMY_KEY", "hidden")
    env, unconfined = make(), make("unconfined")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        connect = f"import socket; socket.create_connection({listening.getsockname()}).close()"
        assert run(env, connect).startswith("Error: OSError: [Errno 101] Network is unreachable")
        assert run(unconfined, connect) == "(no output)"
    read = f"print(open({str(secret)!r}).read())"
    assert run(env, read).startswith("Error: FileNotFoundError")
    assert run(unconfined, read) == "hidden"
    assert run(env, "import os; os.environ['DUMMY_KEY']").startswith("Error: KeyError")
    assert run(env, "os.chroot('.')").startswith("Error: PermissionError")


def test_installed_packages_can_be_imported(make):
    assert run(make(max_seconds=60), "import numpy; print(numpy.arange(4).sum())") == "6"


def test_sandboxes_run_at_the_same_time(make):
    envs = [make(max_seconds=60) for _ in range(4)]
    code = "import time; begun = time.time(); time.sleep(1); print(begun, time.time())"
    with ThreadPoolExecutor(4) as threads:
        spans = [list(map(float, s.split())) for s in threads.map(run, envs, [code] * 4)]
    assert max(begun for begun, _ in spans) < min(ended for _, ended in spans)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_sandbox_of_either_kind_outlives_its_owner(ending):
    action = call_text("python", {"code": "import os; os.fork()\nwhile True: pass"})
    program = f"""
import gymnasium as gym, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
def play(kind):
    env = gym.make("mtrl:mtrl/math", sandbox=kind, max_seconds=99, max_disk_mb=62)
    env.reset()
    return lambda: env.step({action!r})
threading.Thread(target=play("unconfined"), daemon=True).start()
play("local")()
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as owner:
        try:
            assert eventually(lambda: len(processes_of(62)) == 8)
        finally:
            owner.send_signal(ending)
    assert eventually(lambda: not processes_of(62))


def test_without_namespaces_it_refuses_and_names_the_remedy(make, monkeypatch):
    refuse = "import inside.isolation as i; i._NAMESPACES = -1;"
    monkeypatch.setattr(launcher, "START", launcher.START.replace("del sys", refuse + "del sys"))
    with pytest.raises(UsageError, match=r"unshare: Invalid argument.*sandbox=unconfined"):
        run(make(), "1")


def test_e2b_sandboxes_are_started_ahead_offline_renewed_and_ended(make, cloud, monkeypatch):
    monkeypatch.setattr(e2b, "LEASE_SECONDS", 1)
    env = make("e2b")
    run(env, "x = 1")
    assert eventually(lambda: len(cloud.kernels) == 3 and cloud.renewals)
    assert {(body["allow_internet_access"], body["timeout"]) for body in cloud.created} == {
        (False, 1)
    }
    env.reset()
    assert run(env, "x").startswith("Error: NameError")
    env.close()
    assert not cloud.kernels


@pytest.mark.parametrize("fault", [502, 429, "cut"])
def test_a_fault_of_e2bs_is_not_the_policys(make, cloud, fault):
    cloud.fault = fault
    with pytest.raises(EnvFailure, match="E2B"):
        run(make("e2b"), "1")


@pytest.mark.parametrize("key", ["", "e2b_" + "1" * 40])
def test_a_missing_or_wrong_key_is_named(make, monkeypatch, key):
    monkeypatch.setenv("E2B_API_KEY", key)
    with pytest.raises(UsageError, match="E2B_API_KEY"):
        run(make("e2b"), "1")


@pytest.mark.skipif(not os.environ.get("E2B_API_KEY"), reason="no E2B_API_KEY")
def test_e2b_itself():
    with gym.make("mtrl/math", sandbox="e2b", max_seconds=20) as env:
        env.reset(seed=0)
        assert [run(env, "x = 6"), run(env, "x * 7")] == ["(no output)", "42"]


def test_installed_environments_can_be_neither_imported_nor_read(make, tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    for name in ("mtrl/answers.py", "my_quiz/__init__.py", "my_tools.py", "harmless.py"):
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text("ANSWER = 42\n")
    monkeypatch.setattr(sysconfig, "get_path", lambda kind: str(site))
    register(tmp_path, env="my_quiz:Quiz", tools=["my_tools:hint"])
    env = make(max_disk_mb=63)
    assert run(env, "import harmless; harmless.ANSWER") == "42"
    for name in ("mtrl", "my_quiz", "my_tools"):
        assert "ModuleNotFoundError" in run(env, f"import {name}")
    texts = f"{{p.name for p in pathlib.Path({str(site)!r}).rglob('*.py') if p.is_file()}}"
    assert run(env, f"import pathlib; {texts}") == "{'harmless.py'}"


@pytest.mark.parametrize("kind", ["local", "unconfined"])
def test_the_memory_limit_covers_all_processes_and_counts_shared_pages_once(make, kind):
    env = make(kind, max_memory_mb=256, max_seconds=30)
    pool = "import multiprocessing, time\nwith multiprocessing.Pool({}) as pool: print({})"
    shares = "held = b'x' * 120_000_000\n" + pool.format(4, "pool.map(time.sleep, [0.3] * 4)")
    assert run(env, shares + "\ndel held") == str([None] * 4)
    hoard = "def hoard(_):\n    held = b'x' * 100_000_000; time.sleep(20)\n"
    assert "more than 256 MB" in run(env, hoard + pool.format(6, "pool.map(hoard, range(6))"))
    assert (
        run(env, "def twice(n): return 2 * n\n" + pool.format("", "pool.map(twice, [1])")) == "[2]"
    )


def test_e2b_starts_are_paced_and_a_rate_limit_is_waited_out(make, cloud):
    cloud.refusals = 3
    envs = [make("e2b", starts_per_second=5, max_sandboxes=9) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, envs, ["1"] * 4)) == ["1"] * 4
    assert len(cloud.times) == 4
    assert cloud.times[-1] - cloud.times[0] > 0.3
    cloud.refusals = 2
    assert run(envs[0], "2") == "2"


def test_no_more_episodes_run_than_e2b_has_sandboxes(cloud):
    config = ModelConfig(options={"sandbox": "e2b"})
    for name, most in (("mtrl/math", 20 - 2), ("mtrl/code-edit", (20 - 3 * 2) // 2)):
        with pool_of(name, config, "train") as envs:
            assert envs.parallel_episodes == most
