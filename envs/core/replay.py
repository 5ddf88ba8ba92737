"""What lets an episode be played again, for a snapshot or from a journal, without acting again."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from mtrl.envs.tools.functions import Tool, as_json
from mtrl.files.journal import Journal
from mtrl.types import Message, ToolCall, ToolResult, Transcript

_JOURNALLED = ("text", "ok", "exception", "malformed")


@dataclass(frozen=True)
class Recording:
    """How an episode began, and the actions since."""

    seed: int | None
    generator: Mapping[str, Any]
    options: dict[str, Any] | None
    actions: tuple[str | Message, ...] = ()


@dataclass(frozen=True)
class PastCall:
    result: ToolResult
    ends: list[str | None]
    """The answer with which the tool ended the episode, if it did."""
    remembered: int
    """How many values the tool asked of `remember`."""
    generator: Mapping[str, Any] | None
    """The state of `np_random` afterwards, if the tool drew from it."""


@dataclass(frozen=True)
class Snapshot:
    recording: Recording
    transcript: Transcript
    messages: tuple[Message, ...]
    generator: Mapping[str, Any]
    remembered: tuple[Any, ...] = ()
    calls: tuple[PastCall, ...] = ()


class Memory:
    """What the outside world has told an episode, in order. A replay is told the same."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.calls: list[PastCall] = []
        self.values_to_replay: deque[Any] = deque()
        self.calls_to_replay: deque[PastCall] = deque()

    def remember(self, ask: Callable[[], Any], journal: Journal | None) -> Any:
        if self.values_to_replay:
            value = self.values_to_replay.popleft()
        elif journal and journal.next_kind:
            value = journal.recall("remembered")
        else:
            value = as_json(ask())
            if journal:
                journal.write("remembered", value)
        self.values.append(value)
        return value

    def recall(self, call: ToolCall, tool: Tool | None, journal: Journal | None) -> PastCall | None:
        """How this call went before. None if it is new."""
        if self.calls_to_replay:
            return self.calls_to_replay.popleft()
        if not journal:
            return None
        while journal.next_kind == "remembered":  # what a tool asked stands before its result
            self.values_to_replay.append(journal.recall("remembered"))
        if not (entry := journal.recall("result")):
            return None
        value = tool.revived(entry["value"]) if tool and entry["ok"] else None
        result = ToolResult(call, value=value, **{k: entry[k] for k in _JOURNALLED if k in entry})
        asked = len(self.values_to_replay)
        return PastCall(result, entry.get("ends", []), asked, entry.get("generator"))

    def skip(self, past: PastCall) -> None:
        """The tool is not run again, and so does not ask for its values."""
        self.values += (self.values_to_replay.popleft() for _ in range(past.remembered))
        self.calls.append(past)

    def note(self, past: PastCall, journal: Journal | None, keeps_the_value: bool) -> None:
        self.calls.append(past)
        if journal:
            entry = {key: getattr(past.result, key) for key in _JOURNALLED}
            value = as_json(past.result.value) if keeps_the_value else None
            entry |= {"generator": past.generator} if past.generator else {}
            journal.write("result", entry | {"value": value, "ends": past.ends})


def may_change_the_state(function: Any, env: object, is_of_one_episode: bool) -> bool:
    """A function that holds nothing of the environment cannot change what that knows."""
    if not isinstance(function, partial) and not inspect.isfunction(function):
        return True
    own = {id(value) for value in (env, *vars(env).values())}
    return any(
        is_of_one_episode
        or id(held) in own
        or (callable(held) and not inspect.isfunction(held) and not inspect.isclass(held))
        for held in _held_by(function, set())
        if not (held is None or isinstance(held, str | int | float) or inspect.isfunction(held))
    )


def _held_by(function: Any, seen: set[int]) -> Iterator[Any]:
    held: list[Any] = []
    if isinstance(function, partial):
        held += function.func, *function.args, *function.keywords.values()
    elif inspect.isfunction(function):
        held += function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                held.append(cell.cell_contents)
    for own in held:
        if id(own) not in seen:
            seen.add(id(own))
            yield own
            yield from _held_by(own, seen)
