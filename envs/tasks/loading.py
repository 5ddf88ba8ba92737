"""From an environment's hooks and options to the tasks of its split."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from mtrl.config.base import owner_of
from mtrl.envs.core.options import ChatOptions
from mtrl.envs.tasks.questions import NOT_PART_OF_A_TASK, Reading, questions_of
from mtrl.envs.tasks.splits import select_split
from mtrl.errors import UsageError
from mtrl.types import Task


class Loader(Protocol):
    """What this takes of a `ChatEnv`."""

    options: ChatOptions

    def load_tasks(self) -> Sequence[Task]: ...
    def load_test_tasks(self) -> Sequence[Task] | None: ...
    def has_own_hook(self, *hooks: str) -> bool: ...


def load_split(env: Loader) -> Sequence[Task]:
    tasks, test_data = _tasks_in(env, env.options.data), env.options.test_data
    test_tasks = env.load_test_tasks() if test_data is None else _tasks_in(env, test_data)
    return select_split(tasks, test_tasks, env.options)


def read_tasks(env: Loader, source: Any) -> Sequence[Task]:
    if source is None:
        raise UsageError(f"{type(env).__name__} has no tasks: give data, or define load_tasks")
    uses_info = env.has_own_hook("on_reset", "episode_tools", "opening_messages")
    reading = Reading(
        needs_answers=not env.has_own_hook("solved"),
        is_for_search=False,
        opening_chats=not env.options.plain_questions,
        unused=() if uses_info else NOT_PART_OF_A_TASK,
    )
    return questions_of(source, reading).tasks


def _tasks_in(env: Loader, source: Any) -> Sequence[Task]:
    """`load_tasks` finds it as the option `data`. If that takes no notice, it is read here."""
    tasks, ignores_it = _loaded_with(env, source), False
    declares_data = owner_of(type(env.options), "data") is not ChatOptions
    if source is not None and env.has_own_hook("load_tasks") and not declares_data:
        with suppress(Exception):  # it cannot do without
            ignores_it = _loaded_with(env, None) == tasks
    return read_tasks(env, source) if ignores_it else tasks


def _loaded_with(env: Loader, data: Any) -> Sequence[Task]:
    options = env.options
    if data is options.data:
        return env.load_tasks()
    env.options = options.model_copy(update={"data": data})
    try:
        return env.load_tasks()
    finally:
        env.options = options
