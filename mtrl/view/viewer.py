"""The runs on show, and what the page may ask about them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mtrl.errors import UsageError
from mtrl.runs import eval_folder
from mtrl.runs.checkpoints import Checkpoints, RunState
from mtrl.runs.folder import CONFIG, EPISODES, METRICS, RunFolder, read_config
from mtrl.runs.held_out import held_out_by_step
from mtrl.view.index import Index

_MAX_POINTS = 1000


class Viewer:
    def __init__(self, paths: Sequence[Path]):
        if not paths:
            raise UsageError("name a run's folder")
        self.runs = [RunFolder(run) for path in paths for run in _runs_in(path)]
        self.indexes = [Index(run.path / EPISODES) for run in self.runs]

    def advance(self) -> bool:
        """Whether there was more to read."""
        return sum(index.advance() for index in self.indexes) > 0

    def overview(self) -> list[dict[str, Any]]:
        names = [run.path.resolve().name for run in self.runs]
        names = names if len(set(names)) == len(names) else [str(run.path) for run in self.runs]
        return [_about(run) | {"name": name} for run, name in zip(self.runs, names, strict=True)]

    def groups(self, run: int, start: int) -> dict[str, Any]:
        index = self.indexes[run]
        state = {"epoch": index.epoch, "progress": index.progress, "unreadable": index.unreadable}
        return state | {"groups": index.summaries(start)}


def _config_of(folder: Path) -> Path | None:
    if (folder / eval_folder.CONFIG).is_file():
        return folder / eval_folder.CONFIG
    return folder / CONFIG if RunFolder(folder).is_run else None


def _runs_in(path: Path) -> list[Path]:
    """A comparison keeps its own under runs/."""
    for candidates in ([path], sorted(path.glob("runs/*")), sorted(path.glob("*"))):
        if found := [folder for folder in candidates if _config_of(folder)]:
            return found
    raise UsageError(f"{path} is no run, evaluation or comparison, and holds none")


def _about(run: RunFolder) -> dict[str, Any]:
    config = read_config(_config_of(run.path) or run.path / CONFIG)
    series: dict[str, dict[int, float]] = {}
    records = [record for _, record in run.read_log(METRICS)]
    for record in records:
        if record["phase"] == "train":
            for name, value in record.items():
                if isinstance(value, int | float) and name != "step":
                    series.setdefault(name, {})[record["step"]] = value
    state = RunState(tasks_digest="")
    with suppress(UsageError, OSError):  # a live run may be replacing it
        state = Checkpoints(run).latest_state()
    if held_out := held_out_by_step(records, state.scores, state.steps):
        series["held-out success"] = {step: own["success"] for step, own in held_out.items()}
    about = " · ".join(str(config[key]) for key in ("env", "trainer") if key in config)
    return {"about": about, "series": {name: _thinned(points) for name, points in series.items()}}


def _thinned(by_step: dict[int, float]) -> list[tuple[int, float]]:
    points = sorted(by_step.items())
    return points[::-1][:: -(-len(points) // _MAX_POINTS)][::-1]
