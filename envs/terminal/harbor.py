"""Reading Harbor's task folders."""

import hashlib
import re
import stat
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from mtrl.config.base import describe
from mtrl.envs.sandbox.inside.files import Entry, Snapshot, put
from mtrl.errors import UsageError
from mtrl.files.decoding import read_text
from mtrl.types import Task

MAX_TEXT_CHARS = 1_000_000
_MAX_FILES, _MAX_BYTES = 20_000, 256 << 20
_CANARIES = re.compile(r"\A(\s*(<!--|#).*canary.*\n)+", re.IGNORECASE)
_OF_THE_HOST = re.compile(r"\$\{\w+(?::-(.*))?\}")


class Unusable(UsageError):
    """A task cannot be played here, and is left out."""


class _Section(BaseModel):
    """What is used of any table of a task.toml. Harbor's other keys have no effect."""

    timeout_sec: float = Field(600, gt=0, le=1e6)
    build_timeout_sec: float = Field(600, gt=0, le=1e6)
    docker_image: str | None = None
    workdir: str | None = None
    env: dict[str, str] = {}
    os: Literal["linux"] = "linux"

    @property
    def variables(self) -> dict[str, str]:
        """Harbor fills `${NAME}` from the host, whose secrets a task must not get."""
        return {name: _OF_THE_HOST.sub(r"\1", value) for name, value in self.env.items()}


class _StepTable(BaseModel):
    name: str = Field(pattern=r"^[^./][^/]*$")
    verifier: _Section = _Section()
    min_reward: float | dict[str, float] = {}


class _TaskFile(BaseModel):
    metadata: dict[str, Any] = {}
    environment: _Section = _Section()
    verifier: _Section = _Section()
    solution: _Section = _Section()
    steps: list[_StepTable] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"


@dataclass(frozen=True)
class TaskStep:
    instruction: str
    folder: Path
    verifier: _Section
    min_rewards: dict[str, float]
    """The episode ends with this step if its verifier gives less."""
    weight: float
    """Its share of the task's reward."""


@dataclass(frozen=True, kw_only=True)
class HarborTask(Task):
    folder: Path
    version: bytes
    """It changes when any of the task's files does."""
    steps: tuple[TaskStep, ...]
    config: _TaskFile

    def __hash__(self) -> int:
        return hash(self.version)


def task_folders(root: Path) -> list[Path]:
    """One task's folder, or the tasks at any depth below it."""
    if (root / "task.toml").exists() or (root / "instruction.md").exists():
        return [root]
    inner = (entry for entry in sorted(root.iterdir()) if entry.is_dir() and not _is_litter(entry))
    deeper = (entry for entry in inner if not entry.is_symlink() or (entry / "task.toml").exists())
    return [task for entry in deeper for task in task_folders(entry)]


def read_task(folder: Path, name: str) -> HarborTask:
    version, folder = hashlib.sha256(), folder.resolve()
    for path in _paths_under(folder):
        if path.is_symlink() and not (path.exists() and path.resolve().is_relative_to(folder)):
            raise Unusable(f"{path.relative_to(folder)} is a link to nothing inside the task")
        status = path.lstat()
        version.update(ascii((path, status.st_size, status.st_ctime_ns)).encode())
    if any((folder / "environment").glob("docker-compose.y*ml")):
        raise Unusable("it needs Docker Compose")
    try:
        config = _TaskFile.model_validate(tomllib.loads(text_of(folder / "task.toml")))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Unusable(f"task.toml: {error}") from None
    except ValidationError as error:
        raise Unusable(f"task.toml: {describe(error)}") from None
    steps = tuple(_steps_of(folder, config))
    info = {k: v for k, v in config.metadata.items() if isinstance(v, str | int | float)}
    return HarborTask(
        name,
        steps[0].instruction,
        kind=str(info.get("category", "")),
        info=info,
        folder=folder,
        version=version.digest(),
        steps=steps,
        config=config,
    )


def text_of(path: Path) -> str:
    if not path.is_file():
        raise Unusable(f"it has no {path.name} in {path.parent}")
    return read_text(path, MAX_TEXT_CHARS)


def files_in(folder: Path) -> dict[str, Entry]:
    """By their paths within the folder, which need not exist."""
    entries, room = dict[str, Entry](), _MAX_BYTES
    for path in _paths_under(folder) if folder.is_dir() else ():
        status = path.lstat()
        if (room := room - status.st_size) < 0 or len(entries) >= _MAX_FILES:
            raise Unusable(f"{folder} holds over {_MAX_FILES:,} files or {_MAX_BYTES >> 20} MB")
        data = path.read_bytes() if stat.S_ISREG(status.st_mode) else b""
        data = bytes(path.readlink()) if path.is_symlink() else data
        entries[str(path.relative_to(folder))] = Entry(status.st_mode, data, status.st_mtime_ns)
    return entries


def with_files(snapshot: Snapshot, folder: str, entries: dict[str, Entry]) -> Snapshot:
    snapshot = dict(snapshot)
    for path, entry in entries.items():
        put(snapshot, f"{folder}/{path}", entry)
    return snapshot


def _steps_of(folder: Path, config: _TaskFile) -> Iterator[TaskStep]:
    tables = config.steps or [_StepTable(name="only")]
    for table in tables:
        place = folder / "steps" / table.name if config.steps else folder
        instruction = _CANARIES.sub("", text_of(place / "instruction.md")).strip()
        if not instruction:
            raise Unusable(f"{place / 'instruction.md'} is empty")
        if not any((above / "tests/test.sh").is_file() for above in (folder, place)):
            raise Unusable(f"it has no tests/test.sh in {place}")
        changes = table.verifier.model_dump(exclude_unset=True)
        changes["env"] = config.verifier.env | table.verifier.env
        least, is_mean = table.min_reward, config.multi_step_reward_strategy == "mean"
        yield TaskStep(
            instruction,
            place,
            config.verifier.model_copy(update=changes),
            least if isinstance(least, dict) else {"reward": least},
            1 / len(tables) if is_mean else float(table is tables[-1]),
        )


def _paths_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        yield entry
        if entry.is_dir() and not entry.is_symlink():
            yield from _paths_under(entry)


def _is_litter(path: Path) -> bool:
    return path.name.startswith((".", "__"))
