"""What an agent's program is told. A policy with a shell can read all of it."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from mtrl.envs.agent.exchange import AgentSession
from mtrl.envs.tools.functions import as_json
from mtrl.errors import SetupError
from mtrl.types import Task

_BASIC = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG(UAGE)?|LC_\w+|XDG_\w+_(HOME|DIRS?)"
    r"|PYTHON\w+|VIRTUAL_ENV|CONDA_PREFIX|NODE_PATH|JAVA_HOME|(DY)?LD_LIBRARY_PATH"
    r"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|(?i:(https?|all|no)_proxy)"
    r"|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS|HF_HOME|HF_HUB_(OFFLINE|DISABLE_TELEMETRY)"
    r"|DO_NOT_TRACK|OPENAI_AGENTS_DISABLE_TRACING"
)
_NAMES_AN_ANSWER = re.compile(
    r"answer|solution|gold|expected|ground.?truth|(^|_)(label|target|reference)s?$", re.I
)
_TASKS_TO_COMPARE = 50


def variables_for(
    task: Task, session: AgentSession, named: Collection[str], hidden: Collection[str] | None
) -> dict[str, str]:
    """The basic variables but no proxy's password, the `named` ones, and the task.

    With `hidden`, the task has no answers, and its info has none of those fields.
    """
    if unset := [name for name in named if name not in os.environ]:
        raise SetupError(f"variables: the environment variable {unset[0]} is not set")
    variables = {k: v for k, v in os.environ.items() if _BASIC.fullmatch(k) and not _has_a_login(k)}
    variables |= {name: os.environ[name] for name in named}
    for name in ("no_proxy", "NO_PROXY"):
        hosts = variables.get(name) or variables.get(name.swapcase())
        variables[name] = f"{hosts},127.0.0.1" if hosts else "127.0.0.1"
    told = {name: getattr(task, name) for name in ("id", "question", "kind", "messages")}
    if hidden is None:
        told |= {"answers": task.answers, "info": task.info}
    else:
        told["info"] = _without_answers(as_json(task.info), task, hidden)
    anthropic = {
        "ANTHROPIC_BASE_URL": session.anthropic_base_url,
        "ANTHROPIC_API_KEY": session.api_key,
    }
    if anthropic.keys().isdisjoint(named):  # otherwise the program means to reach Anthropic itself
        variables |= anthropic
    return variables | {
        "OPENAI_BASE_URL": session.base_url,
        "OPENAI_API_KEY": session.api_key,
        "MTRL_TASK": json.dumps(as_json(told)),
    }


def _has_a_login(name: str) -> bool:
    return name.lower().endswith("_proxy") and "@" in os.environ[name]


def fields_with_answers(tasks: Sequence[Task]) -> set[str]:
    """Those of `info` that mostly hold the answer. In one task, a number may equal it by chance."""
    some = tasks[:: max(1, len(tasks) // _TASKS_TO_COMPARE)]
    counts = Counter(
        name
        for task in some
        for name in {name for name, v in _fields(as_json(task.info)) if _is_the_answer(v, task)}
    )
    return {name for name, count in counts.items() if count > len(some) / 2}


def _fields(info: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(info, dict):
        yield from info.items()
        yield from _fields(list(info.values()))
    elif isinstance(info, list):
        yield from (field for item in info for field in _fields(item))


def _is_the_answer(value: Any, task: Task) -> bool:
    """A list of choices is not, since it holds wrong answers too."""
    if isinstance(value, list):
        return bool(value) and all(_is_the_answer(item, task) for item in value)
    return not {str(value), str(value).removesuffix(".0")}.isdisjoint(task.answers)


def _without_answers(info: Any, task: Task, hidden: Collection[str]) -> Any:
    if isinstance(info, list):
        return [_without_answers(item, task, hidden) for item in info]
    if not isinstance(info, dict):
        return info
    return {
        name: _without_answers(value, task, hidden)
        for name, value in info.items()
        if not (name in hidden or _NAMES_AN_ANSWER.search(name))
        and not (isinstance(value, str) and value in task.answers)
    }
