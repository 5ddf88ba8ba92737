"""Writing Harbor tasks, and playing them."""

from contextlib import closing
from functools import cache

import pytest

from mtrl.chat.actions import call_text
from mtrl.envs.sandbox.interface import ShellOptions
from mtrl.envs.sandbox.local_shell import bare_system
from mtrl.envs.sandbox.shell import Shell
from mtrl.errors import SetupError


@cache
def _refusal():
    try:
        with closing(Shell(ShellOptions())) as shell:
            shell.restore(bare_system())
            shell.run("true")
    except SetupError as error:
        return str(error)


@pytest.fixture(autouse=True)
def needs_a_shell():
    if cause := _refusal():
        pytest.skip(cause)


def passes_if(condition):
    return (
        f"#!/bin/bash\nif {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"
    )


TASK = {
    "task.toml": "",
    "instruction.md": "Write hello to out.txt.",
    "environment/Dockerfile": "FROM ubuntu:24.04\nWORKDIR /app\n",
    "solution/solve.sh": "#!/bin/bash\necho hello > out.txt\n",
    "tests/test.sh": passes_if("grep -q hello out.txt"),
}


def write_task(folder, changes=()):
    """A change to None leaves the file out."""
    for path, content in (TASK | dict(changes)).items():
        if content is not None:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def bash(command):
    return call_text("bash", {"command": command})


def run(env, command):
    messages, _, terminated, truncated, _ = env.step(bash(command))
    assert not (terminated or truncated)
    return messages[-1]["content"]


def reward_of(env, *commands):
    env.reset(options={"task": 0})
    for command in commands:
        run(env, command)
    return env.step("Done.")[1]
