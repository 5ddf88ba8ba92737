"""Linux namespaces, by the system calls themselves, so that nothing needs installing.

The code gets an empty network, process and IPC space, and a root folder in memory that shows
nothing of the machine but its programs and libraries, read-only. It holds no capability, and
a process in a changed root cannot make a new user namespace to regain any.
"""

import ctypes
import os
import platform
import resource
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

_HOME = "/sandbox"
_NAMESPACES = 0x10000000 | 0x00020000 | 0x20000000 | 0x40000000 | 0x08000000 | 0x04000000
"""User, mount, process, network, IPC and host name."""
_NETWORK = 0x40000000
READ_ONLY, NO_SUID, NO_DEVICES, REMOUNT, BIND, RECURSIVE = 1, 2, 4, 32, 4096, 16384
PRIVATE = 1 << 18
_LOCKED_FLAGS = os.ST_NOSUID | 4 | 8  # with no-devices and no-exec; a remount must keep them
_SET_DUMPABLE, _READ_CAPABILITY, _DROP_CAPABILITY, _SET_NO_NEW_PRIVILEGES = 4, 23, 24, 38
_SET_SUBREAPER = 36
_OVER_FILES = (0, 1, 3, 4)  # CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER and CAP_FSETID
_CAPABILITIES_V3 = 0x20080522
_KEYCTL, _JOIN_SESSION_KEYRING = {"x86_64": 250, "aarch64": 219}, 1
_NOBODY = 65534
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
NEW_ROOT = "/dev/shm"  # any folder will do that holds nothing to be shown

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(network: bool) -> None:
    """The caller's next child is process 1 of the new namespaces."""
    call("unshare", _NAMESPACES & ~_NETWORK if network else _NAMESPACES)


def adopt_orphans() -> None:
    """Or each keeper would stay a zombie, in a container whose first process reaps none."""
    call("prctl", _SET_SUBREAPER, 1, 0, 0, 0)


def map_users(pid: int) -> None:
    """From outside. Root's process limit is not enforced, so for root the code runs as nobody."""
    process = Path(f"/proc/{pid}")
    if os.geteuid() == 0:
        with suppress(PermissionError):
            for name in ("uid_map", "gid_map"):
                (process / name).write_text(f"0 0 1\n{_NOBODY} {_NOBODY} 1")
            return
    (process / "setgroups").write_text("deny")
    (process / "uid_map").write_text(f"0 {os.geteuid()} 1")
    (process / "gid_map").write_text(f"0 {os.getegid()} 1")


def map_root(pid: int) -> None:
    """From outside. A shell's root is the user; or nobody, where the user is root."""
    if os.geteuid() != 0:
        map_users(pid)
        return
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{pid}/{name}").write_text(f"0 {_NOBODY} 1")


def enter_empty_root(shown: Iterable[str], hidden: Iterable[str], disk_mb: int) -> None:
    os.umask(0o022)
    mount(None, "/", None, RECURSIVE | PRIVATE)
    mount("tmpfs", NEW_ROOT, "tmpfs", NO_SUID, f"size={disk_mb}m,nr_inodes=8192,mode=755")
    for path in shown:
        _show(path, READ_ONLY | NO_SUID | NO_DEVICES)
    for path in _DEVICES:
        _show(path, 0)
    for path in hidden:
        hide(NEW_ROOT + path)
    # multiprocessing keeps its locks in /dev/shm.
    for writable in (Path(NEW_ROOT + path) for path in (_HOME, "/tmp", "/dev/shm")):
        writable.mkdir(exist_ok=True)
        writable.chmod(0o1777)
    forbid_system_v_memory()
    os.chroot(NEW_ROOT)
    os.chdir(_HOME)


def forbid_system_v_memory() -> None:
    """It belongs to no process, and so to no limit."""
    with suppress(OSError):
        Path("/proc/sys/kernel/shmall").write_text("0")


def hide(path: str) -> None:
    with suppress(PermissionError):  # then it is out of reach already
        if Path(path).is_dir():
            mount("tmpfs", path, "tmpfs", READ_ONLY, "size=4k,mode=0")
        elif Path(path).exists():
            mount("/dev/null", path, None, BIND)


def give_up_privileges() -> None:
    with suppress(OSError):  # where nobody is not mapped, the user is no root to begin with
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    leave_the_session()
    call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)())


def leave_the_session() -> None:
    if number := _KEYCTL.get(platform.machine()):  # leave the user's keys, such as Kerberos's
        _libc.syscall(number, _JOIN_SESSION_KEYRING, None)
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("prctl", _SET_DUMPABLE, 0, 0, 0, 0)  # so that no child can trace process 1


def keep_only_rights_over_files() -> None:
    """For the next program. They hold only for the sandbox's own files."""
    for capability in range(64):
        is_held = _libc.prctl(_READ_CAPABILITY, capability, 0, 0, 0) == 1
        if is_held and capability not in _OVER_FILES:
            call("prctl", _DROP_CAPABILITY, capability, 0, 0, 0)


def set_limits(limits: Mapping[int, int]) -> None:
    for kind, limit in limits.items():
        with suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(kind, (limit, limit))


def _show(path: str, flags: int) -> None:
    source, target = Path(path), Path(NEW_ROOT + path)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.mkdir(exist_ok=True) if source.is_dir() else target.touch()
    mount(path, str(target), None, BIND | RECURSIVE)
    if flags:
        locked = os.statvfs(target).f_flag & _LOCKED_FLAGS
        mount(None, str(target), None, BIND | REMOUNT | flags | locked)


def mount(source: str | None, target: str, kind: str | None, flags: int, data: str = "") -> None:
    texts = (text and os.fsencode(text) for text in (source, target, kind))
    try:
        call("mount", *texts, ctypes.c_ulong(flags), data.encode() or None)
    except OSError as error:
        raise OSError(f"{error}, for {kind or source or target}") from None


def call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments) != 0:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
