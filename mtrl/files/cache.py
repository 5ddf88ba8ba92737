"""Where things that are slow to make are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("MTRL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtrl"
