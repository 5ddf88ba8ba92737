"""The record from which an episode is played again, and the rules of what may run twice."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from numpy.random import Generator

from mtrl.envs.core.options import ChatOptions
from mtrl.envs.tools.functions import Tool
from mtrl.errors import UsageError
from mtrl.rewards.rubric import Rubric
from mtrl.types import Message, ToolResult, Transcript

_KEEP_STATE = ("on_reset", "episode_tools", "on_reply", "reset", "opening_messages")


class RecordedEnv(Protocol):
    """The part of a `ChatEnv` that is needed to record its calls and to replay them."""

    options: ChatOptions
    rubric: Rubric
    stateless: bool
    replayable: bool
    repeatable_tools: Collection[str] | None

    @property
    def np_random(self) -> Generator: ...
    @property
    def offered_tools(self) -> Mapping[str, Tool]: ...
    @property
    def mcp_keeps_state(self) -> Mapping[str, bool]: ...
    def has_own_hook(self, *hooks: str) -> bool: ...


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
class EnvSnapshot:
    reset: Mapping[str, Any]
    """The arguments with which the episode began."""
    first_generator: Mapping[str, Any]
    actions: tuple[str | Message, ...]
    transcript: Transcript
    messages: list[Message]
    generator: Mapping[str, Any]
    remembered: tuple[Any, ...]
    calls: tuple[PastCall, ...]


def require_repeatable(env: RecordedEnv, tools: Collection[str]) -> None:
    """Refuse to rebuild a state, where that might act on the outside world a second time."""
    name = type(env).__name__
    if acts_by_itself(env):
        raise UsageError(
            f"{name} cannot branch, because its turns would run again. If they never act on "
            "the outside world, set the option replayable"
        )
    for tool in sorted(tools):
        if holds_state(env, tool) and not may_repeat(env, tool):
            raise UsageError(
                f"{name} cannot branch, because the tool {tool} would run again. List the "
                "tools that change only the episode's state in repeatable_tools, or if no "
                "tool acts on the outside world, set the option replayable"
            )


def require_restorable(env: RecordedEnv, snapshot: EnvSnapshot) -> None:
    """A class with its own `restore` is trusted to know what may run again."""
    if not env.has_own_hook("restore"):
        require_repeatable(env, {past.result.call.name for past in snapshot.calls})


def acts_by_itself(env: RecordedEnv) -> bool:
    """Whether a turn may act on the outside world in a way that mtrl cannot record."""
    is_declared = env.replayable or env.options.replayable or env.repeatable_tools is not None
    return env.has_own_hook("on_action") and not is_declared


def keeps_state(env: RecordedEnv) -> bool:
    return env.has_own_hook(*_KEEP_STATE)


def may_repeat(env: RecordedEnv, tool: str) -> bool:
    """Whether the tool runs again in a replay."""
    of_servers = env.mcp_keeps_state
    if env.repeatable_tools is not None and tool not in of_servers:
        return tool in env.repeatable_tools
    is_allowed = env.replayable or env.options.replayable
    needs_to = of_servers.get(tool, keeps_state(env))
    return tool in (env.repeatable_tools or ()) or (is_allowed and needs_to)


def holds_state(env: RecordedEnv, tool: str) -> bool:
    """Whether the tool's recorded result may not be enough to rebuild the episode."""
    if tool in (of_servers := env.mcp_keeps_state):
        return of_servers[tool]
    if env.stateless or not keeps_state(env) or env.repeatable_tools is not None:
        return False
    return tool in env.offered_tools and _can_reach(env.offered_tools[tool].function, env)


def _can_reach(function: Any, env: RecordedEnv) -> bool:
    """A function that holds nothing of the environment cannot change the environment's state."""
    if not isinstance(function, partial) and not inspect.isfunction(function):
        return True
    of_the_env = {id(value) for value in (env, *vars(env).values())}
    return any(
        env.has_own_hook("episode_tools")
        or id(held) in of_the_env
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
    for value in held:
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            yield from _held_by(value, seen)
