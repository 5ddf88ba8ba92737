"""Where each group lies in a run's episodes, with what it can be filtered by."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from mtrl.actions import message_text
from mtrl.auditing.signs import signs_in
from mtrl.runs.folder import without_version
from mtrl.text import shorten
from mtrl.types import Episode

_EPISODE = TypeAdapter(Episode)
_LINES_AT_A_TIME = 200
_MAX_TITLE_CHARS, _MAX_TEXT_CHARS = 200, 20_000


@dataclass
class _Group:
    summary: dict[str, Any]
    lines: list[tuple[int, int]] = field(default_factory=list)
    """Each episode's offset and line number."""


class Index:
    """It reads only what was added since it last looked. A resumed run cuts its log back."""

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
    for message in episode.messages:
        if message["role"] == "assistant":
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
