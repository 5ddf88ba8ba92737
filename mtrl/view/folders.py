"""The folders on show: finding them, and telling how far each has come."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from mtrl.errors import UsageError
from mtrl.runs.checkpoints import STATE, Checkpoints, RunState, read_state
from mtrl.runs.folder import (
    COMPARE_CONFIG,
    CONFIG,
    EPISODES,
    EVAL_CONFIG,
    METRICS,
    RESULT,
    RunFolder,
    is_in_use,
    read_config,
    read_record,
)
from mtrl.view.index import Index
from mtrl.view.metrics import HELD_OUT, Metrics, Series, points_of_score

State = Literal["running", "finished", "stopped"]
_T = TypeVar("_T")


class Folder:
    """Any of its files may be missing, damaged, or replaced between two looks."""

    def __init__(self, path: Path, config_name: str):
        self.path, self.name, self._config_name = path, path.resolve().name, config_name
        self._problems: dict[object, str] = {}

    @property
    def config(self) -> dict[str, Any]:
        return self.read(self.path / self._config_name, read_config) or {}

    @property
    def problems(self) -> list[str]:
        """Why files could not be read when they were last asked for."""
        return sorted(set(self._problems.values()))

    def require_a_config(self) -> None:
        read_config(self.path / self._config_name)

    def read(self, path: Path, reader: Callable[[Path], _T]) -> _T | None:
        """A file is parsed again only once it has changed."""
        self._problems.pop(reading := (path.name, reader), None)
        try:
            stat = path.stat()
            return _parsed(reader, path, stat.st_ino, stat.st_mtime_ns, stat.st_size)  # type: ignore[no-any-return]
        except FileNotFoundError:
            return None
        except (UsageError, OSError) as error:
            self._problems[reading] = f"A file cannot be read: {error}"
            return None


class RunView(Folder):
    """A training run or an evaluation."""

    def __init__(self, path: Path, comparison: Path | None = None):
        self.is_an_evaluation = (path / EVAL_CONFIG).is_file()
        super().__init__(path, EVAL_CONFIG if self.is_an_evaluation else CONFIG)
        self.comparison = comparison
        self.index, self.metrics = Index(path / EPISODES), Metrics(path / METRICS)

    @property
    def competes(self) -> bool:
        """Whether it counts in a comparison, as its warm start and its rate search do not."""
        return self.comparison is not None and self.path.parent == self.comparison / "runs"

    @property
    def result(self) -> dict[str, Any]:
        return self.read(self.path / RESULT, read_record) or {}

    @property
    def checkpoint(self) -> Path | None:
        return Checkpoints(RunFolder(self.path)).latest()

    @property
    def saved(self) -> RunState:
        """As of its latest checkpoint. One that is sent on without those still has its result."""
        state = (latest := self.checkpoint) and self.read(latest / STATE, _read_state)
        return state or self.read(self.path / RESULT, _state_in_result) or RunState()

    @property
    def state(self) -> State:
        """A finished run that is given more steps keeps its old result meanwhile."""
        if is_in_use(self.path):
            return "running"
        self.metrics.catch_up()
        logged, steps = self.metrics.last_step.get("train", 0), self.result.get("steps")
        is_outdated = isinstance(steps, int) and logged > steps
        return "finished" if (self.path / RESULT).is_file() and not is_outdated else "stopped"

    def advance(self) -> bool:
        self.index.has_segments = bool(self.config.get("segment_turns"))
        return self.index.advance()

    def series(self) -> dict[str, Series]:
        """Those of its log, with the held-out scores from before and after training."""
        self.metrics.catch_up()
        with self.metrics.lock:
            series = {name: dict(points) for name, points in self.metrics.series.items()}
        saved = self.saved
        for stage, step in (("warmup", 0), ("final", saved.steps_of_the_model)):
            if score := saved.scores.get(stage):
                for name, point in points_of_score(score, HELD_OUT).items():
                    series.setdefault(name, {})[step] = point
        return series


def find(path: Path) -> Iterator[tuple[Path, Path | None]]:
    """Each run, evaluation or comparison at or just below `path`, and the comparison it is of."""
    for candidates in ([path], sorted(path.glob("runs/*")), sorted(path.glob("*"))):
        found = [
            entry for entry in candidates if _is_a_run(entry) or (entry / COMPARE_CONFIG).is_file()
        ]
        for folder in found:
            if _is_a_run(folder):
                yield folder, None
            else:
                yield folder, folder
                inner = (sorted(folder.glob(pattern)) for pattern in ("runs/*", "*", "*/*"))
                runs = dict.fromkeys(run for paths in inner for run in paths)
                yield from ((run, folder) for run in runs if _is_a_run(run))
        if found:
            return


def _is_a_run(folder: Path) -> bool:
    has_logs = (folder / CONFIG).is_file() and (folder / EPISODES).is_file()
    return has_logs or RunFolder(folder).is_run or (folder / EVAL_CONFIG).is_file()


def _read_state(path: Path) -> RunState:
    return _with_readable_scores(read_state(path.parent), path)


def _state_in_result(path: Path) -> RunState:
    result = read_record(path)
    known = {key: result[key] for key in ("steps", "tokens", "scores", "faults") if key in result}
    try:
        state = RunState(**known if "scores" in known else {})
    except ValueError:
        raise UsageError(f"{path}: it is not the result of a run") from None
    return _with_readable_scores(state, path)


def _with_readable_scores(state: RunState, path: Path) -> RunState:
    for stage, score in state.scores.items():
        try:
            points_of_score(score, "")
        except ValueError as error:
            raise UsageError(f"{path}: scores.{stage}: {error}") from None
    return state


@lru_cache(maxsize=4096)
def _parsed(reader: Callable[[Path], Any], path: Path, *version: int) -> Any:
    return reader(path)
