"""Registry files: names for an environment with its options and rubric."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
from pydantic import Field, field_validator

from mtrl.config import TrainConfig
from mtrl.errors import UsageError, unknown
from mtrl.files.documents import read_yaml
from mtrl.rewards.rubric import ImportPath, Part
from mtrl.settings import Settings


class Bundle(Settings):
    env: ImportPath
    description: str = ""
    options: dict[str, Any] = Field(default_factory=dict)
    rubric: dict[str, Part] = Field(min_length=1)
    train: dict[str, Any] = Field(default_factory=dict)

    @field_validator("train")
    @classmethod
    def _holds_training_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        TrainConfig.model_validate(keys)
        return keys


class RegistryFile(Settings):
    version: Literal[1]
    bundles: dict[Annotated[str, Field(pattern=r"^([\w.-]+/)?[\w.-]+$")], Bundle]


BUNDLES: dict[str, Bundle] = {}


def register(path: str | PathLike[str]) -> None:
    """Make every bundle of a registry file available to `gym.make` and to the trainers."""
    bundles = RegistryFile.parse(read_yaml(Path(path)), str(path)).bundles
    for bundle in bundles.values():
        for name, part in bundle.rubric.items():
            bundle.rubric[name] = _with_files_from(Path(path).resolve().parent, part)
    add(bundles, str(path))


def _with_files_from(folder: Path, part: Part) -> Part:
    """A judge's files are named from where the registry file is."""
    if part.judge is None:
        return part
    named = {key: getattr(part.judge, key) for key in ("questions", "constitution", "model")}
    paths = {key: folder / name for key, name in named.items() if isinstance(name, str)}
    found = {key: str(path) for key, path in paths.items() if path.exists()}
    return part.model_copy(update={"judge": part.judge.model_copy(update=found)})


def add(bundles: dict[str, Bundle], where: str) -> None:
    new = {name: bundle for name, bundle in bundles.items() if BUNDLES.get(name) != bundle}
    if taken := [name for name in new if name in gym.registry]:
        raise UsageError(f"{where}: the name {taken[0]!r} is already registered")
    for name, bundle in new.items():
        rubric = {
            part_name: part.model_dump(exclude_none=True)
            for part_name, part in bundle.rubric.items()
        }
        gym.register(name, entry_point=bundle.env, kwargs={**bundle.options, "rubric": rubric})
        BUNDLES[name] = bundle


def require(name: str) -> Bundle:
    if name not in BUNDLES:
        raise UsageError(unknown("environment", name, BUNDLES))
    return BUNDLES[name]


def make(name: str, /, **options: Any) -> gym.Env[Any, Any]:
    """`gym.make` for a bundle, with our error for a mistyped name."""
    require(name)
    return gym.make(name, disable_env_checker=True, **options)
