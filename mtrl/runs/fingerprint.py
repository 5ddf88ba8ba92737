"""What a run or an evaluation was made of. Its config names these things, and they may change."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from mtrl.config.objects import storable
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.errors import UsageError
from mtrl.files.atomic import write_atomically
from mtrl.files.records import is_url
from mtrl.redaction import is_the_same, redacted
from mtrl.runs.folder import FINGERPRINT, read_as, to_json
from mtrl.runs.inputs import inputs_of
from mtrl.runs.migrations import migrated_fingerprint
from mtrl.text import question_key
from mtrl.types import Task

KEY_BYTES = 8
# The tasks and the rubric cover these options.
_ELSEWHERE = {"split", "weights", "judge", "data", "test_data", "databases"}
_CHANGE_NO_SCORE = {"replayable", "variables"}
_OF_A_JUDGE = {"model", "questions", "constitution", "rank", "show_thinking", "max_chars"}
_OF_EVERY_TASK = {field.name for field in fields(Task)}


class Fingerprint(BaseModel):
    tasks: dict[str, str]
    """For each split, how many there are, and their digest."""
    options: dict[str, Any]
    rubric: dict[str, Any]
    models: dict[str, str] = {}
    """For each role, the digest of the weights that it started from."""
    trained_on: list[str] = []
    """The keys of the questions that the model may have learned from."""
    inputs: dict[str, str] = {}
    """Digests of code and files. If one changes, a resume takes its scores anew."""

    @classmethod
    def of(cls, splits: Mapping[str, Mapping[str, ChatEnv]], models: Mapping[str, str]) -> Self:
        """Each split has its environments by name. Outside a mixture, the one name is empty."""
        envs = next(iter(splits.values()))
        options = {name: _options_of(env) for name, env in envs.items()}
        rubric = {}
        for owner, env in envs.items():
            for name, part in env.rubric.parts.items():
                judge = part.judge and part.judge.model_dump(mode="json", include=_OF_A_JUDGE)
                settings = storable(part.model_dump(exclude={"judge"}))
                rubric[f"{owner} {name}".lstrip()] = settings | (judge or {})
        tasks = {
            f"{name} {split}".lstrip(): _digest(env.tasks)
            for split, members in splits.items()
            for name, env in members.items()
        }
        inputs: dict[str, str] = {}
        for split, members in splits.items():
            inputs |= {
                title + f" ({split})" * title.startswith("a task"): digest
                for title, digest in inputs_of(members).items()
            }
        options = options.get("", options)
        return cls(tasks=tasks, options=options, rubric=rubric, models=dict(models), inputs=inputs)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        return read_as(cls, path) if (path := folder / FINGERPRINT).is_file() else None

    def write(self, folder: Path) -> None:
        write_atomically(folder / FINGERPRINT, to_json(self.model_dump()))

    def require_as_in(self, folder: Path) -> None:
        if not (stored := self.read(folder)):
            return
        migrated = migrated_fingerprint(stored.model_dump(exclude_unset=True), self.rubric)
        if changes := list(self.model_validate(migrated)._changes_to(self)):
            raise UsageError(
                f"cannot resume {folder}, because {'; '.join(changes)}. Put that back as it was, "
                "or start anew in another folder"
            )

    def _changes_to(self, now: Self) -> Iterator[str]:
        """An option that only one side has is no change, since a class may gain and lose some."""
        for split, before, after in _differing(self.tasks, now.tasks):
            yield f"its tasks have changed ({split}: from {before} to {after})"
        for name, before, after in _differing(self._flat_options, now._flat_options):
            yield f"its option {name} was {before!r:.80} and is now {after!r:.80}"
        for name in sorted(self.rubric.keys() ^ now.rubric.keys()):
            change = "lost" if name in self.rubric else "gained"
            yield f"its rubric has {change} the reward {name!r}"
        for name, part, new_part in _differing(self.rubric, now.rubric):
            for key, before, after in _differing(part, new_part):
                change = f"was {before!r:.80} and is now {after!r:.80}"
                yield f"the {key} of its rubric's reward {name!r} {change}"
        for role, _, _ in _differing(self.models, now.models):
            yield f"its model{role and f' ({role})'} has other weights or another tokenizer"

    @property
    def _flat_options(self) -> dict[str, Any]:
        """A mixture's are stored by environment, and here begin with that one's name."""
        if not any(" " in split for split in self.tasks):
            return self.options
        members = self.options.items()
        return {f"{env} {k}": v for env, options in members for k, v in options.items()}


def keys_of(questions: Iterable[str]) -> set[str]:
    return {stored_key(question_key(question)) for question in questions}


def stored_key(key: bytes) -> str:
    """A `question_key` as `trained_on` holds it."""
    return key[:KEY_BYTES].hex()


def _options_of(env: ChatEnv) -> dict[str, Any]:
    left_out = _ELSEWHERE | _CHANGE_NO_SCORE
    options = storable({name: value for name, value in env.options if name not in left_out})
    made_by = env.spec and env.spec.entry_point
    kind = made_by if isinstance(made_by, str | None) else storable(type(env))
    return {**_without_urls(redacted(options)), "env": kind}


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for key, value in before.items():
        if key in now and not is_the_same({key: value}, {key: now[key]}):
            yield key, value, now[key]


def _digest(tasks: Iterable[Task]) -> str:
    """Of a fixed list of fields, so that it stays the same when `Task` gains an empty one."""
    digest, count = hashlib.sha256(), 0
    for count, task in enumerate(tasks, 1):  # noqa: B007 (it is used after the loop)
        evidence = [(passage.title, passage.text) for passage in task.evidence]
        added = [getattr(task, f.name) for f in fields(task) if f.name not in _OF_EVERY_TASK]
        content: list[Any] = [task.id, task.question, task.answers, evidence, task.kind, added]
        content += [task.info, task.messages] if task.info or task.messages else []
        digest.update(json.dumps(content, default=lambda _: None, skipkeys=True).encode())
    return f"{count:,} with the digest {digest.hexdigest()[:16]}"


def _without_urls(options: Any) -> Any:
    """A server may move, and its URL may hold a password."""
    if isinstance(options, dict):
        return {k: _without_urls(v) for k, v in options.items() if not is_url(str(v))}
    return list(map(_without_urls, options)) if isinstance(options, list) else options
