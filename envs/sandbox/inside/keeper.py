"""Process 1 of a shell's sandbox. It runs each command within the limits, and reports the changes.

Each command gets a new bash, which loads the last one's state and saves its own. So a restored
shell is the same as one that never stopped, and no command can wedge the next.
"""

import os
import resource
import select
import signal
import socket
import stat
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn

from . import files, isolation, system

_TICK_MS = 50
_LINGER_SECONDS, _IDLE_SECONDS = 0.1, 0.2
_MAX_STATE_BYTES = 1 << 20
_MAX_OPEN_FILES = 1024
_STATE, _COMMAND, _NEW_STATE = 200, 201, 202
_SAVED = b"# saved\n"
_OF_BASH = (
    "_|_mtrl*|BASH*|COMP_WORDBREAKS|DIRSTACK|EPOCH*|EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS"
    "|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID"
)
_EVERY_NAME = " ".join(f'"${{!{c}@}}"' for c in map(chr, range(128)) if c.isidentifier())
# It is one line, so that bash's errors give the command's own line numbers. Saving starts no
# process, and so works at the limit on processes too.
_SCRIPT = (
    "_mtrl_save() { set +eux; trap - EXIT; unset -f _mtrl_save; "
    "printf '%s\\0' \"$PWD\"; shopt -p; umask -p; "
    f"for _mtrl_name in {_EVERY_NAME}; do case $_mtrl_name in {_OF_BASH}) ;; "
    '*) declare -p "$_mtrl_name";; esac; done; declare -f; alias -p; '
    f"echo '{_SAVED.decode().strip()}'; }} 2>/dev/null >&{_NEW_STATE}; "
    f"_mtrl_read() {{ IFS= read -rd '' -u \"$@\"; }}; _mtrl_read {_COMMAND} _mtrl_command; "
    f"_mtrl_read {_STATE} _mtrl_folder; _mtrl_read {_STATE} _mtrl_state; unset -f _mtrl_read; "
    '{ cd -- "$_mtrl_folder"; eval "$_mtrl_state"; } &>/dev/null; '
    f"exec {_STATE}<&- {_COMMAND}<&-; trap _mtrl_save EXIT; "
    'eval "$_mtrl_command"; { _mtrl_status=$?; _mtrl_save; } 2>/dev/null; exit $_mtrl_status'
)


def keep(settings: dict[str, Any], lifeline: int, commands: int) -> None:
    """It ends when its owner closes the socket or dies, and the kernel then ends the rest."""
    assert os.getpid() == 1, "only process 1 may signal every process"
    channel = socket.socket(fileno=commands)
    os.write(lifeline, bytes(Path("/proc/self").readlink()))  # its number outside
    request, changes = files.unpack(files.receive(channel))
    try:
        system.enter(settings, request, snapshot := files.apply({}, changes))
        isolation.leave_the_session()
    except OSError as error:
        return files.send(channel, files.pack({"refusal": str(error)}, {}))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets no signal that it does not handle
    keeper = _Keeper(settings, channel, snapshot, request["disk_bytes"])
    del snapshot, changes
    files.send(channel, files.pack({}, {}))
    while True:
        keeper.wait_for_a_request()
        files.send(channel, keeper.run(**files.unpack(files.receive(channel))[0]))


class _Keeper:
    def __init__(
        self, settings: dict[str, Any], channel: socket.socket, snapshot: files.Snapshot, disk: int
    ):
        self._settings, self._channel, self._disk_bytes = settings, channel, disk
        self._state = snapshot[files.SHELL].data
        self._reported = {p: hash(entry) for p, entry in snapshot.items() if p != files.IMAGE}
        self._output, self._output_end = os.pipe()
        os.set_blocking(self._output, False)

    def wait_for_a_request(self) -> None:
        """A process can arrange to be woken, so it is paused again and again."""
        while _processes() and not select.select([self._channel], [], [], _IDLE_SECONDS)[0]:
            _signal_all(signal.SIGKILL if self._is_too_large() else signal.SIGSTOP)
            _reap()

    def run(self, command: str, seconds: float, max_output_bytes: int) -> bytes:
        printed, new_state = bytearray(), _in_memory(b"")
        given = _in_memory(self._state), _in_memory(command.encode(errors="replace")), new_state
        _signal_all(signal.SIGCONT)
        if (shell := os.fork()) == 0:
            self._become_the_shell(*given)
        status, limit = self._watch(shell, printed, monotonic() + seconds, max_output_bytes)
        _signal_all(signal.SIGKILL if limit else signal.SIGSTOP)
        if limit:
            with suppress(ChildProcessError):
                while os.wait():
                    pass
            self._read_into(bytearray(), 1 << 24)
        if (state := os.pread(new_state, _MAX_STATE_BYTES, 0)).endswith(_SAVED):
            self._state = state
        for descriptor in given:
            os.close(descriptor)
        reply = {"output": printed.decode(errors="replace"), "status": status, "limit": limit}
        try:
            return files.pack(reply, self._changes())
        except OSError as error:
            return files.pack(reply | {"unsaved": error.strerror or str(error)}, {})

    def _watch(self, shell: int, printed: bytearray, deadline: float, room: int) -> tuple[int, str]:
        """The shell's exit status, and the limit that was passed, if one was."""
        earlier, weighed, status = _processes() - {str(shell)}, monotonic(), None
        poll, ended = select.poll(), os.pidfd_open(shell)
        for descriptor in (self._output, self._channel.fileno(), ended):
            poll.register(descriptor, select.POLLIN)
        try:
            while True:
                if self._channel.fileno() in dict(poll.poll(_TICK_MS if status is None else 2)):
                    raise ConnectionError("the owner has gone")
                if status is None and (status := _reap().get(shell)) is not None:
                    poll.unregister(ended)
                    deadline = monotonic() + _LINGER_SECONDS  # for the output of >(command)
                elif status is not None:
                    _reap()
                is_done = status is not None and (monotonic() > deadline or _processes() <= earlier)
                self._read_into(printed, room)
                if len(printed) > room:
                    return 1, "output"
                if monotonic() - weighed > _TICK_MS / 1000:
                    if self._is_too_large():
                        return 1, "memory"
                    weighed = monotonic()
                if status is None and monotonic() > deadline:
                    return 1, "time"
                if status is not None and is_done:
                    return status, ""
        finally:
            os.close(ended)

    def _read_into(self, printed: bytearray, room: int) -> None:
        with suppress(BlockingIOError):
            while len(printed) <= room:
                printed += os.read(self._output, 1 << 16)

    def _changes(self) -> files.Changes:
        """Contents are compared, because neither quick writes nor mapped ones change a time."""
        now = files.scan(self._disk_bytes) | {files.SHELL: files.Entry(stat.S_IFREG, self._state)}
        before, self._reported = self._reported, {path: hash(entry) for path, entry in now.items()}
        return {path: now.get(path) for path, _ in sorted(before.items() ^ self._reported.items())}

    def _is_too_large(self) -> bool:
        """The system limits only each process."""
        kilobytes = 0
        for process in _processes():
            with suppress(OSError):
                lines = Path(f"/root/proc/{process}/status").read_bytes().split(b"\n")
                held = (line for line in lines if line.startswith((b"RssAnon:", b"RssShmem:")))
                kilobytes += sum(int(line.split()[1]) for line in held)
        return bool(kilobytes >> 10 > self._settings["max_memory_mb"])

    def _become_the_shell(self, *given: int) -> NoReturn:
        try:
            os.setsid()
            os.chroot("/root")
            os.chdir("/")
            streams = os.open("/dev/null", os.O_RDONLY), self._output_end, self._output_end
            numbers = 0, 1, 2, _STATE, _COMMAND, _NEW_STATE
            for descriptor, number in zip((*streams, *given), numbers, strict=True):
                os.dup2(descriptor, number)
            os.closerange(3, _STATE)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            isolation.keep_only_rights_over_files()
            isolation.set_limits(
                {
                    resource.RLIMIT_NPROC: self._settings["max_processes"] + 1,  # and the keeper
                    resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
                    resource.RLIMIT_FSIZE: self._disk_bytes,
                    resource.RLIMIT_CORE: 0,
                    resource.RLIMIT_DATA: self._settings["max_memory_mb"] << 20,
                }
            )
            bash = "/usr/bin/bash" if os.access("/usr/bin/bash", os.X_OK) else "/bin/bash"
            os.execve(bash, ["bash", "--norc", "-c", _SCRIPT], {})
        except OSError as error:
            os.write(self._output_end, f"bash did not start: {error.strerror}".encode())
        finally:
            os._exit(127)


def _in_memory(content: bytes) -> int:
    os.pwrite(descriptor := os.memfd_create("shell"), content, 0)
    return descriptor


def _processes() -> set[str]:
    return {path.name for path in Path("/root/proc").iterdir() if path.name.isdigit()} - {"1"}


def _signal_all(number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, number)


def _reap() -> dict[int, int]:
    """The exit statuses of the processes that have ended, as a shell would give them."""
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            statuses[ended[0]] = code if code >= 0 else 128 - code
    return statuses
