"""How what earlier releases stored is read today. No other module knows of old versions.

Release 510e928 wrote configs of version 1, and release b7a76ed those of version 2.
"""

import hashlib
import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from mtrl.errors import UsageError, warn_once
from mtrl.files.documents import read_yaml
from mtrl.rewards.dialogue import SENT
from mtrl.types import Episode, Message, Task

CONFIG_VERSION = 3
UNNUMBERED = -1
"""The `member` of an episode of 510e928, which stored none."""
_IN_EVERY_STORED_CONFIG = {"env", "corpus", "models", "prefix_tree", "max_observation_tokens"}
_REWARDS_SINCE_B7A76ED = ("mtrl.rewards.sql:came_closer", "mtrl.rewards.form:repeated_failure")
_MOVED_CLASSES = ("mtrl.envs.chat_env:ChatEnv",)
_FIRST_PROMPTS = {"tool_docs": "brief", "result_format": "str", "plain_questions": True}
_FAILED_EPISODE = -1  # in place of its count of segments


def migrated_config(keys: dict[str, Any], version: int) -> dict[str, Any]:
    """Version 1 knew no other tool format than tags, and only the first prompts.

    That holds for what mtrl stored, which names every setting. A person's file means today's.
    """
    keys = dict(keys)
    if version == 1 and keys.keys() >= _IN_EVERY_STORED_CONFIG:
        keys.setdefault("tool_format", "tags")
        if isinstance(options := keys.get("options") or {}, dict):
            keys["options"] = {"prompt_version": 1, **options}
    if version <= 2:
        keys.pop("flex_attention", None)  # a kernel of mtrl's own took its place
        keys.pop("unbiased_branching", None)  # every tree is unbiased now
        if isinstance(keys.get("options"), dict):
            keys["options"] = migrated_options(keys["options"])
    return keys


def migrated_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """An environment's options, or a mixture's. Three of them say what `prompt_version` said."""
    migrated = {
        name: migrated_options(value) if isinstance(value, dict) else value
        for name, value in options.items()
    }
    return (_FIRST_PROMPTS if migrated.pop("prompt_version", None) == 1 else {}) | migrated


def resumed_config(keys: dict[str, Any], path: Path, settings: Container[str]) -> dict[str, Any]:
    """What the migrated `keys` of the config at `path` need besides, if its run is to go on."""
    if int(read_yaml(path).get("version", CONFIG_VERSION)) < CONFIG_VERSION:
        warn_once(
            f"Warning: an earlier release began {path.parent}. It goes on under today's rules for "
            "answers, credit and the size of a step; see CHANGELOG.md."
        )
    if "imitation" in settings:  # a run that began without it goes on so
        keys = {"imitation": 0.0, **keys}
    if "sampler" in settings and not keys.get("vllm_url"):
        return {"sampler": "local", **keys}  # 510e928 had no such setting, and started no server
    return keys


def migrated_fingerprint(stored: dict[str, Any], rubric: Mapping[str, Any]) -> dict[str, Any]:
    """One of b7a76ed, which has no `inputs`, gains the rewards that mtrl has added to `rubric`."""
    stored = stored | {"options": _without_moved_classes(stored["options"])}
    if "inputs" in stored:
        return stored
    added = {name: part for name, part in rubric.items() if part["score"] in _REWARDS_SINCE_B7A76ED}
    return stored | {"rubric": added | stored["rubric"]}


def _without_moved_classes(options: dict[str, Any]) -> dict[str, Any]:
    """A registry file that named one must name it by another path now, and that is no change."""
    return {
        name: _without_moved_classes(value) if isinstance(value, dict) else value
        for name, value in options.items()
        if value not in _MOVED_CLASSES
    }


def require_the_same_tasks(checkpoint: Path, tasks: Iterable[Task]) -> None:
    """A run of 510e928 has no fingerprint. Its checkpoints have a digest of its `tasks` instead.

    Those are the training tasks, followed by the ones that it is scored on.
    """
    run = checkpoint.parents[1]
    stored = json.loads((checkpoint / "state.json").read_bytes()).get("tasks_digest")
    if stored and not (run / "fingerprint.json").exists():
        text = "".join(json.dumps([task.question, task.answers]) for task in tasks)
        if hashlib.sha256(text.encode()).hexdigest() != stored:
            raise UsageError(f"{run}: its tasks have changed since the run began")


def unmarked_best(recent_success: Mapping[Path, Sequence[float]]) -> Path | None:
    """The best among checkpoints that name none, as those of 510e928 do. A tie goes to the last."""
    means = {path: fmean(rates) for path, rates in recent_success.items() if rates}
    return max(reversed(means), key=means.__getitem__, default=None)


def migrated_slots(tables: Mapping[str, list[list[int]]]) -> list[list[int]]:
    """The table `slots` of a checkpoint's segments file, given all of that file's tables.

    A row is a group, whether it is still open, and the segments that each of its episodes has had.
    510e928 wrote `groups`: a group, its segments, and whether each of its episodes goes on.
    """
    if "groups" not in tables:
        return tables["slots"]
    return [
        [group, int(any(go_on)), *(segments if goes_on else _FAILED_EPISODE for goes_on in go_on)]
        for group, segments, *go_on in tables["groups"]
    ]


class LoggedEpisode(Protocol):
    turns: dict[str, int]
    """For each role, its turns so far."""
    outcome: str


def member_number(episode: Episode, earlier: Mapping[int, LoggedEpisode]) -> int:
    """Its number in its group, whose `earlier` lines have been read.

    Where 510e928 stored none, a game's roles are neighbours, and segments keep their order.
    """
    if episode.member != UNNUMBERED:
        return episode.member
    if episode.first_turn:
        for number, member in earlier.items():
            is_open = member.outcome == "unfinished" or episode.role
            if is_open and member.turns.get(episode.role) == episode.first_turn:
                return number
    elif (latest := earlier.get(len(earlier) - 1)) and episode.role:
        return len(earlier) - (episode.role not in latest.turns)
    return len(earlier)


def turn_orders(turns: Iterable[tuple[int | None, Sequence[Message]]]) -> Iterator[int]:
    """Keys that sort a game's turns, from one role's stored `order` and messages for each turn.

    510e928 stored no order, and there a role keeps the floor until it has sent a message.
    """
    sent = 0
    for order, messages in turns:
        yield sent if order is None else order
        sent += any(m["role"] == "tool" and m.get("content") == SENT for m in messages)
