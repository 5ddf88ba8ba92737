"""A run's folder: its config and its logs."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from mtrl.config.base import describe
from mtrl.errors import UsageError
from mtrl.files.atomic import DRAFT_SUFFIX, write_atomically
from mtrl.files.documents import parse_json, read_yaml
from mtrl.files.ledger import JUDGEMENTS, SPENDING
from mtrl.redaction import scrubbed
from mtrl.runs.migrations import CONFIG_VERSION, migrated_config

FORMAT_VERSION = 1
CONFIG, METRICS, EPISODES = "config.yaml", "metrics.jsonl", "episodes.jsonl"
RESULT, CURVE, MODEL, CHECKPOINTS = "result.json", "curve.png", "model", "checkpoints"
ADAPTER, TRAINED_ON = "adapter", "trained_on.json"
JOURNALS, EVAL_CONFIG, FINGERPRINT = "journals", "eval.yaml", "fingerprint.json"
PROGRESS, COMPARE_CONFIG = "progress.json", "compare.yaml"
SERVED = f"served{DRAFT_SUFFIX}"
_LOCK = ".lock"
_LOCK_PATIENCE_SECONDS = 0.25  # `is_in_use` holds the lock for an instant
_Model = TypeVar("_Model", bound=BaseModel)


def without_version(record: Any, where: str, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    """A stored record's content, once its format is known to be one that we read."""
    if not isinstance(record, dict):
        raise UsageError(f"{where}: expected an object")
    content = dict(record)
    version = content.pop("version", newest)
    if not any(version in (known, str(known)) for known in range(1, newest + 1)):
        raise UsageError(
            f"{where}: format version {version!r}, but this mtrl reads {newest}; upgrade it"
        )
    return content


def to_json(record: Mapping[str, Any], indent: int | None = None) -> bytes:
    text = json.dumps({"version": FORMAT_VERSION, **record}, indent=indent)
    return scrubbed(text).encode() + b"\n"


def read_config(path: Path) -> dict[str, Any]:
    document = read_yaml(path)
    keys = without_version(document, str(path), CONFIG_VERSION)
    return migrated_config(keys, int(document.get("version", CONFIG_VERSION)))


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    document = {"version": CONFIG_VERSION, **config}
    write_atomically(path, yaml.safe_dump(document, sort_keys=False, allow_unicode=True).encode())


def read_record(path: Path) -> dict[str, Any]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return without_version(parse_json(text, path), str(path))


def read_as(kind: type[_Model], path: Path) -> _Model:
    try:
        return kind.model_validate(read_record(path))
    except ValidationError as error:
        raise UsageError(f"{path}: {describe(error)}") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out. The lock dies with its process, so a kill leaves none."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK).acquire(timeout=_LOCK_PATIENCE_SECONDS)
    except Timeout:
        raise UsageError(f"{folder} is in use by another process") from None
    except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    with lock:
        yield


def is_in_use(folder: Path) -> bool:
    """Whether a process has it `locked`. On POSIX, asking needs no right to write there."""
    try:
        with (folder / _LOCK).open("rb") as file:
            if sys.platform == "win32":
                FileLock(folder / _LOCK).acquire(blocking=False).lock.release()
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | Timeout)
    return False


def require_empty(folder: Path, but_for: Iterable[str] = ()) -> None:
    """What a crash before the first config can leave does not count."""
    if folder.exists():
        ignored = {_LOCK, SPENDING, JUDGEMENTS, *but_for}
        if not folder.is_dir() or any(
            entry.name not in ignored and entry.suffix != DRAFT_SUFFIX for entry in folder.iterdir()
        ):
            raise UsageError(f"{folder} exists and is not an empty folder; change --out")


class RunFolder:
    """It is `read_only` to every rank but the first, and then what they would write is dropped."""

    def __init__(self, path: Path, read_only: bool = False):
        self.path, self.read_only = path, read_only

    @classmethod
    def existing(cls, path: Path) -> Self:
        run = cls(path)
        if not run.is_run:
            raise UsageError(f"{path} is not a run: it has no {CONFIG}")
        return run

    @property
    def is_run(self) -> bool:
        return (self.path / CONFIG).is_file() and (self.path / CHECKPOINTS).is_dir()

    def require_unused(self) -> None:
        if self.is_run:
            raise UsageError(
                f"{self.path} already holds a run; continue it with --resume, or change --out"
            )
        checkpoints = self.path / CHECKPOINTS
        require_empty(self.path, but_for=() if any(checkpoints.glob("*")) else [CHECKPOINTS])

    def read_config(self) -> dict[str, Any]:
        return read_config(self.path / CONFIG)

    def write_config(self, config: Mapping[str, Any]) -> None:
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        write_config(self.path / CONFIG, config)

    def append(self, log: str, records: Iterable[Mapping[str, Any]]) -> None:
        if self.read_only:
            return
        with (self.path / log).open("ab") as file:
            file.writelines(map(to_json, records))
            file.flush()
            os.fsync(file.fileno())

    def read_log(self, log: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each record with its place. A last line that a crash cut short is passed over."""
        path = self.path / log
        if path.exists():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                for number, line in enumerate(file, 1):
                    if line.endswith("\n") and line.strip():
                        where = f"{path}, line {number}"
                        yield where, without_version(parse_json(line, path, number), where)

    def log_sizes(self) -> dict[str, int]:
        paths = (self.path / log for log in (METRICS, EPISODES))
        return {path.name: path.stat().st_size if path.exists() else 0 for path in paths}

    def rewind_logs(self, sizes: Mapping[str, int]) -> None:
        """Drop what was logged after a checkpoint: those steps are about to be taken again.

        A log that is shorter than it was then loses its last line, if that is torn.
        """
        for log, size in self.log_sizes().items():
            if size and not self.read_only:
                with (
                    (self.path / log).open("rb") as file,
                    mmap(file.fileno(), 0, access=ACCESS_READ) as content,
                ):
                    whole = content.rfind(b"\n", 0, sizes.get(log, 0)) + 1
                if whole < size:
                    os.truncate(self.path / log, whole)
