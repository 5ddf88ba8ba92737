"""The shell of `mtrl/terminal`: what lasts, its limits, and what it cannot reach."""

import json
import random
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from uuid import uuid4

import gymnasium as gym
import psutil
import pytest
from chat_servers import completion, scripted_server
from harbor_tasks import needs_a_shell, passes_if, run, write_task  # noqa: F401

import mtrl
from benchmarks import terminal as benchmark
from mtrl import UsageError
from mtrl.envs.sandbox import local_shell
from mtrl.envs.sandbox.inside import launcher

EVERYTHING = (
    "pwd; umask; declare -p x list; type greet; alias; find /app /usr/local/bin/mine "
    "-printf '%p %y %m %n %l %T@\\n'; find /app -type f -exec md5sum {} +"
)


@pytest.fixture
def make():
    with ExitStack() as stack:

        def made(**options):
            env = stack.enter_context(gym.make("mtrl/terminal", **{"max_turns": 99} | options))
            env.reset(options={"task": 0})
            return env.unwrapped

        yield made


@pytest.fixture
def listener():
    """Its port, and the lines that it has been sent. It answers each, so none is late."""
    heard = []

    def serve():
        while True:
            try:
                connection, _ = server.accept()
            except OSError:
                return
            with connection:
                heard.append(connection.recv(99).decode().strip())
                connection.sendall(b"heard\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1], heard
        server.shutdown(socket.SHUT_RDWR)


def telling(port, word):
    return f"{{ echo {word} >&3; read -u 3; }} 3<>/dev/tcp/127.0.0.1/{port}"


def sleepers(seconds):
    """A test knows its own processes by how long they sleep."""
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", seconds]]


def test_it_lasts_as_a_terminal_does(make):
    env = make()
    assert run(env, "cd /tmp; x=1; export y=2; f() { echo $x; }; alias g=f") == "(no output)"
    assert run(env, "pwd; g; sh -c 'echo $x$y'") == "/tmp\n1\n2"
    assert run(env, "x=3; echo bye >&2; exit 4") == "bye\n[exit status 4]"
    assert run(env, "set -e; x=$((x + 1)); false; echo never") == "[exit status 1]"
    assert run(env, "false; cat; echo $x | tee >(wc -l)") == "4\n1"
    assert "unexpected EOF" in run(env, "echo 'open")
    assert run(env, r"printf '\xff'") == "�"
    assert "NUL" in run(env, "echo \0")
    run(env, "mkfifo pipe; (read word < pipe; echo $word > said) &")
    assert run(env, "echo hi > pipe; until [ -s said ]; do sleep 0.01; done; cat said") == "hi"
    env.reset(options={"task": 0})
    assert run(env, "echo $x; ls /tmp; pwd") == "\n/app"


def test_long_output_keeps_both_ends(make):
    shown = run(make(max_result_chars=300), "seq 1000")
    assert shown.startswith("1\n2\n") and shown.endswith("999\n1000") and "more characters" in shown


def test_a_command_past_a_limit_is_stopped_and_the_files_stay(make):
    env = make(max_seconds=2, max_output_bytes=1000, max_memory_mb=64, max_processes=8)
    run(env, "x=kept")
    assert "more than 2 s" in run(env, "touch early; sleep 9.1")
    assert not sleepers("9.1")
    assert "more than 1,000 bytes" in run(env, "seq 100000")
    hoard = "(head -c 40M /dev/zero; sleep 5) | tail -c 40M > /dev/null"
    assert "more than 64 MB" in run(env, f"{hoard} & {hoard}")
    assert "memory exhausted" in run(env, "head -c 99M /dev/zero | tail -c 99M > /dev/null")
    assert "fork" in run(env, "sh -c 'for n in 1 2 3 4 5 6 7 8 9 10; do sleep 9.2 & done'")
    assert 0 < len(sleepers("9.2")) < 8
    assert {process.status() for process in sleepers("9.2")} == {psutil.STATUS_STOPPED}
    assert run(env, "echo $x earl*") == "kept early"
    env.close()
    assert not sleepers("9.2")


def test_the_disk_has_a_limit_and_files_that_cannot_be_kept_undo_their_command(make):
    env = make(max_disk_mb=1)
    run(env, "x=kept; head -c 600K /dev/zero > a")
    assert "No space left" in run(
        env, "head -c 900K /dev/zero > /usr/local/bin/b; rm /usr/local/bin/b"
    )
    assert "larger than the disk" in run(env, "x=lost; truncate -s 900K holes1 holes2")
    assert "longer than" in run(env, "mkdir -p $(printf 'folder/%.0s' {1..200})")
    assert run(env, "echo $x hole* fold*; wc -c < a") == "kept hole* fold*\n614400"
    replies = [run(env, "head -c 900K /dev/urandom > a") for _ in range(5)]
    assert ["written too much" in reply for reply in replies] == [False] * 4 + [True]


def test_a_sandbox_that_dies_costs_one_command(make):
    env = make()
    run(env, "touch mine; sleep 9.3 &")
    sleepers("9.3")[0].parent().kill()
    assert "undone" in run(env, "rm mine")
    assert run(env, "ls mine") == "mine"


def test_it_sees_nothing_of_the_host_and_changes_nothing_there(
    make, tmp_path, monkeypatch, listener
):
    monkeypatch.setenv("MY_TOKEN", "swordfish")
    (secret := tmp_path / "secret").write_text("swordfish")
    env, (port, heard), name = make(max_processes=63), listener, f"/usr/local/bin/{uuid4().hex}"
    assert "swordfish" not in run(env, f"env; cat {secret} /proc/*/environ")
    assert run(env, f"ls -A /home /root | xargs; [ -e {__file__} ]").startswith(
        "/home: /root:\n[exit"
    )
    assert run(env, "cat /proc/[0-9]*/comm") == "bash"
    assert run(env, "grep CapEff /proc/self/status").endswith("01b")
    assert "refused" in run(env, telling(port, "hello")) and not heard
    assert run(env, f"echo mine > {name}; cat {name}") == "mine"
    assert not Path(name).exists()


def test_a_folder_of_tasks_among_the_programs_is_hidden(make, monkeypatch):
    with TemporaryDirectory() as system:
        Path(system).chmod(0o755)  # for root, the sandbox runs as nobody
        Path(system, "manual").write_text("shown")
        monkeypatch.setattr(local_shell, "SYSTEM", (*local_shell.SYSTEM, system))
        env = make(data=write_task(Path(system, "tasks")), max_processes=62)
        assert run(env, f"cd {system}; cat manual; ls -A tasks") == "shown"


def test_where_the_kernel_refuses_it_says_why_and_runs_nothing(make, monkeypatch, tmp_path):
    with pytest.raises(UsageError, match="sandbox"):
        make(sandbox="unconfined")
    start = launcher.START
    for sabotage, cause in [
        ("import inside.isolation as i; i._NAMESPACES = -1;", "unshare: Invalid argument"),
        ("import inside.system as s; s._MOUNT_SETATTR = -1;", "not implemented"),
    ]:
        monkeypatch.setattr(launcher, "START", start.replace("del sys", sabotage + "del sys"))
        with pytest.raises(UsageError, match=f"{cause}.*never runs unconfined"):
            run(make(max_processes=len(cause)), f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("seed", range(3))
def test_a_branch_has_the_same_files_and_variables_and_runs_no_command_again(make, listener, seed):
    (port, heard), rng = listener, random.Random(seed)
    env, twin = make(network=True), make(network=True)
    changes = [
        *("head -c 9 /dev/urandom >> {}", "mkdir -p {}/{}", "mv {} {}", "rm -r {}", "ln {} {}"),
        *("ln -s {}/ {}", "chmod 4000 {}", "mkfifo {}.pipe", "touch {} $'\\xff\\n'", "cp -a {} {}"),
    ]
    run(env, "x=$RANDOM; declare -A list=([a]=$'\\n'); greet() { :; }; alias l=ls; umask 77")
    for number in range(6):
        some = (change.format(*rng.sample("abcd", 2)) for change in rng.choices(changes, k=8))
        run(env, f"{'; '.join(some)}; {telling(port, number)}")
    run(env, "date +%N > /usr/local/bin/mine; cd /tmp")
    snapshot, seen = env.snapshot(), run(env, EVERYTHING)
    run(env, "rm -r /app; x=changed")
    for copy in (env, twin):
        copy.restore(snapshot)
        assert run(copy, EVERYTHING) == seen
    assert heard == list("012345")


@pytest.mark.slow
def test_500_turns_that_are_killed_at_300_resume_and_no_command_runs_twice(tmp_path, listener):
    port, heard = listener
    checks = 'seq 499 | cmp - /app/numbers && [ "$(cat /app/last)" = "$(cat /app/first)" ]'
    solution = "seq 499 > numbers; touch first last"
    write_task(
        tmp_path / "task", {"tests/test.sh": passes_if(checks), "solution/solve.sh": solution}
    )

    def reply(body):
        if (turn := len(heard) + 1) == 300 and process.poll() is None:
            process.kill()
            process.wait()
        if turn == 500:
            return completion("Done.")
        first = "x=$RANDOM$RANDOM; echo $x > first; mkdir deep; cd deep;" * (turn == 1)
        command = f"{first} echo $((++n)) >> ../numbers; echo $x > ../last; {telling(port, '$n')}"
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        answer = completion()
        answer["choices"][0]["message"]["tool_calls"] = [{"id": "1", "function": function}]
        return answer

    with scripted_server(reply) as server:
        keys = {"base_url": server.url, "model": "m", "out": str(tmp_path / "out"), "split": "all"}
        keys |= {"data": str(tmp_path / "task"), "episodes": 1, "keep_turns": 2}
        keys |= {"options": {"network": True, "max_turns": 500}}
        program = f"import mtrl; mtrl.evaluate('mtrl/terminal', **{keys})"
        process = subprocess.Popen([sys.executable, "-c", program])
        assert (process.wait(), len(heard)) == (-9, 299)
        result = mtrl.evaluate("mtrl/terminal", out=tmp_path / "out", resume=True)
    assert heard == [str(number) for number in range(1, 500)]
    assert result["success"] == 1


def test_the_benchmark_runs_at_a_toy_size(capsys):
    benchmark.main(rounds=1, turns=2)
    assert capsys.readouterr().out.count(" ms |") == 4
