"""Where things that are slow to make are kept between runs, and when they are out of date."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from mtrl.errors import UsageError
from mtrl.files.records import is_hub_name
from mtrl.objects import Rows, Source


def cache_folder() -> Path:
    if chosen := os.environ.get("MTRL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtrl"


def fingerprint(source: Source, files_of: Callable[[Path], Iterable[Path]] = lambda p: [p]) -> str:
    """It changes when a source of records does, and takes no reading."""
    if isinstance(source, Rows) or is_hub_name(source):
        return str(source)
    path = Path(source).expanduser()
    if not path.exists():
        raise UsageError(f"{source}: no such file or folder")
    stats = ((file.resolve(), file.stat()) for file in files_of(path))
    return repr([(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats])
