"""Linux namespaces, by the system calls themselves, so that nothing needs installing.

The code gets an empty network, process and IPC space, and a root folder in memory that shows
nothing of the machine but its programs and libraries, read-only. It holds no capability, and
a process in a changed root cannot make a new user namespace to regain any.
"""

import ctypes
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_HOME = "/sandbox"
_NAMESPACES = 0x10000000 | 0x00020000 | 0x20000000 | 0x40000000 | 0x08000000 | 0x04000000
"""User, mount, process, network, IPC and host name."""
_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _BIND, _RECURSIVE = 1, 2, 4, 32, 4096, 16384
_PRIVATE = 1 << 18
_LOCKED_FLAGS = os.ST_NOSUID | 4 | 8  # with no-devices and no-exec; a remount must keep them
_SET_DUMPABLE, _SET_NO_NEW_PRIVILEGES = 4, 38
_CAPABILITIES_V3 = 0x20080522
_KEYCTL, _JOIN_SESSION_KEYRING = {"x86_64": 250, "aarch64": 219}, 1
_NOBODY = 65534
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_NEW_ROOT = "/dev/shm"  # any folder will do that holds nothing to be shown

_libc = ctypes.CDLL(None, use_errno=True)


def unshare() -> None:
    """The caller's next child is process 1 of the new namespaces."""
    _call("unshare", _NAMESPACES)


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


def enter_empty_root(shown: Iterable[str], hidden: Iterable[str], disk_mb: int) -> None:
    os.umask(0o022)
    _mount(None, "/", None, _RECURSIVE | _PRIVATE)
    _mount("tmpfs", _NEW_ROOT, "tmpfs", _NO_SUID, f"size={disk_mb}m,nr_inodes=8192,mode=755")
    for path in shown:
        _show(path, _READ_ONLY | _NO_SUID | _NO_DEVICES)
    for path in _DEVICES:
        _show(path, 0)
    for path in (_NEW_ROOT + name for name in hidden):
        if Path(path).is_dir():
            _mount("tmpfs", path, "tmpfs", _READ_ONLY, "size=4k,mode=0")
        elif Path(path).exists():
            _mount("/dev/null", path, None, _BIND)
    # multiprocessing keeps its locks in /dev/shm.
    for writable in (Path(_NEW_ROOT + path) for path in (_HOME, "/tmp", "/dev/shm")):
        writable.mkdir(exist_ok=True)
        writable.chmod(0o1777)
    with suppress(OSError):  # System V memory belongs to no process, and so to no limit
        Path("/proc/sys/kernel/shmall").write_text("0")
    os.chroot(_NEW_ROOT)
    os.chdir(_HOME)


def give_up_privileges() -> None:
    with suppress(OSError):  # where nobody is not mapped, the user is no root to begin with
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    if number := _KEYCTL.get(platform.machine()):  # leave the user's keys, such as Kerberos's
        _libc.syscall(number, _JOIN_SESSION_KEYRING, None)
    _call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)())
    _call("prctl", _SET_DUMPABLE, 0, 0, 0, 0)  # so that no child can trace process 1


def _show(path: str, flags: int) -> None:
    source, target = Path(path), Path(_NEW_ROOT + path)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.mkdir(exist_ok=True) if source.is_dir() else target.touch()
    _mount(path, str(target), None, _BIND | _RECURSIVE)
    if flags:
        locked = os.statvfs(target).f_flag & _LOCKED_FLAGS
        _mount(None, str(target), None, _BIND | _REMOUNT | flags | locked)


def _mount(source: str | None, target: str, kind: str | None, flags: int, data: str = "") -> None:
    texts = (text and os.fsencode(text) for text in (source, target, kind))
    _call("mount", *texts, ctypes.c_ulong(flags), data.encode() or None)


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments) != 0:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
