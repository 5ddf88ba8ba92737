"""Ray and torchrun on two nodes that share no folder. `test_workers.py` runs these tests."""

import shutil
import sys
import time
from pathlib import Path
from unittest.mock import patch

import coin_env  # noqa: F401 (what has been imported is shipped)
import pytest
import torch
from harbor_tasks import bash, write_task
from nodes import ROOT, two_nodes
from safetensors.torch import load_file
from scripted import CHAT, HELPERS, said
from training import log_of

import mtrl
from benchmarks.scripted_inference import OneSampler, WholeTurns
from mtrl.config.commands import ModelConfig
from mtrl.rollouts.collector import play
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits

mtrl.register(HELPERS / "coin.yaml")
PYTHON = ["unshare", "--map-user=1000", "--map-group=1000", sys.executable]  # an ordinary user's
WITH_MTRL = {"PYTHONPATH": str(ROOT), "MTRL_REGISTRY": "coin.yaml"}
KEYS = {"device": "cpu", "max_turn_tokens": 40, "warmup": 2, "eval_episodes": 4, "journal": True}
KEYS |= {"tasks_per_step": 4, "group_size": 4, "lora_rank": 0, "sft_learning_rate": 1e-4}
# Ray is told each node's address, and its home holds a cluster's config. It then neither looks for
# the way to a public address nor asks the clouds' metadata addresses where it is.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
QUIET |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "of-these-two-nodes"}
RAY = """import sys, ray.scripts.scripts as cli
cli.ray_constants.ENABLE_RAY_CLUSTER = True
cli.services.node_ip_address_from_perspective = lambda *_: sys.argv[-1]
cli.main()"""


def flags(keys):
    return [f"--{key.replace('_', '-')}={value}" for key, value in keys.items()]


@pytest.fixture(scope="module")
def nodes(warmed):
    with two_nodes() as nodes:
        for node in nodes:
            shutil.copytree(f"{warmed}/model", node.home / "tiny-model")
        yield nodes


@pytest.fixture(scope="module")
def alone(warmed, tmp_path_factory, short_endings):
    out = tmp_path_factory.mktemp("alone") / "run"
    with patch("mtrl.training.selection.find_fallback", short_endings):
        mtrl.train("test/coin", model=f"{warmed}/model", out=out, steps=2, **KEYS)
    assert any(step.get("grad_norm") for step in log_of(out, "metrics.jsonl", "train"))
    return out


def tokens_of(run):
    log = log_of(run, "episodes.jsonl", "train")
    return [[turn["text"] for turn in episode["turns"]] for episode in log]


def weights_in(run):
    return load_file(run / "model" / "model.safetensors")


def torchrun(nodes, *arguments):
    """Each node's exit status and output."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=0"]
    launch += [f"--master-addr={nodes[0].address}", "--master-port=29500"]
    ranks = []
    for number, node in enumerate(nodes):
        for name in ("coin.yaml", "coin_env.py"):
            shutil.copy(HELPERS / name, node.home)
        command = [*launch, f"--node-rank={number}", "--module", "mtrl", *arguments]
        ranks.append(node.start(*command, **WITH_MTRL))
    outputs = [rank.communicate(timeout=150)[0] for rank in ranks]
    return [rank.returncode for rank in ranks], outputs


def test_torchrun_takes_the_steps_of_one_process_and_needs_the_folder_to_resume(nodes, alone):
    first, second = (node.home / "ranks" for node in nodes)
    train = ["train", "test/coin", "--model=tiny-model", "--out=ranks", "--fsdp", *flags(KEYS)]
    statuses, outputs = torchrun(nodes, *train, "--steps=2")
    assert statuses == [0, 0], "".join(outputs)
    assert tokens_of(first) == tokens_of(alone) != []
    torch.testing.assert_close(weights_in(first), weights_in(alone), atol=1e-4, rtol=0)
    assert not list(second.rglob("step-*"))

    statuses, outputs = torchrun(nodes, *train, "--steps=3", "--resume")
    assert all("must all see this folder to resume" in output for output in outputs), outputs[1]


def test_torchrun_evaluates(nodes):
    score = ["eval", "test/coin", "--model=tiny-model", "--max-turn-tokens=6", "--episodes=4"]
    stale = nodes[1].home / "scored" / "journals" / "of-an-earlier-run.jsonl"
    stale.parent.mkdir(parents=True)
    stale.touch()
    statuses, outputs = torchrun(nodes, *score, "--out=scored")
    assert not stale.exists()
    assert statuses == [0, 0], "".join(outputs)
    assert len(log_of(nodes[0].home / "scored", "episodes.jsonl")) == 4


def test_ray_ships_code_and_tasks_and_outlives_a_node(nodes, alone):
    """The second node cannot see this checkout, the tasks, or the trainer's run."""
    head, other = nodes
    address, start = f"{head.address}:6379", [*PYTHON, "-c", RAY, "start", "--num-cpus=1"]
    (head.home / "ray_bootstrap_config.yaml").write_text("{}")
    as_head = ["--head", "--include-dashboard=false", "--node-ip-address", head.address]
    head.run(*start, *as_head, **QUIET)
    hidden = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs none {ROOT}/mtrl && "$@"', "sh"]
    other.run(*hidden, *start, "--address", address, "--node-ip-address", other.address, **QUIET)
    for name in ("coin.yaml", "coin_env.py", "tally_env.py"):
        shutil.copy(HELPERS / name, head.home)
        (other.home / name).unlink(missing_ok=True)
    files = {"environment/Dockerfile": "FROM ubuntu\nWORKDIR /app\nCOPY make .\n"}
    task = write_task(head.home / "tasks" / "one", files | {"environment/make": "echo hello"})
    (task / "environment" / "make").chmod(0o755)

    path = f"{ROOT}:/tmp/home:{HELPERS}:{Path(__file__).parent}"
    program = f"import on_two_nodes; on_two_nodes.drive({address!r})"
    driver = head.start(*PYTHON, "-c", program, PYTHONPATH=path, **QUIET)
    while not (other.home / "posts").exists() and driver.poll() is None:
        time.sleep(0.01)
    shipped = list((other.home.parent / "cache" / "shipped").glob("*/tasks/one/task.toml"))
    other.pull_the_plug()
    output = driver.communicate(timeout=300)[0]
    assert driver.returncode == 0, output[-6000:]
    assert shipped
    assert "a worker died" in output
    assert tokens_of(head.home / "on-ray") == tokens_of(alone)
    torch.testing.assert_close(weights_in(head.home / "on-ray"), weights_in(alone), atol=0, rtol=0)


def drive(address):
    """What the trainer does, on the first node."""
    from on_workers import played

    from mtrl.rollouts.remote.cluster import actors_on

    def in_a_terminal(**where):
        turn = [(token, -1.0) for token in said(bash("./make > out.txt"))]
        inference = OneSampler(CHAT, WholeTurns(lambda asked: [turn] * len(asked)))
        config = ModelConfig(data="tasks", options={"max_turns": 2}, **where)
        with pool_of("mtrl/terminal", config, "all") as envs:
            return play(requests_for([0], 4, [0], Limits(200)), envs, inference)

    where, episodes = {"env_workers": 2, "ray_address": address}, in_a_terminal()
    assert all(episode.success for episode in episodes)
    with actors_on(2, address):
        assert in_a_terminal(**where) == episodes
        mtrl.train("test/coin", model="tiny-model", out="on-ray", steps=2, **KEYS, **where)
        keys = {"count": 20, "options": {"slow": True}}
        assert played(Path.home(), 2, address=address, **keys) == played(Path.home(), 0, **keys)
