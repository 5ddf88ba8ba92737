"""Calls of `mtrl.train` on two ranks. A launcher starts this file, with a JSON file of them."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import mtrl

ON_LOOPBACK = {
    "no_proxy": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
TORCHRUN = "torch.distributed.run --nproc-per-node=2 --master-addr 127.0.0.1 --master-port"
ACCELERATE = (
    "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_ip 127.0.0.1 "
    "--main_process_port"
)


def train_on_two_ranks(plan, folder, launcher=TORCHRUN, command="", falls_back=True):
    """For each rank, every call's result or its error.

    After those calls the ranks run mtrl's `command`, and the file `stdout` has what they printed.
    Without `falls_back`, runs leave out their final check against the earlier weights.
    """
    job = {"plan": plan, "command": command, "falls_back": falls_back}
    (folder / "job.json").write_text(json.dumps(job, default=str))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    done = subprocess.run(
        [sys.executable, "-m", *launcher.split(), port, __file__],
        cwd=folder,
        env=os.environ | ON_LOOPBACK,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    (folder / "stdout").write_text(done.stdout)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]


if __name__ == "__main__":
    from mtrl.training import loop, selection

    for bundles in ("coin.yaml", "signals.yaml"):
        mtrl.register(Path(__file__).with_name(bundles))
    job, results = json.loads(Path("job.json").read_text()), {}
    loop.draw_curve = lambda *_: None  # it would take most of the time
    if not job["falls_back"]:
        selection.find_fallback = lambda *_: None
    for name, keys in job["plan"].items():
        try:
            results[name] = mtrl.train(keys.pop("env", "test/coin"), **keys)
        except (mtrl.UsageError, mtrl.EnvFailure) as error:
            results[name] = str(error)
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
    if job["command"]:
        sys.argv[1:] = job["command"].split()
        runpy.run_module("mtrl", run_name="__main__")
