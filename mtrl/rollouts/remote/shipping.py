"""What a worker needs of the trainer's machine: the user's code, the bundle, and its files."""

import hashlib
import io
import site
import sys
import sysconfig
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import gymnasium as gym
from filelock import FileLock
from pydantic import BaseModel

from mtrl import registry
from mtrl.errors import UsageError, named
from mtrl.files.cache import cache_folder
from mtrl.rollouts.recipes import EnvRecipe

MOST_BYTES = 500 * 10**6
_NAME_FILES = ("data", "test_data", "corpus", "databases", "questions", "constitution")


def modules_to_ship() -> list[str]:
    """mtrl, and whatever has been imported that is not installed."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed, paths = [Path(folder).resolve() for folder in folders], set()
    for name, module in sys.modules.copy().items():
        spec = None if "." in name else getattr(module, "__spec__", None)
        if spec is None or spec.name != name:
            continue
        for path in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
            is_python = path.stem == name and (path.is_dir() or path.suffix == ".py")
            is_installed = any(map(path.resolve().is_relative_to, installed))
            if is_python and (name == "mtrl" or not is_installed):
                paths.add(str(path.absolute()))
    return sorted(paths)


def package_of(recipe: EnvRecipe, with_files: bool) -> bytes:
    """The bundles of registry files go along, since one environment may make another."""
    bundles = {n: b for n, b in registry.BUNDLES.items() if not b._is_from_python}
    bundles[recipe.name] = registry.BUNDLES[recipe.name]
    if with_files:
        bundles[recipe.name] = _with_files(bundles[recipe.name])
        recipe = replace(recipe, options=_with_files(recipe.options))
    try:
        return bytes(cloudpickle.dumps((recipe, bundles)))
    except Exception as error:
        raise UsageError(
            f"{recipe.name} cannot be sent to env_workers ({named(error)}). Make connections "
            "and locks inside the environment, or in a module that it imports"
        ) from error


def unpacked(package: bytes) -> EnvRecipe:
    recipe, bundles = cloudpickle.loads(package)
    for name, bundle in bundles.items():
        if registry.BUNDLES.get(name) != bundle:
            gym.registry.pop(name, None)
            registry.add({name: bundle}, "the trainer")
    assert isinstance(recipe, EnvRecipe)
    return recipe


def _with_files(value: Any, key: str = "") -> Any:
    if isinstance(value, BaseModel):
        given = {name: getattr(value, name) for name in value.model_fields_set}
        return value.model_copy(update=_with_files(given))
    if type(value) is dict:
        return {name: _with_files(inner, name) for name, inner in value.items()}
    if key in _NAME_FILES and isinstance(value, str | Path) and value:
        path = Path(value).expanduser().absolute()
        return _Shipped(path) if path.exists() else value
    return value


@dataclass(frozen=True)
class _Shipped:
    """A file or a folder. It comes out of a pickle as the path of a copy on that machine."""

    path: Path

    def __reduce__(self) -> tuple[Callable[..., str], tuple[Any, ...]]:
        version, size = _version_and_size(self.path)
        archive = io.BytesIO()
        if size <= MOST_BYTES:
            with tarfile.open(fileobj=archive, mode="w") as tar:
                tar.add(self.path.resolve(), self.path.name)
        return _arrived, (self.path, version, archive.getvalue())


def _arrived(path: Path, version: str, archive: bytes) -> str:
    if path.exists() and (not archive or _version_and_size(path)[0] == version):
        return str(path)
    if not archive:
        raise UsageError(
            f"{path} is not there, and is too large to send (over {MOST_BYTES // 10**6} MB). "
            "Put it at that path on every machine"
        )
    folder = cache_folder() / "shipped" / version
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), TemporaryDirectory(dir=folder.parent) as draft:
        if not folder.exists():
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                # It is from the trainer, whose code runs here too. A task's modes must stay.
                tar.extraction_filter = lambda member, _: member
                tar.extractall(Path(draft, "files"))
            Path(draft, "files").rename(folder)
    return str(folder / path.name)


def _version_and_size(path: Path) -> tuple[str, int]:
    files = {str(f): f.stat() for f in sorted([path, *path.rglob("*")]) if f.exists()}
    listing = [(name, s.st_size, s.st_mtime_ns, s.st_mode) for name, s in files.items()]
    size = sum(stat.st_size for stat in files.values())
    return hashlib.sha256(ascii(listing).encode()).hexdigest()[:32], size
