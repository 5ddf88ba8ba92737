"""What an agent's program is told. A policy with a shell can read all of it."""

import json
import os
import re
from collections.abc import Collection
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


def variables_for(
    task: Task, session: AgentSession, named: Collection[str], shows_answers: bool
) -> dict[str, str]:
    """The basic variables but no proxy's password, the `named` ones, and the task."""
    if unset := [name for name in named if name not in os.environ]:
        raise SetupError(f"variables: the environment variable {unset[0]} is not set")
    variables = {k: v for k, v in os.environ.items() if _BASIC.fullmatch(k) and not _has_a_login(k)}
    variables |= {name: os.environ[name] for name in named}
    for name in ("no_proxy", "NO_PROXY"):
        hosts = variables.get(name) or variables.get(name.swapcase())
        variables[name] = f"{hosts},127.0.0.1" if hosts else "127.0.0.1"
    told = {name: getattr(task, name) for name in ("id", "question", "kind", "messages")}
    if shows_answers:
        told |= {"answers": task.answers, "info": task.info}
    else:
        told["info"] = _without_answers(as_json(task.info), set(task.answers))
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


def _without_answers(info: Any, answers: set[str]) -> Any:
    if isinstance(info, list):
        return [_without_answers(item, answers) for item in info]
    if not isinstance(info, dict):
        return info
    return {
        name: _without_answers(value, answers)
        for name, value in info.items()
        if not (_NAMES_AN_ANSWER.search(name) or (isinstance(value, str) and value in answers))
    }
