"""The root folder of a shell: its files in memory, laid over an image or the host's programs.

The keeper ends up in a folder that holds `files`, which is all that the shell has written, and
`root`, which is the same with those programs mounted on it. Commands see only `root`.
"""

import fcntl
import os
import socket
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import files
from .isolation import (
    BIND,
    NEW_ROOT,
    NO_DEVICES,
    NO_SUID,
    PRIVATE,
    READ_ONLY,
    RECURSIVE,
    REMOUNT,
    call,
    forbid_system_v_memory,
    hide,
    mount,
)

_MORE_FILES = 20_000
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_MOUNT_SETATTR, _AT_WORKING_FOLDER, _AT_RECURSIVE = 442, -100, 0x8000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def mounts_for(programs: Iterable[str], of_etc: Iterable[str]) -> dict[str, list[str]]:
    """How this machine's folders of programs, and those patterns in /etc, are to be shown."""
    folders = [path for path in programs if Path(path).is_dir() and not Path(path).is_symlink()]
    mounts = [line.split()[1] for line in Path("/proc/self/mounts").read_bytes().splitlines()]
    # Linux refuses an overlay on a folder with mounts inside, such as a GPU's drivers.
    crossed = [path for path in folders if any(m.startswith(f"{path}/".encode()) for m in mounts)]
    settings = [str(path) for name in of_etc for path in Path("/etc").glob(name) if path.exists()]
    overlaid = [path for path in folders if path not in crossed]
    return {"overlaid": overlaid, "read_only": [*crossed, *settings]}


def enter(settings: dict[str, Any], request: dict[str, Any], snapshot: files.Snapshot) -> None:
    image = snapshot.get(files.IMAGE)
    # It is opened first, since it may lie where nobody, whom root becomes, cannot go.
    lower = image and os.open(image.data, os.O_PATH | os.O_DIRECTORY)
    overlaid = [] if image else settings["overlaid"]
    with suppress(PermissionError):  # only root may, and only root's groups give it any rights here
        os.setgroups([])
    os.setgid(0)
    os.setuid(0)
    os.umask(0o022)
    mount(None, "/", None, RECURSIVE | PRIVATE)
    mount("tmpfs", NEW_ROOT, "tmpfs", NO_SUID, f"size={2 * request['disk_bytes']},mode=755")
    written, root = Path(NEW_ROOT, "files"), Path(NEW_ROOT, "root")
    written.mkdir()
    root.mkdir()

    bound = [*_DEVICES, *(() if image else settings["read_only"])]
    bound += ["/etc/resolv.conf"] * (settings["network"] and Path("/etc/resolv.conf").exists())
    targets = [*overlaid, *bound, "/proc", "/dev/pts"]
    for path in targets:
        entry = files.FOLDER if Path(path).is_dir() else files.Entry(stat.S_IFREG | 0o644)
        if path not in snapshot or stat.S_IFMT(snapshot[path].mode) != stat.S_IFMT(entry.mode):
            snapshot[path] = entry
        files.put(snapshot, path, snapshot[path]._replace(same_as=""))
    os.chdir(written)
    files.plant(snapshot)

    if image:
        _overlay(f"/proc/self/fd/{lower}", str(written), str(root))
    else:
        mount(str(written), str(root), None, BIND)
    # A mount point cannot be renamed, and so nothing moves away from under a later mount.
    for folder in sorted({above for path in targets for above in Path(path).parents[:-1]}):
        mount(f"{root}{folder}", f"{root}{folder}", None, BIND)
    for path in overlaid:
        _overlay(path, f"{written}{path}", f"{root}{path}")
    for path in bound:
        mount(path, f"{root}{path}", None, BIND | RECURSIVE)
        _make_read_only(f"{root}{path}")
    mount("devpts", f"{root}/dev/pts", "devpts", NO_SUID, "newinstance,ptmxmode=666,max=16")
    mount("proc", f"{root}/proc", "proc", READ_ONLY | NO_SUID | NO_DEVICES, "hidepid=ptraceable")
    of_the_host = () if image else (*settings["hidden"], *request["hidden"])
    for path in (*of_the_host, "/proc/cmdline", "/proc/keys"):
        hide(f"{root}{path}")

    limits = f"size={request['disk_bytes']},nr_inodes={request['inodes'] + _MORE_FILES}"
    mount(None, NEW_ROOT, None, REMOUNT | NO_SUID, limits)
    forbid_system_v_memory()
    socket.sethostname("sandbox")
    if not settings["network"]:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.chroot(NEW_ROOT)
    os.chdir("/files")


def _overlay(lower: str, upper: str, target: str) -> None:
    (work := Path(NEW_ROOT, f"work{upper.replace('/', '-')}")).mkdir()
    layers = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
    mount("overlay", target, "overlay", NO_SUID | NO_DEVICES, layers)


def _make_read_only(path: str) -> None:
    """With all the mounts inside it, which a remount would leave as they are."""
    attributes = struct.pack("4Q", READ_ONLY | NO_SUID, 0, 0, 0)
    where = _AT_WORKING_FOLDER, os.fsencode(path), _AT_RECURSIVE
    call("syscall", _MOUNT_SETATTR, *where, attributes, len(attributes))
