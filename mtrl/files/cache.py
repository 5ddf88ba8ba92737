"""Where things that are slow to make are kept between runs, and when they are out of date."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from mtrl.config.objects import Rows, Source
from mtrl.errors import UsageError
from mtrl.files.records import is_hub_name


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


def is_the_same_copy(first: str, second: str) -> bool:
    """A copy of a loaded model is named after its content, wherever it lies."""
    name = Path(first).name
    return name == Path(second).name and bool(re.fullmatch("[0-9a-f]{24}", name))
