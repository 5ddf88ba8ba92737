"""Episodes as JSON Lines: a run's own, and chats for `datasets` and TRL's `SFTTrainer`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mtrl.chat.actions import message_text
from mtrl.chat.renderers.tags import with_lessons
from mtrl.config.base import describe
from mtrl.errors import UsageError
from mtrl.files.atomic import atomic_file
from mtrl.runs.contexts import chats_of, split_by_turn
from mtrl.runs.folder import EPISODES, EVAL_CONFIG, RunFolder
from mtrl.types import Conversation, Episode

_EPISODE = TypeAdapter(Episode)


def episode_record(episode: Episode, phase: str, step: int | None) -> dict[str, Any]:
    """`phase` is "train", or the held-out scoring that the episode belongs to."""
    return {
        "phase": phase,
        "step": step,
        "reward": float(episode.reward),
        **_EPISODE.dump_python(episode, warnings=False),
    }


def read_episodes(run: RunFolder, phase: str) -> Iterator[Episode]:
    """A run that is resumed may score the same tasks again, and the last scoring counts."""
    episodes = (episode for _, _, episode in placed_episodes(run, phase))
    if phase in ("base", "warmup", "final"):
        return iter({(episode.group, episode.role): episode for episode in episodes}.values())
    return episodes


def placed_episodes(
    run: RunFolder, phase: str, log: str = EPISODES
) -> Iterator[tuple[str, int, Episode]]:
    """Each with its file and line, and its step."""
    for where, record in run.read_log(log):
        if record.get("phase") == phase:
            try:
                yield where, record.get("step") or 0, _EPISODE.validate_python(record)
            except ValidationError as error:
                raise UsageError(f"{where}: {describe(error)}") from None


def best_episodes(path: Path) -> list[Episode]:
    """For each task that a run solved in training, or an evaluation solved, its best episode."""
    best: dict[tuple[str, str], Episode] = {}
    is_evaluation = (path / EVAL_CONFIG).is_file()
    run, phase = (
        (RunFolder(path), "score") if is_evaluation else (RunFolder.existing(path), "train")
    )
    for episode in read_episodes(run, phase):
        if episode.success:
            opening, _ = split_by_turn(episode)  # a file's ids may repeat
            if episode.role:  # what a partner said first is not part of the task
                opening = opening[:2]
            task = (episode.env + episode.task_id, repr(opening))
            best[task] = max(best.get(task, episode), episode, key=_merit)
    if not best:
        raise UsageError(
            f"{path}: it has no successful {'training ' * run.is_run}episode to learn from"
        )
    return list(best.values())


def _merit(episode: Episode) -> tuple[float, int]:
    return round(episode.reward, 9), -episode.sampled_tokens


def export_chats(source: Path, out: Path, phase: str | None, solved: bool) -> int:
    if not (source / EPISODES).is_file():
        raise UsageError(f"{source} is neither a run nor an evaluation: it has no {EPISODES}")
    if out.exists() or not out.parent.is_dir():
        raise UsageError(f"{out} exists already, or its folder does not")
    phase = phase or ("train" if RunFolder(source).is_run else "score")
    count = 0
    with atomic_file(out) as file:
        for episode in read_episodes(RunFolder(source), phase):
            is_wanted = episode.turns and not episode.failure and (episode.success or not solved)
            for chat in chats_of(episode) if is_wanted else ():
                about = {
                    "task": episode.task_id,
                    "reward": float(episode.reward),
                    "success": episode.success,
                }
                file.write(json.dumps(_exported(chat, episode) | about).encode() + b"\n")
                count += 1
        if not count:
            raise UsageError(f"{source} has no {'solved ' * solved}episode of the phase {phase!r}")
    return count


def _exported(chat: Conversation, episode: Episode) -> dict[str, Any]:
    """Calls are spelled in tags, which any template keeps; but a local model's own stay calls."""
    taught = with_lessons(chat, chat.tools)
    if taught != chat and episode.turns[0].ids:
        return {"messages": chat, "tools": chat.tools}
    plain = (
        {"role": m["role"], "content": message_text(m)} | ({"weight": 0} if "weight" in m else {})
        for m in taught
    )
    return {"messages": list(plain)}
