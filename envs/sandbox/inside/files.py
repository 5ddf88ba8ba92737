"""A shell's files as plain data: read from a folder, written to one, and sent as bytes."""

import json
import os
import socket
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

SHELL = "shell"
"""A key that is no path. It holds the working folder, a NUL, and a script of variables."""
IMAGE = "image"
"""Another, if the files are changes to an image. It holds the path of that image's root folder."""
MAX_PATH_BYTES = 1000
_OPAQUE = "user.overlay.opaque"
_PAGE = 4096


class Entry(NamedTuple):
    mode: int
    data: bytes = b""
    """A file's content, a link's target, or a folder's names in the order that it lists them."""
    mtime_ns: int = 0
    same_as: str = ""
    """For a hard link, the path that holds the content."""
    is_opaque: bool = False
    """For a folder: it was made anew, and hides what the image has there."""


Snapshot = dict[str, Entry]
"""By absolute path."""
Changes = Mapping[str, Entry | None]
FOLDER = Entry(stat.S_IFDIR | 0o755)


def put(snapshot: Snapshot, path: str, entry: Entry) -> None:
    """Whatever stands where a folder above it should is replaced."""
    snapshot[path] = entry
    while path != "/":
        path = _parent(path)
        if path not in snapshot or not stat.S_ISDIR(snapshot[path].mode):
            snapshot[path] = FOLDER


def links_among(paths: Iterable[str]) -> dict[str, str]:
    """Those that are links on this machine, with their targets."""
    return {path: str(Path(path).readlink()) for path in paths if Path(path).is_symlink()}


def link(target: str) -> Entry:
    return Entry(stat.S_IFLNK | 0o777, os.fsencode(target))


def size_of(path: str, data_bytes: int) -> int:
    return len(path) + -(-data_bytes // _PAGE) * _PAGE


def scan(max_bytes: int) -> Snapshot:
    """Of the working folder. It follows no link, and a file's holes count as content."""
    snapshot, waiting, first_paths = Snapshot(), ["/"], dict[int, str]()
    while waiting:
        file = Path("." + (path := waiting.pop()))
        if len(os.fsencode(path)) > MAX_PATH_BYTES:
            raise OSError(f"a path is longer than {MAX_PATH_BYTES:,} bytes")
        status, data = file.lstat(), b""
        is_regular, is_opaque = stat.S_ISREG(status.st_mode), False
        first = first_paths.setdefault(status.st_ino, path) if is_regular else path
        has_content = is_regular and first == path
        size = status.st_size if has_content or stat.S_ISLNK(status.st_mode) else 0
        if (max_bytes := max_bytes - size_of(path, size)) < 0:
            raise OSError("they are larger than the disk")
        if stat.S_ISDIR(status.st_mode):
            names = [child.name for child in file.iterdir()]
            waiting += (f"{path.rstrip('/')}/{name}" for name in names)
            data = os.fsencode("/".join(names))
            with suppress(OSError):
                is_opaque = os.getxattr(file, _OPAQUE, follow_symlinks=False) == b"y"
        elif stat.S_ISLNK(status.st_mode):
            data = os.readlink(bytes(file))  # noqa: PTH115 (a Path would tidy it)
        elif has_content:
            with os.fdopen(os.open(file, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
                data = stream.read(status.st_size) or b""
        same_as = "" if first == path else first
        snapshot[path] = Entry(status.st_mode, data, status.st_mtime_ns, same_as, is_opaque)
    return snapshot


def plant(snapshot: Snapshot) -> None:
    """Into the empty working folder. It descends only into folders that it has made itself."""
    children, made = defaultdict[str, list[str]](list), dict[str, Path]()
    for path in sorted(snapshot.keys() - {"/", SHELL, IMAGE}):
        if path.rpartition("/")[2] not in ("", ".", ".."):
            children[_parent(path)].append(path)
    folders, newest_first = ["/"], _lists_the_newest_first()
    for folder in folders:
        # Commands such as find print in this order, which must outlast a restore.
        rank = {name: n for n, name in enumerate(os.fsdecode(snapshot[folder].data).split("/"))}
        children[folder].sort(key=lambda path: rank.get(path.rpartition("/")[2], len(rank)))
        for path in children[folder][:: -1 if newest_first else 1]:
            file, source = Path("." + path), snapshot[path].same_as or path
            if source in made:
                os.link(made[source], file, follow_symlinks=False)
            elif stat.S_ISDIR(snapshot[path].mode):
                file.mkdir()
                folders.append(path)
            elif source in snapshot and not stat.S_ISDIR(snapshot[source].mode):
                _create(made.setdefault(source, file), snapshot[source])
        _set_attributes(Path("." + folder), snapshot[folder])


def pack(fields: Mapping[str, Any], changes: Changes) -> bytes:
    """A line of JSON, and then each entry's data."""
    listed = {p: e and (e.mode, len(e.data), *e[2:]) for p, e in changes.items()}
    header = json.dumps([fields, listed]).encode()
    return b"".join([header, b"\n", *(entry.data for entry in changes.values() if entry)])


def unpack(packed: bytes) -> tuple[dict[str, Any], Changes]:
    start = packed.index(b"\n") + 1
    fields, listed = json.loads(packed[:start])
    changes: dict[str, Entry | None] = dict.fromkeys(listed)
    for path, (mode, size, *rest) in (pair for pair in listed.items() if pair[1]):
        changes[path] = Entry(mode, packed[start : (start := start + size)], *rest)
    return fields, changes


def send(channel: socket.socket, message: bytes) -> None:
    channel.sendall(len(message).to_bytes(8) + message)


def receive(channel: socket.socket) -> bytes:
    """The two sides take turns, so nothing can follow the message."""
    with channel.makefile("rb") as stream:
        message = stream.read(size := int.from_bytes(stream.read(8)))
    if not message or len(message) < size:
        raise ConnectionError("the other side has gone")
    return message


def apply(snapshot: Snapshot, changes: Changes) -> Snapshot:
    return {path: entry for path, entry in {**snapshot, **changes}.items() if entry}


def _parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def _create(file: Path, entry: Entry) -> None:
    if stat.S_ISLNK(entry.mode):
        file.symlink_to(os.fsdecode(entry.data))
    elif stat.S_ISREG(entry.mode):
        file.write_bytes(entry.data)
    else:  # a pipe, a socket, or an overlay's mark of a deleted file
        os.mknod(file, entry.mode)
    _set_attributes(file, entry)


def _set_attributes(file: Path, entry: Entry) -> None:
    if entry.is_opaque:
        os.setxattr(file, _OPAQUE, b"y")
    if not stat.S_ISLNK(entry.mode):
        file.chmod(stat.S_IMODE(entry.mode))
    os.utime(file, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def _lists_the_newest_first() -> bool:
    """It differs between versions of Linux."""
    for name in "ab":
        Path(name).touch()
    listed = list(Path().iterdir())
    for file in listed:
        file.unlink()
    return listed[0].name == "b"
