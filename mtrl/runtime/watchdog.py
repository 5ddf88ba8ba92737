"""Runs a program for as long as its owner lives: `python watchdog.py OWNER_PID COMMAND...`.

An owner that is killed cannot clean up, and a server that is left behind keeps its GPUs. So this
process stands between them, as the leader of a session that holds all of the program's processes.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.05
_PR_SET_CHILD_SUBREAPER = 36


def end_session(leader: int, grace: float) -> None:
    """End every process of the session, and their descendants, except the caller."""
    processes = _members(leader)
    for end, seconds in ((psutil.Process.terminate, grace), (psutil.Process.kill, GRACE_SECONDS)):
        processes |= _members(leader)
        for process in processes:
            with suppress(psutil.Error):
                end(process)
        deadline = time.monotonic() + seconds
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _members(leader: int) -> set[psutil.Process]:
    members: set[psutil.Process] = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader:
                process = psutil.Process(pid)
                members |= {process, *process.children(recursive=True)}
    return {process for process in members if process.pid != os.getpid()}


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _reap_the_orphans(server: int) -> None:
    while sys.platform == "linux":
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if not ended or ended.si_pid == server:
            return
        os.waitpid(ended.si_pid, 0)


def _watch(owner: int, command: list[str]) -> int:
    """It returns the server's exit status, as a shell would give it."""
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    if sys.platform == "linux":  # a daemon then stays a descendant when its parent exits
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error}", file=sys.stderr)
        return 126
    while server.poll() is None and not signals and os.getppid() == owner:
        time.sleep(_POLL_SECONDS)
        _reap_the_orphans(server.pid)
    end_session(os.getpid(), GRACE_SECONDS if server.poll() is None else 0)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_watch(int(sys.argv[1]), sys.argv[2:]))
