"""What a run or an evaluation was made of. Its config names these things, and they may change."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from mtrl.config.base import describe
from mtrl.config.objects import storable
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.errors import UsageError
from mtrl.files.atomic import write_atomically
from mtrl.files.records import is_url
from mtrl.redaction import is_the_same, redacted
from mtrl.runs.folder import FINGERPRINT, read_record, to_json
from mtrl.runs.inputs import inputs_of
from mtrl.text import question_key
from mtrl.types import Task

KEY_BYTES = 8
# The tasks and the rubric cover these options.
_ELSEWHERE = {"split", "weights", "judge", "data", "test_data"}
_CHANGE_NO_SCORE = {"replayable", "variables"}
_OF_A_JUDGE = {"model", "questions", "constitution", "rank", "show_thinking", "max_chars"}
_NEWER_THAN_B7A76ED = ("mtrl.rewards.sql:came_closer", "mtrl.rewards.form:repeated_failure")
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
                own = storable(part.model_dump(exclude={"judge"})) | (judge or {})
                rubric[f"{owner} {name}".lstrip()] = own
        tasks = {
            f"{name} {split}".lstrip(): _digest(env.tasks)
            for split, own in splits.items()
            for name, env in own.items()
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
        """Release 510e928 stored none."""
        if not (path := folder / FINGERPRINT).is_file():
            return None
        try:
            return cls.model_validate(read_record(path))
        except ValidationError as error:
            raise UsageError(f"{path}: {describe(error)}") from None

    def write(self, folder: Path) -> None:
        write_atomically(folder / FINGERPRINT, to_json(self.model_dump()))

    def require_as_in(self, folder: Path) -> None:
        if (stored := self.read(folder)) and (changes := list(stored._changes_to(self))):
            raise UsageError(
                f"cannot resume {folder}, because {'; '.join(changes)}. Put that back as it was, "
                "or start anew in another folder"
            )

    def _changes_to(self, now: Self) -> Iterator[str]:
        """A setting that only one side has came with another release, and is no change."""
        for split, before, after in _differing(self.tasks, now.tasks):
            yield f"its tasks have changed ({split}: from {before} to {after})"
        for name, before, after in _differing(self.options, now.options):
            yield f"its option {name} was {before!r:.80} and is now {after!r:.80}"
        for name in sorted((self.rubric.keys() ^ now.rubric.keys()) - self._came_later(now)):
            change = "lost" if name in self.rubric else "gained"
            yield f"its rubric has {change} the reward {name!r}"
        for name, part, new_part in _differing(self.rubric, now.rubric):
            for key, before, after in _differing(part, new_part):
                change = f"was {before!r:.80} and is now {after!r:.80}"
                yield f"the {key} of its rubric's reward {name!r} {change}"
        for role, _, _ in _differing(self.models, now.models):
            yield f"its model{role and f' ({role})'} has other weights or another tokenizer"

    def _came_later(self, now: Self) -> set[str]:
        """The rewards that mtrl itself added since b7a76ed, the last release to store no inputs."""
        if "inputs" in self.model_fields_set:
            return set()
        added = {name for name, part in now.rubric.items() if part["score"] in _NEWER_THAN_B7A76ED}
        return added - self.rubric.keys()


def keys_of(questions: Iterable[str]) -> set[str]:
    return {question_key(question)[:KEY_BYTES].hex() for question in questions}


def _options_of(env: ChatEnv) -> dict[str, Any]:
    left_out = _ELSEWHERE | _CHANGE_NO_SCORE
    options = storable({name: value for name, value in env.options if name not in left_out})
    made_by = env.spec and env.spec.entry_point
    own = {"env": made_by if isinstance(made_by, str | None) else storable(type(env))}
    return {**_without_urls(redacted(options)), **own}


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    pairs = ((key, value, now[key]) for key, value in before.items() if key in now)
    return (own for own in pairs if not is_the_same({own[0]: own[1]}, {own[0]: own[2]}))


def _digest(tasks: Iterable[Task]) -> str:
    """Of a fixed list of fields, so that it stays the same when `Task` gains an empty one."""
    digest, count = hashlib.sha256(), 0
    for count, task in enumerate(tasks, 1):  # noqa: B007 (it is used after the loop)
        evidence = [(passage.title, passage.text) for passage in task.evidence]
        own = [getattr(task, f.name) for f in fields(task) if f.name not in _OF_EVERY_TASK]
        content: list[Any] = [task.id, task.question, task.answers, evidence, task.kind, own]
        content += [task.info, task.messages] if task.info or task.messages else []
        digest.update(json.dumps(content, default=lambda _: None, skipkeys=True).encode())
    return f"{count:,} with the digest {digest.hexdigest()[:16]}"


def _without_urls(options: Any) -> Any:
    """A server may move, and its URL may hold a password."""
    if isinstance(options, dict):
        return {k: _without_urls(v) for k, v in options.items() if not is_url(str(v))}
    return list(map(_without_urls, options)) if isinstance(options, list) else options
