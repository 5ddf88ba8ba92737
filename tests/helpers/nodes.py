"""Machines made of namespaces, each with its own name, address, processes and /tmp.

They hang on a bridge that has no route out. Call it only from `in_a_private_network`.
"""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ADDRESSES = {"a": "10.77.0.1", "b": "10.77.0.2"}
_PRIVATE = ["unshare", "-Urn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_HOSTS = "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items())
_BOOT = f"""set -e
hostname "$1"; mount -t tmpfs tmp /tmp; mount -t tmpfs shm /dev/shm; mkdir /tmp/home
echo '{_HOSTS}' > /tmp/hosts; mount --bind /tmp/hosts /etc/hosts
printf 'passwd: files\\nhosts: files\\n' > /tmp/names; mount --bind /tmp/names /etc/nsswitch.conf
echo up; read _"""


def in_a_private_network(tests, scratch):
    """Run a file of tests where nothing outside can be reached, as Ray would try to."""
    if not shutil.which("unshare") or subprocess.run([*_PRIVATE, "true"]).returncode:
        pytest.skip("it needs Linux's user namespaces, and ip")
    command = [sys.executable, "-m", "pytest", "-q", "-n0", f"--basetemp={scratch}/inner", tests]
    done = subprocess.run([*_PRIVATE, *command], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


class Node:
    def __init__(self, name):
        self.name, self.address = name, ADDRESSES[name]
        boot = ["unshare", "-nmupf", "--mount-proc", "sh", "-c", _BOOT, "sh", name]
        self._init = subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._init.stdout.readline() == b"up\n"
        self.home = Path(f"/proc/{self._init.pid}/root/tmp/home")
        """Its home and working folder, as seen from outside."""
        link = f"ip link add to-{name} type veth peer name eth0 netns {self._init.pid}"
        subprocess.run(f"{link} && ip link set to-{name} master lan up", shell=True, check=True)
        up = f"ip address add {self.address}/24 dev eth0; ip link set eth0 up; ip link set lo up"
        self.run("sh", "-ec", up)

    def start(self, *command, **variables):
        pid = self._init.pid
        enter = ["nsenter", f"-t{pid}", "-n", "-m", "-u", f"--pid=/proc/{pid}/ns/pid_for_children"]
        own = {"HOME": "/tmp/home", "MTRL_CACHE": "/tmp/cache", "GLOO_SOCKET_IFNAME": "eth0"}
        own |= {"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        return subprocess.Popen(
            [*enter, "env", "-C", "/tmp/home", *map(str, command)],
            env=own | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, **variables):
        process = self.start(*command, **variables)
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output[-6000:]
        return output

    def pull_the_plug(self):
        """Its first process ends, and the kernel kills the rest."""
        self._init.stdin.close()
        self._init.wait()


@contextmanager
def two_nodes():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run("ip link add lan type bridge && ip link set lan up", shell=True, check=True)
    nodes = [Node(name) for name in ADDRESSES]
    try:
        yield nodes
    finally:
        for node in nodes:
            node.pull_the_plug()
