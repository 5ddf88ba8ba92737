"""A clean process that forks sandboxes, so that none has to wait for an interpreter to start.

A sandbox is a *keeper* and a *worker*. The worker runs the code. The keeper runs none, and waits
for its lifeline to close, as it does when the owner closes the sandbox or dies in any way. It then
ends every process of the sandbox. A shell has a keeper of its own kind, in `keeper.py`.
"""

import json
import os
import random
import resource
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from . import interpreter, isolation, keeper

_MAX_OPEN_FILES = 128
_NO_MODULE: Any = None


def serve(settings: dict[str, Any]) -> None:
    """Each request on stdin carries a lifeline, a command socket and perhaps an output pipe."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    if settings["confined"]:
        isolation.adopt_orphans()
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        ours, theirs = socket.socketpair()
        if (pid := os.fork()) == 0:
            requests.close()
            ours.close()
            _and_exit(_start, settings, theirs, *descriptors)
        theirs.close()
        with ours, suppress(OSError):  # the child then reports that it has no users
            if ours.recv(1):
                (isolation.map_root if "overlaid" in settings else isolation.map_users)(pid)
                ours.send(b".")
        for descriptor in descriptors:
            os.close(descriptor)


def _start(settings: dict[str, Any], parent: socket.socket, lifeline: int, *channels: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    try:
        with parent:
            if settings["confined"]:
                isolation.unshare(settings.get("network", False))
                parent.send(b".")
                if not parent.recv(1):
                    raise OSError("users cannot be mapped into a namespace")
        if settings["confined"]:
            if os.fork():
                return
            if "overlaid" in settings:
                _and_exit(keeper.keep, settings, lifeline, *channels)
            settings["keeper"] = os.readlink("/proc/self")  # noqa: PTH115 (its number outside)
            shown, hidden = settings["shown"], settings["hidden"]
            isolation.enter_empty_root(shown, hidden, settings["max_disk_mb"])
            isolation.give_up_privileges()
        else:
            settings["keeper"] = str(os.getpid())
            os.chdir(tempfile.mkdtemp(prefix="mtrl-"))
    except (OSError, AttributeError) as error:  # the latter where the system has no such call
        os.write(lifeline, str(error).encode())
    else:
        _keep(settings, lifeline, *channels)


def _keep(settings: dict[str, Any], lifeline: int, commands: int, output: int) -> None:
    home = os.environ["HOME"] = os.environ["TMPDIR"] = os.getcwd()  # noqa: PTH109
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets no signal that it does not handle
    if (worker := os.fork()) == 0:
        os.close(lifeline)
        _and_exit(_work, settings, commands, output)
    with suppress(OSError):
        os.setpgid(worker, worker)
    os.close(commands)
    os.close(output)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(OSError):
        os.write(lifeline, settings["keeper"].encode())  # which says that it is ready
        os.read(lifeline, 1)
    with suppress(OSError):
        # Only as process 1 does -1 mean the sandbox, and not all of the user's processes.
        os.kill(-1 if os.getpid() == 1 else -worker, signal.SIGKILL)
        os.wait()  # with SIGCHLD ignored, until the last child has gone
    if not settings["confined"]:
        shutil.rmtree(home, ignore_errors=True)


def _work(settings: dict[str, Any], commands: int, output: int) -> None:
    os.setpgid(0, 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    _limit(settings)
    sys.path[:] = ["", *sys.path, *settings["packages"]]
    main = sys.modules["__main__"] = ModuleType("__main__")
    sys.modules.update(dict.fromkeys(settings["hidden_packages"], _NO_MODULE))
    # A pool takes a process for each processor, and three threads besides.
    processors = max(1, min(os.cpu_count() or 1, settings["max_processes"] // 4))
    os.cpu_count = lambda: processors
    random.seed(0)
    worker_pid, in_a_namespace = os.getpid(), os.getppid() == 1 and settings["confined"]
    with socket.socket(fileno=commands) as channel:
        for line in channel.makefile("rb"):
            error = interpreter.execute(json.loads(line), vars(main))
            if os.getpid() != worker_pid:  # a child that the code forked
                return
            if in_a_namespace:
                with suppress(OSError):
                    os.kill(-1, signal.SIGKILL)  # whatever the code left running
                    while True:
                        os.wait()
            channel.sendall(json.dumps(error).encode() + b"\n")


def _limit(settings: dict[str, Any]) -> None:
    limits = {
        resource.RLIMIT_AS: settings["max_memory_mb"] << 20,
        resource.RLIMIT_FSIZE: settings["max_disk_mb"] << 20,
        resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    if settings["confined"]:  # outside a namespace it would count all of the user's processes
        limits[resource.RLIMIT_NPROC] = settings["max_processes"] + 1  # and the keeper
    isolation.set_limits(limits)


def _and_exit(function: Callable[..., None], *arguments: Any) -> NoReturn:
    """A forked child must never return into its parent's loop."""
    try:
        function(*arguments)
    finally:
        os._exit(0)
