"""Episodes as JSON Lines."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mtrl.errors import UsageError
from mtrl.runs.folder import EPISODES, RunFolder
from mtrl.settings import describe
from mtrl.types import Episode

_EPISODE = TypeAdapter(Episode)


def episode_record(episode: Episode, phase: str, step: int | None) -> dict[str, Any]:
    """`phase` is "train", or the held-out scoring that the episode belongs to."""
    return {"phase": phase, "step": step, **_EPISODE.dump_python(episode, warnings=False)}


def read_episodes(run: RunFolder, phase: str) -> Iterator[Episode]:
    return (episode for _, _, episode in placed_episodes(run, phase))


def placed_episodes(run: RunFolder, phase: str) -> Iterator[tuple[str, int, Episode]]:
    """Each with its file and line, and its step."""
    for where, record in run.read_log(EPISODES):
        if record.get("phase") == phase:
            try:
                yield where, record.get("step") or 0, _EPISODE.validate_python(record)
            except ValidationError as error:
                raise UsageError(f"{where}: {describe(error)}") from None


def best_episodes(path: Path) -> list[Episode]:
    """For each task that the run solved in training, its best-rewarded, shortest episode."""
    best: dict[tuple[str, str], Episode] = {}
    for episode in read_episodes(RunFolder.existing(path), "train"):
        if episode.success:
            task = (episode.task_id, repr(episode.messages[:2]))  # a file's ids may repeat
            best[task] = max(best.get(task, episode), episode, key=_merit)
    if not best:
        raise UsageError(f"{path}: the run has no successful training episode to learn from")
    return list(best.values())


def _merit(episode: Episode) -> tuple[float, int]:
    return round(episode.reward, 9), -episode.sampled_tokens
