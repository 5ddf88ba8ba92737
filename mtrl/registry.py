"""Registry files: names for an environment with its options and rubric."""

import sys
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
from pydantic import Field, field_validator

from mtrl.config import TrainConfig
from mtrl.errors import UsageError, unknown
from mtrl.files.documents import read_yaml
from mtrl.rewards.rubric import PartSettings, named_parts
from mtrl.settings import Function, Settings, import_callable


class Bundle(Settings):
    env: Function = "mtrl.envs.tool_env:ToolEnv"
    description: str = ""
    options: dict[str, Any] = Field(default_factory=dict)
    rubric: dict[str, PartSettings] = Field(
        default_factory=lambda: named_parts(None), min_length=1, validate_default=True
    )
    train: dict[str, Any] = Field(default_factory=dict)

    @field_validator("train")
    @classmethod
    def _holds_training_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        TrainConfig.model_validate(keys)
        return keys


class RegistryFile(Settings):
    version: Literal[1]
    bundles: dict[Annotated[str, Field(pattern=r"^([\w.-]+/)?[\w.-]+$")], Bundle]


FILE = "registry.yaml"
BUNDLES: dict[str, Bundle] = {}


def register(path: str | PathLike[str]) -> None:
    """Make every bundle of a registry file available to `gym.make` and to the trainers."""
    bundles = RegistryFile.parse(read_yaml(Path(path)), str(path)).bundles
    folder = Path(path).resolve().parent
    for bundle in bundles.values():
        _find_modules_in(folder, bundle)
        bundle.options.update(_files_in(folder, bundle.options, ("data", "test_data", "corpus")))
        for name, part in bundle.rubric.items():
            if part.judge:
                files = _files_in(folder, vars(part.judge), ("questions", "constitution", "model"))
                bundle.rubric[name] = part.model_copy(
                    update={"judge": part.judge.model_copy(update=files)}
                )
    add(bundles, str(path))


def _files_in(folder: Path, keys: dict[str, Any], names: tuple[str, ...]) -> dict[str, str]:
    """A registry file names its files from where it is."""
    paths = {name: folder / keys[name] for name in names if isinstance(keys.get(name), str)}
    return {name: str(path) for name, path in paths.items() if path.exists()}


def _find_modules_in(folder: Path, bundle: Bundle) -> None:
    """A module that lies beside it need not be installed."""
    named = [
        bundle.env,
        *(part.score for part in bundle.rubric.values()),
        bundle.options.get("expert"),
    ]
    tools = bundle.options.get("tools")
    for path in filter(None, [*named, *(tools if isinstance(tools, list) else ())]):
        top = str(path).partition(":")[0].partition(".")[0]
        beside = top.isidentifier() and any((folder / name).exists() for name in (top, f"{top}.py"))
        if beside and top not in sys.modules and find_spec(top) is None:
            sys.path.append(str(folder))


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
    import_callable(require(name).env)
    return gym.make(name, disable_env_checker=True, **options)
