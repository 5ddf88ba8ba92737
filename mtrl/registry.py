"""Names for an environment with its options and rubric, from files, plug-ins or Python."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import entry_points
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
from pydantic import Field, TypeAdapter, ValidationError, field_validator

from mtrl.config.base import Function, Settings, import_callable, make_importable
from mtrl.config.commands import TrainConfig
from mtrl.config.objects import with_rows
from mtrl.errors import UsageError, unknown
from mtrl.files.documents import read_yaml
from mtrl.rewards.rubric import Parts, PartSettings, named_parts
from mtrl.runs.migrations import migrated_options

ENTRY_POINTS, VARIABLE = "mtrl.bundles", "MTRL_REGISTRY"
_NAME = r"^([\w.-]+/)?[\w.-]+$"
_MIXTURE = r"([^\s=]+=\d+(\.\d+)?(e[+-]\d+)?( |$))+"
_SHARE: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(gt=0, allow_inf_nan=False)])


class Bundle(Settings):
    env: Function = "mtrl.envs.tool_env:ToolEnv"
    description: str = ""
    options: dict[str, Any] = Field(default_factory=dict)
    rubric: dict[str, PartSettings] = Field(
        default_factory=lambda: named_parts(None), min_length=1, validate_default=True
    )
    train: dict[str, Any] = Field(default_factory=dict)
    _is_from_python: bool = False

    @field_validator("train")
    @classmethod
    def _holds_training_keys(cls, keys: dict[str, Any]) -> dict[str, Any]:
        TrainConfig.model_validate(keys)
        return keys


class RegistryFile(Settings):
    version: Literal[1]
    bundles: dict[Annotated[str, Field(pattern=_NAME)], Bundle]


FILE = "registry.yaml"
_FILES = ("data", "test_data", "corpus", "databases", "demos")
BUNDLES: dict[str, Bundle] = {}
_FOUND_IN: dict[str, Path] = {}


def register(
    path: str | PathLike[str],
    *,
    env: str | Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    rubric: Parts | None = None,
    train: Mapping[str, Any] | None = None,
    description: str | None = None,
) -> None:
    """Make environments available to `gym.make` and to the trainers.

    Alone, `path` is a registry file. With any other argument it is the name of one new bundle,
    which replaces an earlier one of that name. `env` is then a class, or a function that makes an
    environment; without it, `options` give the `data` and the `tools`. `rubric` is a list of
    reward functions and `Part`s; without it, success is the reward. `train` holds the training
    settings that suit the bundle.
    """
    given = {"env": env, "options": options, "train": train, "description": description}
    given = {key: value for key, value in given.items() if value is not None}
    if not given and rubric is None:
        return register_file(path)
    if not re.match(_NAME, name := str(path)):
        raise UsageError(
            f"a bundle's name is like me/shop, in letters, digits, . and -, not {name!r}"
        )
    bundle = Bundle.parse(given | ({} if rubric is None else {"rubric": named_parts(rubric)}), name)
    try:
        bundle.options.update(
            with_rows(bundle.options) | _files_in(Path.cwd(), bundle.options, _FILES)
        )
    except ValueError as error:
        raise UsageError(f"{name}: data: {error}") from None
    bundle._is_from_python = True
    return add({name: bundle}, "register")


def register_file(path: str | PathLike[str], was_asked_for: bool = True) -> None:
    """One that was merely found adds its folder to Python's path only when a bundle is used."""
    bundles = RegistryFile.parse(read_yaml(Path(path)), str(path)).bundles
    folder = Path(path).resolve().parent
    for bundle in bundles.values():
        if was_asked_for:
            _find_modules_in(folder, bundle)
        options = migrated_options(bundle.options) | _files_in(folder, bundle.options, _FILES)
        bundle.options.clear()
        bundle.options.update(options)
        bundle.train.update(_files_in(folder, bundle.train, _FILES))
        for name, part in bundle.rubric.items():
            if part.judge:
                names = ("questions", "constitution", *["model"] * (not part.judge.base_url))
                files = _files_in(folder, vars(part.judge), names)
                bundle.rubric[name] = part.model_copy(
                    update={"judge": part.judge.model_copy(update=files)}
                )
    add(bundles, str(path))
    if not was_asked_for:
        _FOUND_IN.update(dict.fromkeys(bundles, folder))


def _files_in(folder: Path, keys: dict[str, Any], names: tuple[str, ...]) -> dict[str, str]:
    """A registry file names its files from where it is."""
    paths = {name: folder / keys[name] for name in names if isinstance(keys.get(name), str)}
    return {name: str(path) for name, path in paths.items() if path.exists()}


def _find_modules_in(folder: Path, bundle: Bundle) -> None:
    """Any option or setting may name a function as `module:name`, alone or in a list."""
    scores = (part.score for part in bundle.rubric.values())
    for value in (bundle.env, *scores, *bundle.options.values(), *bundle.train.values()):
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, str) and ":" in path:
                make_importable(path, folder)


def add(bundles: dict[str, Bundle], where: str) -> None:
    new = {n: b for n, b in bundles.items() if b._is_from_python or BUNDLES.get(n) != b}
    for name in (name for name in new if name in gym.registry):
        if not (new[name]._is_from_python and name in BUNDLES):
            raise UsageError(f"{where}: the name {name!r} is already registered")
    for name, bundle in new.items():
        rubric = {n: part.model_dump(exclude_none=True) for n, part in bundle.rubric.items()}
        gym.registry.pop(name, None)
        # Gymnasium's passive checker breaks for good if its first reset raises.
        register = partial(gym.register, name, disable_env_checker=True)
        if bundle._is_from_python:
            from mtrl.envs.factories import Factory  # `import mtrl` stays quick

            chosen = {"rubric": rubric} if "rubric" in bundle.model_fields_set else {}
            register(entry_point=Factory(bundle.env, bundle.options | chosen))
        else:
            register(entry_point=bundle.env, kwargs={**bundle.options, "rubric": rubric})
        BUNDLES[name] = bundle


def mixture_name(shares: Mapping[str, Any]) -> str:
    """It is spelled as on the command line, so that it can be stored and typed again."""
    if not shares:
        raise UsageError("a mixture needs at least one environment")
    words = []
    for name, share in shares.items():
        try:
            words.append(f"{name}={_SHARE.validate_python(share):g}")
        except ValidationError:
            raise UsageError(
                f"the share of {name} must be a number above 0, not {share!r}"
            ) from None
    return " ".join(words)


def members_of(name: str) -> dict[str, float]:
    """A mixture's environments with their shares; none for a single environment."""
    pairs = (word.split("=") for word in name.split() if re.fullmatch(_MIXTURE, name))
    return {member: float(share) for member, share in pairs}


def require(name: str) -> Bundle:
    """A mixture has the training settings on which its members agree."""
    if members := members_of(name):
        first, *others = (require(member).train for member in members)
        return Bundle(train={k: v for k, v in first.items() if all(o.get(k) == v for o in others)})
    if name.startswith("python/") and name not in BUNDLES:
        raise UsageError(f"{name} was given as a Python object, and so must be given from Python")
    if name not in BUNDLES:
        raise UsageError(unknown("environment", name, BUNDLES))
    if folder := _FOUND_IN.pop(name, None):
        _find_modules_in(folder, BUNDLES[name])
    return BUNDLES[name]


def make(name: str, /, **options: Any) -> gym.Env[Any, Any]:
    """`gym.make` for a bundle, with our error for a mistyped name."""
    import_callable(require(name).env)
    if name not in BUNDLES:
        raise UsageError(f"this takes one environment, and {name} is a mixture")
    return gym.make(name, **options)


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
