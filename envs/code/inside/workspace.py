"""A repository on the sandbox's disk."""

import os
import sys
from importlib import invalidate_caches


def lay_out(files: dict[str, str]) -> None:
    # Without pathlib, whose import would be a good part of a test run.
    for path, text in files.items():
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)  # noqa: PTH103, PTH120
        with open(path, "w", encoding="utf-8") as file:  # noqa: PTH123
            file.write(text)
    sys.path[:0] = [os.path.abspath(root) for root in (".", "src")]  # noqa: PTH100
    invalidate_caches()
