"""The installed packages that would give away answers: mtrl's own, and those of environments."""

import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import gymnasium as gym

from mtrl.envs.core.chat_env import ChatEnv


def hidden_packages() -> list[str]:
    """The top-level names of all that a registered bundle names, or that define an environment."""
    paths: list[Any] = ["mtrl", "mtrl_verifiers", *_plug_ins(), *_modules_below(ChatEnv)]
    for spec in list(gym.registry.values()):
        if isinstance(rubric := spec.kwargs.get("rubric"), dict):
            paths += [spec.entry_point, spec.kwargs.get("expert"), *spec.kwargs.get("tools", ())]
            paths += [part.get("score") for part in rubric.values()]
    names = {path.partition(":")[0].partition(".")[0] for path in paths if isinstance(path, str)}
    return sorted(set(filter(str.isidentifier, names)) - sys.stdlib_module_names - {"__main__"})


def files_of(package: str, folder: str) -> list[str]:
    """Its folder there, or its one file with the compiled copies of that."""
    patterns = package, f"{package}.*", f"__pycache__/{package}.*"
    return [str(path) for pattern in patterns for path in Path(folder).glob(pattern)]


@cache
def _plug_ins() -> list[str]:
    return [point.module for point in entry_points(group="mtrl.bundles")]


def _modules_below(kind: type[ChatEnv]) -> list[str]:
    below = (name for subclass in kind.__subclasses__() for name in _modules_below(subclass))
    return [kind.__module__, *below]
