"""What an episode asks of the outside world: its tool calls, and the values that it remembers.

Each is recorded. An episode that is played again, from a snapshot or a journal, gets the recorded
result, and so acts on the outside world only once.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from mtrl.envs.core import replay
from mtrl.envs.core.replay import PastCall, RecordedEnv
from mtrl.envs.tools.functions import Runner, Toolbox, as_json, failed, in_place
from mtrl.envs.tools.mcp_tools import McpTools
from mtrl.errors import NotReplayable
from mtrl.files.journal import Journal
from mtrl.runtime.background import Worker, awaited
from mtrl.types import ToolCall, ToolResult

_JOURNALLED = ("text", "ok", "exception", "malformed")
_SHARE_THE_TOOLS_THREAD = (
    *("reset", "on_reply", "own_score", "solved", "metrics", "on_end", "close"),
    *("demonstrate", "cheats", "snapshot"),
)


class CallRunner:
    """Runs one environment's calls, within their time limit, and keeps their record."""

    def __init__(self, env: RecordedEnv):
        self._env, self.toolbox = env, Toolbox([], env.options)
        self.mcp = McpTools(env.options) if env.options.mcp_servers() else None
        self.journal: Journal | None = None
        self.running: ToolCall | None = None
        self.ends: list[str | None] = []
        """Empty, or the answer with which the episode was asked to end."""
        self.values: list[Any] = []
        self.calls: list[PastCall] = []
        self._values_to_replay, self._calls_to_replay = deque[Any](), deque[PastCall]()
        self._run_a_tool, env.rubric.runner = _limited_runners(env)

    def offer(self, functions: Iterable[Callable[..., Any]]) -> None:
        """These are the tools from now on, beside those of the MCP servers."""
        functions = self.mcp.beside(functions) if self.mcp else functions
        self.toolbox = Toolbox(functions, self._env.options, self.toolbox)

    def begin_episode(self) -> None:
        self.ends, self.values, self.calls = [], [], []
        if self.journal:  # a replay that broke off may have read ahead
            self._values_to_replay.clear()

    @contextmanager
    def replaying(self, values: Iterable[Any], calls: Iterable[PastCall]) -> Iterator[None]:
        """Within it, the episode gets these in order. The journal holds them already."""
        journal, self.journal = self.journal, None
        self._values_to_replay, self._calls_to_replay = deque(values), deque(calls)
        try:
            yield
        finally:
            self.journal, self._values_to_replay, self._calls_to_replay = journal, deque(), deque()

    def remember(self, ask: Callable[[], Any]) -> Any:
        if self._values_to_replay:
            value = self._values_to_replay.popleft()
        elif self.journal and self.journal.next_kind:
            value = self.journal.recall("remembered")
        else:
            value = as_json(awaited(ask()))
            if self.journal:
                self.journal.write("remembered", value)
        self.values.append(value)
        return value

    def run(self, call: ToolCall) -> ToolResult:
        """A call that was made before gets the result that it got then."""
        if self.ends:
            return failed(call, "the episode ended before this call")
        is_restoring = bool(self._calls_to_replay)
        past = self._calls_to_replay.popleft() if is_restoring else self._from_the_journal(call)
        if past and not replay.may_repeat(self._env, call.name):
            return self._skip(past, is_restoring)
        made = self._make(call)
        if past and not is_restoring:  # it ran only to rebuild the state, and the chat stays
            made = replace(made, result=replace(past.result, value=made.result.value))
        self.calls.append(made)
        if self.journal and not past:
            self.journal.write("result", self._entry_for(made))
        return made.result

    def _make(self, call: ToolCall) -> PastCall:
        # An MCP call keeps to its time limit by itself.
        runner = in_place if call.name in self._env.mcp_keeps_state else self._run_a_tool
        self.running, known = call, len(self.values)
        before = self._env.np_random.bit_generator.state
        try:
            result = self.toolbox.run(call, runner)
        finally:
            self.running = None
        after = self._env.np_random.bit_generator.state
        return PastCall(
            result, self.ends, len(self.values) - known, None if after == before else after
        )

    def _skip(self, past: PastCall, is_restoring: bool) -> ToolResult:
        """The tool does not run again, so what else it did to the episode is done here."""
        env, name = self._env, past.result.call.name
        if replay.holds_state(env, name) and not (is_restoring and env.has_own_hook("restore")):
            replay.require_repeatable(env, [name] if is_restoring else [])
            raise NotReplayable(f"the tool {name} would have to run again")
        self.values += (self._values_to_replay.popleft() for _ in range(past.remembered))
        self.calls.append(past)
        if past.generator:
            env.np_random.bit_generator.state = past.generator
        self.ends = past.ends
        return past.result

    def _from_the_journal(self, call: ToolCall) -> PastCall | None:
        """How this call went before. None if it is new."""
        if not (journal := self.journal):
            return None
        while journal.next_kind == "remembered":  # what a tool asked stands before its result
            self._values_to_replay.append(journal.recall("remembered"))
        if not (entry := journal.recall("result")):
            return None
        tool = self.toolbox.tools.get(call.name)
        value = tool.revived(entry["value"]) if tool and entry["ok"] else None
        result = ToolResult(call, value=value, **{k: entry[k] for k in _JOURNALLED if k in entry})
        asked = len(self._values_to_replay)
        return PastCall(result, entry.get("ends", []), asked, entry.get("generator"))

    def _entry_for(self, made: PastCall) -> dict[str, Any]:
        """A tool that runs again on a resume gives its value again."""
        result = made.result
        value = None if replay.may_repeat(self._env, result.call.name) else as_json(result.value)
        entry = {key: getattr(result, key) for key in _JOURNALLED}
        entry |= {"generator": made.generator} if made.generator else {}
        return entry | {"value": value, "ends": made.ends}


def _limited_runners(env: RecordedEnv) -> tuple[Runner, Runner]:
    """For `max_tool_seconds` and `max_reward_seconds`.

    Only a call in another thread can be given up on. The hooks move to that thread too, so that
    they can share objects such as an SQLite connection with the tools.
    """
    options = env.options
    if not (options.max_tool_seconds or options.max_reward_seconds):
        return in_place, in_place
    worker = Worker()

    def in_the_thread(method: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        return worker.call(lambda: awaited(method(*args, **keywords)))

    # The usual `restore` stays where it is, so that a replay's calls keep their limit.
    for name in (*_SHARE_THE_TOOLS_THREAD, *["restore"] * env.has_own_hook("restore")):
        setattr(env, name, wraps(method := getattr(env, name))(partial(in_the_thread, method)))
    return (
        partial(worker.call, seconds=options.max_tool_seconds),
        partial(worker.call, seconds=options.max_reward_seconds),
    )
