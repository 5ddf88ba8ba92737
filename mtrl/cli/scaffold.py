"""`mtrl new`: a working environment to start from."""

import random
import re
from pathlib import Path
from string import Template

from mtrl import registry
from mtrl.errors import UsageError
from mtrl.files.atomic import atomic_folder

_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
_MAX_NAME_CHARS, _TASKS = 40, 600


def write_package(name: str) -> list[Path]:
    """In ./NAME."""
    module, folder = f"mtrl_{_identifier(name)}", Path(name)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already")
    words = {"name": name, "module": module, "data": "tasks.csv"}
    files = {
        "pyproject.toml": _filled("pyproject", words),
        "README.md": _filled("readme", words),
        f"{module}/__init__.py": _filled("code", words),
        f"{module}/{registry.FILE}": "version: 1\nbundles:\n" + _filled("bundle", words),
        f"{module}/tasks.csv": _tasks(),
        f"tests/test_{module}.py": _filled("test", words),
    }
    with atomic_folder(folder) as draft:
        _write(files, draft)
    return [folder / path for path in files]


def write_into_the_repository(name: str) -> list[Path]:
    """As one of mtrl's own bundles, from the root of a clone."""
    package, listing = _identifier(name), Path(registry.FILE)
    if not (listing.is_file() and Path("envs/core/chat_env.py").is_file()):
        raise UsageError("--here works only in the root of a clone of mtrl")
    words = {"name": name, "module": f"mtrl.envs.{package}", "data": f"envs/{package}/tasks.csv"}
    files = {
        f"envs/{package}/__init__.py": _filled("code", words),
        f"envs/{package}/tasks.csv": _tasks(),
        f"tests/test_{package}.py": _filled("test", words),
    }
    paths = (f"envs/{package}", f"envs/{package}.py", *files)
    if taken := [path for path in paths if Path(path).exists()]:
        raise UsageError(f"{taken[0]} exists already")
    _write(files, Path())
    with listing.open("a", encoding="utf-8") as file:
        file.write("\n" + _filled("bundle", words))
    return [*map(Path, files), listing]


def _identifier(name: str) -> str:
    if not _NAME.fullmatch(name) or len(name) > _MAX_NAME_CHARS:
        raise UsageError(
            f"a name is up to {_MAX_NAME_CHARS} lower-case letters, digits and hyphens, "
            f"and begins with a letter; {name!r} is not"
        )
    if f"mtrl/{name}" in registry.BUNDLES or name == "gym":
        raise UsageError(f"the name mtrl/{name} is taken")
    return name.replace("-", "_")


def _filled(template: str, words: dict[str, str]) -> str:
    text = (Path(__file__).parent / "template" / f"{template}.txt").read_text(encoding="utf-8")
    return Template(text).substitute(words)


def _tasks() -> str:
    rng = random.Random(0)
    pairs = ((rng.randrange(1000, 10_000), rng.randrange(1000, 10_000)) for _ in range(_TASKS))
    return "question,answer\n" + "".join(f"What is {a} plus {b}?,{a + b}\n" for a, b in pairs)


def _write(files: dict[str, str], folder: Path) -> None:
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
