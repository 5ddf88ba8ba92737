"""Telling whether a source of records has changed, without reading it."""

from collections.abc import Callable, Iterable
from pathlib import Path

from mtrl.errors import UsageError
from mtrl.files.records import is_hub_name


def fingerprint(source: str, files_of: Callable[[Path], Iterable[Path]] = lambda p: [p]) -> str:
    if is_hub_name(source):
        return source
    path = Path(source).expanduser()
    if not path.exists():
        raise UsageError(f"{source}: no such file or folder")
    stats = ((file.resolve(), file.stat()) for file in files_of(path))
    return repr([(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats])
