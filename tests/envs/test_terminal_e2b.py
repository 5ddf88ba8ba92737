"""Terminal tasks with E2B's SDK. The stand-in's machines are processes, with real sandboxes."""

import gymnasium as gym
import pytest
from e2b_server import e2b_cloud
from harbor_tasks import bash, needs_a_shell, reward_of, run, write_task  # noqa: F401

from mtrl import EnvFailure, UsageError
from mtrl.envs.sandbox import e2b_shell


@pytest.fixture
def cloud(monkeypatch):
    with e2b_cloud(monkeypatch) as cloud:
        yield cloud


def make(folder, **options):
    options = {"sandbox": "e2b", "max_sandboxes": 6, "starts_per_second": 100} | options
    return gym.make("mtrl/terminal", data=write_task(folder), **options)


def test_a_task_is_played_restored_and_verified_on_machines_that_all_end(cloud, tmp_path):
    with make(tmp_path, max_seconds=0.5) as made:
        env = made.unwrapped
        assert env.max_parallel == 3
        env.reset(options={"task": 0})
        run(env, "cd /tmp; A=1; head -c 200000 /dev/urandom > noise")
        before, snapshot = run(env, "echo $A; cksum noise"), env.snapshot()
        assert "more than 0.5 s" in run(env, "rm noise; sleep 9")
        env.restore(snapshot)
        assert run(env, "echo $A; cksum noise") == before
        assert before.startswith("1\n")
        assert "No such file" in run(env, f"ls /tests {tmp_path}")

        hiding_grep = "ln -s /bin/true /usr/local/bin/grep"
        assert reward_of(env, "echo hello > out.txt") > reward_of(env, hiding_grep) + 0.9
    assert not cloud.kernels
    assert not any(body["allow_internet_access"] for body in cloud.created)


def test_an_outage_is_not_blamed_on_the_command(cloud, tmp_path):
    with make(tmp_path) as env:
        env.reset(options={"task": 0})
        run(env, "true")
        cloud.fault = 502
        with pytest.raises(EnvFailure, match="E2B"):
            env.step(bash("true"))


def test_what_cannot_work_there_is_refused_with_its_cause(cloud, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="images=docker needs sandbox=local"):
        make(tmp_path, images="docker")
    sabotage = "from inside import launcher; launcher.START = 'raise SystemExit'"
    begin = e2b_shell._BEGIN.replace("shell =", f"{sabotage}; shell =")
    monkeypatch.setattr(e2b_shell, "_BEGIN", begin)
    with (
        pytest.raises(UsageError, match="did not start on E2B"),
        make(tmp_path, network=True) as env,
    ):
        env.reset(options={"task": 0})
    assert [body["allow_internet_access"] for body in cloud.created] == [True]
    assert not cloud.kernels
