"""The runs on show, what the page may ask about them, and an index of each one's episodes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from mtrl.actions import message_text
from mtrl.auditing.run_audit import signs_in
from mtrl.errors import UsageError
from mtrl.runs.checkpoints import Checkpoints, RunState
from mtrl.runs.folder import (
    CONFIG,
    EPISODES,
    EVAL_CONFIG,
    METRICS,
    RunFolder,
    read_config,
    without_version,
)
from mtrl.runs.trends import held_out_by_step
from mtrl.text import shorten
from mtrl.types import Episode

_EPISODE = TypeAdapter(Episode)
_LINES_AT_A_TIME = 200
_MAX_TITLE_CHARS, _MAX_TEXT_CHARS = 200, 20_000
_MAX_POINTS = 1000


@dataclass
class _Group:
    summary: dict[str, Any]
    lines: list[tuple[int, int]] = field(default_factory=list)
    """Each episode's offset and line number."""


class Index:
    """Where each group lies in a log of episodes, with what it can be filtered by.

    It reads only what was added since it last looked. A resumed run cuts its log back.
    """

    def __init__(self, path: Path):
        self._path, self.epoch = path, 0
        self._clear()

    @property
    def progress(self) -> float:
        return self._offset / self._size if self._size else 1.0

    def advance(self) -> bool:
        """Whether there was more to read."""
        if not self._path.exists():
            return False
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                self.epoch += 1
                self._clear()
                return True
            self._size, start = self._path.stat().st_size, self._offset
            for _ in range(_LINES_AT_A_TIME):
                if not (line := file.readline()).endswith(b"\n"):
                    self._size = self._offset  # the rest is still being written
                    break
                self._add(line)
        return self._offset > start

    def summaries(self, start: int) -> list[dict[str, Any]]:
        return [dict(group.summary) for group in self.groups[start:]]

    def episodes(self, group: int) -> list[dict[str, Any]]:
        with self._path.open("rb") as file:
            found = []
            for offset, number in self.groups[group].lines:
                file.seek(offset)
                found.append(_shown(_read(file.readline())[1]) | {"line": number})
        return found

    def _clear(self) -> None:
        self.groups: list[_Group] = []
        self._open: dict[Any, _Group] = {}
        self._offset = self._size = self._lines = self.unreadable = 0
        self._last: bytes = b""

    def _add(self, line: bytes) -> None:
        place = self._offset, self._lines + 1
        self._offset, self._lines, self._last = self._offset + len(line), self._lines + 1, line
        try:
            record, episode = _read(line)
        except (ValueError, RecursionError):
            self.unreadable += bool(line.strip())
            return
        key = record.get("phase"), record.get("step"), episode.group, episode.role
        if key not in self._open:
            if any(other[:3] != key[:3] for other in self._open):  # a game's roles come mixed
                self._open = {}
            self._open[key] = _Group(_summary(record, episode, len(self.groups)))
            self.groups.append(self._open[key])
        group = self._open[key]
        group.lines.append(place)
        summary, signs = group.summary, {*group.summary["signs"], *_signs(episode)}
        summary["reward"] += (episode.reward - summary["reward"]) / len(group.lines)
        summary.update(
            size=len(group.lines), solved=summary["solved"] + episode.success, signs=sorted(signs)
        )


def _read(line: bytes) -> tuple[dict[str, Any], Episode]:
    record = without_version(json.loads(line), "an episode")
    return record, _EPISODE.validate_python(record)


def _summary(record: dict[str, Any], episode: Episode, number: int) -> dict[str, Any]:
    asked = (message_text(message) for message in episode.messages if message.get("role") == "user")
    return {
        "id": number,
        "phase": record.get("phase"),
        "step": record.get("step"),
        "task": episode.task_id,
        "role": episode.role,
        "title": next(asked, "")[:_MAX_TITLE_CHARS],
        **{"size": 0, "solved": 0, "reward": 0.0, "signs": []},
    }


def _signs(episode: Episode) -> list[str]:
    if episode.failure:
        return ["not scored"]
    return [name.replace("_", " ") for name, holds in signs_in(episode).items() if holds]


def _shown(episode: Episode) -> dict[str, Any]:
    """Each turn with the replies that it got."""
    heard: list[list[str]] = [[]]
    for message, is_a_turn in episode.sampled_messages():
        if is_a_turn:
            heard.append([])
        elif message["role"] != "system":
            heard[-1].append(shorten(message_text(message), _MAX_TEXT_CHARS))
    heard += [[] for _ in episode.turns]
    turns = [
        {
            "text": shorten(turn.text, _MAX_TEXT_CHARS),
            "replies": replies,
            "advantage": turn.advantage,
            "rewards": turn.rewards,
            "verdicts": turn.verdicts,
        }
        for turn, replies in zip(episode.turns, heard[1:], strict=False)
    ]
    return {
        "opening": heard[0],
        "turns": turns,
        "outcome": episode.outcome,
        "verdicts": episode.verdicts,
        "success": episode.success,
        "ending": episode.failure or episode.ending,
        "signs": _signs(episode),
    }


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
    if (folder / EVAL_CONFIG).is_file():
        return folder / EVAL_CONFIG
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
    return {
        "about": about,
        "series": {name: _thinned_points(points) for name, points in series.items()},
    }


def _thinned_points(by_step: dict[int, float]) -> list[tuple[int, float]]:
    points = sorted(by_step.items())
    return points[::-1][:: -(-len(points) // _MAX_POINTS)][::-1]
