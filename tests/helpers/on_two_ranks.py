"""Calls of `mtrl.train` on two ranks. torchrun starts this file, with a JSON file of the calls."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import mtrl

ON_LOOPBACK = {
    "no_proxy": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}


def launch(*command, launcher=("torch.distributed.run", "--nproc-per-node=2"), **options):
    """Both launchers take these flags' values in this order."""
    flags = ("--master-addr", "--master-port")
    if "accelerate" in launcher[0]:
        flags = ("--main_process_ip", "--main_process_port")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = [flags[0], "127.0.0.1", flags[1], str(probe.getsockname()[1])]
    done = subprocess.run(
        [sys.executable, "-m", *launcher, *address, *map(str, command)],
        env=os.environ | ON_LOOPBACK,
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def train_on_two_ranks(plan, folder):
    """For each rank, every call's result or its error."""
    (folder / "plan.json").write_text(json.dumps(plan, default=str))
    launch(__file__, folder / "plan.json")
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]


if __name__ == "__main__":
    from mtrl.training import loop

    for bundles in ("coin.yaml", "signals.yaml"):
        mtrl.register(Path(__file__).with_name(bundles))
    loop.draw_curve = lambda *_: None  # it would take most of the time
    plan, results = Path(sys.argv[1]), {}
    for name, keys in json.loads(plan.read_text()).items():
        try:
            results[name] = mtrl.train(keys.pop("env", "test/coin"), **keys)
        except (mtrl.UsageError, mtrl.EnvFailure) as error:
            results[name] = str(error)
    plan.with_name(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
