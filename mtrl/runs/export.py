"""`mtrl export`: episodes as chat JSON Lines, for `datasets` and TRL's `SFTTrainer`."""

import json
from pathlib import Path

from mtrl.actions import message_text
from mtrl.errors import UsageError
from mtrl.files.atomic import atomic_file
from mtrl.runs.episodes import read_episodes
from mtrl.runs.folder import EPISODES, RunFolder


def export_chats(source: Path, out: Path, phase: str | None, solved: bool) -> int:
    """Calls are spelled out as the policy writes them, so that any chat template keeps them."""
    if not (source / EPISODES).is_file():
        raise UsageError(f"{source} is neither a run nor an evaluation: it has no {EPISODES}")
    if out.exists() or not out.parent.is_dir():
        raise UsageError(f"{out} exists already, or its folder does not")
    phase = phase or ("train" if RunFolder(source).is_run else "score")
    count = 0
    with atomic_file(out) as file:
        for episode in read_episodes(RunFolder(source), phase):
            if episode.turns and not episode.failure and (episode.success or not solved):
                messages = [
                    {"role": m["role"], "content": message_text(m)} for m in episode.messages
                ]
                about = {
                    "task": episode.task_id,
                    "reward": float(episode.reward),
                    "success": episode.success,
                }
                file.write(json.dumps({"messages": messages, **about}).encode() + b"\n")
                count += 1
        if not count:
            raise UsageError(f"{source} has no {'solved ' * solved}episode of the phase {phase!r}")
    return count
