"""Bundles from outside: installed packages, and a project's own registry files."""

import logging
import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from mtrl.errors import UsageError
from mtrl.registry import FILE, register, register_file

ENTRY_POINTS, VARIABLE = "mtrl.bundles", "MTRL_REGISTRY"


def register_installed() -> None:
    for point in entry_points(group=ENTRY_POINTS):
        _or_say_why(f"the plug-in {point.name!r}", partial(_register_package, point.module))
    for path in filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)):
        _or_say_why(f"a file of {VARIABLE}", partial(register, path))


def register_working_folder() -> None:
    """Its code runs only for a command that names one of its bundles, so it can replace none."""
    if Path(FILE).is_file():
        _or_say_why(f"./{FILE}", partial(register_file, FILE, was_asked_for=False))


def _register_package(name: str) -> None:
    """It is found without being imported, so that its code runs only when a bundle is made."""
    spec = find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise UsageError(f"there is no package {name}")
    register(Path(spec.submodule_search_locations[0], FILE))


def _or_say_why(source: str, load: Callable[[], None]) -> None:
    try:
        load()
    except Exception as error:  # one broken package must not take the others down
        logging.getLogger("mtrl").warning("Left out %s: %s", source, error)
