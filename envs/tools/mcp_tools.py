"""The tools of MCP servers, for the option `mcp`. The SDK is imported only if there is a server."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, WeakValueDictionary, finalize

from pydantic_core import from_json

from mtrl.config.base import require_extra
from mtrl.config.objects import name_of
from mtrl.envs.core.options import ChatOptions, McpServer
from mtrl.envs.tools.functions import Tool, ToolError
from mtrl.envs.tools.mcp_connection import Connection
from mtrl.errors import EnvFailure, SetupError, UsageError, unknown
from mtrl.runtime.background import Abandoned

if TYPE_CHECKING:
    from mcp import types

_SERVERS = WeakValueDictionary[tuple[McpServer, Path], "_Server"]()
_LOCK = Lock()


class McpTools:
    """The MCP tools of one environment. Those that name the same server share it."""

    def __init__(self, options: ChatOptions):
        """It lists the tools now, so that a server that cannot start fails before a model loads."""
        require_extra("mcp", "the option mcp")
        self._options = options
        self._tools: list[Tool] = []
        self._servers: dict[str, _Server] = {}
        self._of_the_episode: dict[_Server, Connection] = {}
        self.keeps_state: dict[str, bool] = {}
        """For each tool, whether a call may change what its server tells the episode later."""
        for settings in options.mcp_servers():
            with _LOCK:
                server = _SERVERS.setdefault((settings, Path.cwd()), _Server(settings))
            server.users.add(self)
            try:
                for listed in server.tools():
                    self._add(server, listed)
            except BaseException:
                self.close()
                raise

    def beside(self, functions: Iterable[Callable[..., Any]]) -> list[Callable[..., Any]]:
        for function in (functions := list(functions)):
            name = function.name if isinstance(function, Tool) else name_of(function)
            self._require_unused(name, "the environment")
        return [*functions, *self._tools]

    def end_episode(self) -> None:
        ended, self._of_the_episode = self._of_the_episode, {}
        wait([connection.stop() for connection in ended.values()])

    def close(self) -> None:
        self.end_episode()
        with _LOCK:
            servers = list(_SERVERS.values())
        for server in servers:
            server.release(self)

    def _add(self, server: "_Server", listed: "types.Tool") -> None:
        name = listed.name
        self._require_unused(name, f"the MCP server {server.settings}")
        description = (listed.description or "").strip()
        schema = {"name": name, "description": description, "parameters": listed.input_schema}
        tool = Tool(partial(self._call, name), schema)
        self._tools.append(tool)
        self._servers[name] = server
        self.keeps_state[name] = bool(server.settings.per_episode) and not _only_reads(listed)

    def _require_unused(self, name: str, owner: str) -> None:
        if server := self._servers.get(name):
            self.close()
            raise UsageError(
                f"the MCP server {server.settings} and {owner} both have a tool called {name!r}; "
                "choose among a server's tools with its setting tools"
            )

    def _call(self, name: str, /, **arguments: Any) -> str:
        try:  # what the SDK cannot send or parse would break the connection for every episode
            from_json(json.dumps([[[arguments]]]), allow_inf_nan=False)
        except ValueError:
            raise ToolError("bad arguments: they cannot be sent as JSON") from None
        connection = self._connection(self._servers[name])
        ending, text = connection.call(name, arguments, self._options.max_tool_seconds)
        if ending != "ok":
            raise Abandoned(text) if ending == "timeout" else ToolError(text)
        return str(text)

    def _connection(self, server: "_Server") -> Connection:
        if not server.settings.per_episode:
            server.users.add(self)  # an environment may be used again after `close`
            return server.connection()
        if server not in self._of_the_episode:
            self._of_the_episode[server] = Connection(server.settings, server.folder)
        return self._of_the_episode[server]


class _Server:
    """What the copies of an environment share: the list of tools, and perhaps a connection."""

    def __init__(self, settings: McpServer):
        self.settings, self.folder, self.users = settings, Path.cwd(), WeakSet[McpTools]()
        self._connection: Connection | None = None
        self._listed: list[types.Tool] | None = None

    def tools(self) -> list["types.Tool"]:
        if self._listed is None:
            connection = self.connection()
            try:
                self._listed = connection.tools()
            except EnvFailure as error:
                raise SetupError(str(error)) from None
            if self.settings.per_episode is None:
                named = self.settings.tools
                offered = (tool for tool in self._listed if not named or tool.name in named)
                apart = not all(map(_only_reads, offered))
                self.settings = self.settings.model_copy(update={"per_episode": apart})
            if self.settings.per_episode:
                connection.stop().result()
        if not (by_name := {tool.name: tool for tool in self._listed}):
            raise UsageError(f"the MCP server {self.settings} has no tools")
        if missing := [name for name in self.settings.tools if name not in by_name]:
            problem = unknown("tool", missing[0], by_name)
            raise UsageError(f"the MCP server {self.settings}: {problem}")
        return [by_name[name] for name in self.settings.tools or by_name]

    def connection(self) -> Connection:
        """A new one takes the place of one that has ended."""
        with _LOCK:
            if self._connection is None or self._connection.has_ended:
                self._connection = Connection(self.settings, self.folder)
                finalize(self, self._connection.stop)  # its environments may never be closed
            return self._connection

    def release(self, user: McpTools) -> None:
        self.users.discard(user)
        if not self.users and self._connection:
            self._listed = None
            self._connection.stop().result()


def _only_reads(tool: "types.Tool") -> bool:
    return bool(tool.annotations and tool.annotations.read_only_hint)
