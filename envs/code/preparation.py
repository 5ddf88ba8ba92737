"""Making sure that a task can be played: its solution passes, and what the agent gets does not."""

import logging
import random
from dataclasses import replace

from mtrl.envs.code.bugs import faulty_versions
from mtrl.envs.code.exercises import SOURCE, Exercise
from mtrl.envs.code.testing import Tester
from mtrl.errors import EnvFailure
from mtrl.rewards.code.repository import CodeTask

_warned: set[str] = set()


def prepared(task: CodeTask, tester: Tester, seed: int) -> CodeTask:
    """An exercise gets its bug here. The tester remembers its runs, so only the first is slow."""
    if not (report := tester.hidden(task, task.solution)).passed:
        raise _unplayable(task, f"its solution fails its hidden tests: {report}")
    if isinstance(task, Exercise):
        return _with_a_bug(task, tester, seed)
    if tester.hidden(task, task.files).passed:
        raise _unplayable(task, "its hidden tests pass before any change")
    return task


def _with_a_bug(task: Exercise, tester: Tester, seed: int) -> CodeTask:
    """Best is one that the visible checks show, and that special-casing them does not cure."""
    rng = random.Random(f"{seed} {task.id}")
    versions = faulty_versions(task.solution[SOURCE], task.first_line, rng)
    candidates = [{**task.files, SOURCE: version} for version in versions]
    for enough in (all, any):
        for files in candidates:
            results = tester.hidden(task, files).results  # none if it loops for ever
            if results and enough(error for _, error, _ in results):
                return replace(task, files=files)
    raise _unplayable(task, "its tests catch none of the bugs that were tried")


def _unplayable(task: CodeTask, reason: str) -> EnvFailure:
    message = f"the task {task.id} is left out, since {reason}"
    if message not in _warned:
        _warned.add(message)
        logging.getLogger("mtrl").warning("Note: %s", message)
    return EnvFailure(message)
