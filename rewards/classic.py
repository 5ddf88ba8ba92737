"""Reward functions in verifiers' classic style, as rubric parts."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from mtrl.actions import as_message, call_ids
from mtrl.background import in_background
from mtrl.errors import UsageError
from mtrl.types import Message, Transcript

_SIGNS = {"prompt", "completion", "answer", "state"}
_GIVEN = (*sorted(_SIGNS), "info", "task")


def as_part(function: Callable[..., Any]) -> Callable[[Transcript], Any]:
    """A function with none of the classic parameters is taken to want the transcript."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not _SIGNS & set(parameters) and not (takes_any and len(parameters) == 1):
        return function
    for name, p in parameters.items():
        if (
            name not in _GIVEN
            and p.default is p.empty
            and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ):
            raise UsageError(f"{function.__name__} needs {name}, but gets only {', '.join(_GIVEN)}")

    def part(transcript: Transcript) -> Any:
        given = _arguments(transcript)
        value = function(**{k: v for k, v in given.items() if takes_any or k in parameters})
        # In another thread, since this one may be running a loop of its own.
        return in_background(asyncio.run, value).result() if inspect.iscoroutine(value) else value

    return part


def _arguments(transcript: Transcript) -> dict[str, Any]:
    task, completion = transcript.task, list[Message]()
    for turn, step in enumerate(transcript.steps):
        ids = call_ids(step.action, turn)
        completion.append(as_message(step.action, ids))
        for call_id, result in zip(ids, step.results, strict=False):
            completion.append({"role": "tool", "tool_call_id": call_id, "content": result.text})
    given = {
        "prompt": [{"role": "user", "content": task.question}],
        "completion": completion,
        "answer": task.answers[0] if task.answers else "",
        "info": {"id": task.id, "answers": list(task.answers)},
        "task": task.kind or "default",
    }
    return given | {"state": given | {"turn": len(transcript.steps)}}
