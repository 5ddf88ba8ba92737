"""The tools of MCP servers, for the option `mcp`. The SDK is imported only if there is a server."""

import asyncio
import atexit
import inspect
import json
import math
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import TYPE_CHECKING, Any, TextIO, TypeVar, cast
from weakref import WeakSet, WeakValueDictionary, finalize

from pydantic_core import from_json

from mtrl.background import Abandoned, in_background
from mtrl.envs.options import ChatOptions, McpServer, redacted
from mtrl.envs.tool_prompts import with_usage
from mtrl.envs.tools import Tool, ToolError
from mtrl.errors import EnvFailure, SetupError, UsageError, unknown
from mtrl.objects import name_of
from mtrl.settings import require_extra
from mtrl.types import Message

if TYPE_CHECKING:
    from mcp import Client, types

_T = TypeVar("_T")
_Outcome = tuple[str, str]
"""How a call ended (ok, error or timeout), and its text. JSON can hold it, for a replay."""
_SECONDS_TO_START, _SECONDS_TO_STOP, _STDERR_BYTES = 120, 10, 1000
_NO_REPLY = re.compile("Server returned an error response|SSE stream ended")
"""How the SDK words an HTTP error and a broken stream, which it raises like a server's reply."""
_END_WITH_PARENT = """import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG, which lasts through exec
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])"""
"""A run that is killed cannot stop its servers, and a busy one does not see its input close."""
_SERVERS = WeakValueDictionary[tuple[McpServer, Path], "_Server"]()
_RUNNING = set["_Connection"]()
_LOCK = Lock()


class McpTools:
    """Those of one environment. It shares each server with the others that name the same."""

    def __init__(self, options: ChatOptions, remember: Callable[[Callable[[], Any]], Any]):
        self._options, self._remember = options, remember
        self._tools: list[Tool] = []
        self._servers: dict[str, _Server] = {}
        self._of_the_episode: dict[_Server, _Connection] = {}
        self.repeats: dict[str, bool] = {}
        """For each tool, whether it is called again to rebuild a resumed episode."""

    def connect(self, env: type, base: type) -> None:
        """Learn the tools, so that a server that cannot start is found before a model loads."""
        for settings in self._options.mcp_servers():
            _require_base_hooks(env, base)
            require_extra("mcp", "the option mcp")
            with _LOCK:
                server = _SERVERS.setdefault((settings, Path.cwd()), _Server(settings))
            server.users.add(self)
            try:
                for listed in server.tools():
                    self._add(server, listed)
            except BaseException:
                self.close()
                raise

    def beside(self, own: Iterable[Callable[..., Any]]) -> list[Callable[..., Any]]:
        for function in (own := list(own)):
            name = function.name if isinstance(function, Tool) else name_of(function)
            self._require_unused(name, "the environment")
        return [*own, *self._tools]

    def shown_in(self, chat: list[Message]) -> list[Message]:
        """An environment that writes its own opening knows nothing of these tools."""
        schemas = [tool.schema for tool in self._tools]
        return with_usage(chat, schemas, self._options.prompt_version > 1) if schemas else chat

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
        tool = Tool(partial(self._call, name), {"name": name, "parameters": listed.input_schema})
        tool.description = (listed.description or "").strip()
        self._tools.append(tool)
        self._servers[name], self.repeats[name] = server, server.settings.per_episode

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
        server = self._servers[name]

        def ask() -> _Outcome:
            return self._connection(server).call(name, arguments, self._options.max_tool_seconds)

        ending, text = ask() if self.repeats[name] else self._remember(ask)
        if ending != "ok":
            raise Abandoned(text) if ending == "timeout" else ToolError(text)
        return str(text)

    def _connection(self, server: "_Server") -> "_Connection":
        if not server.settings.per_episode:
            server.users.add(self)  # an environment may be used again after `close`
            return server.connection()
        if server not in self._of_the_episode:
            self._of_the_episode[server] = _Connection(server.settings, server.folder)
        return self._of_the_episode[server]


class _Server:
    """What the copies of an environment share: the list of tools, and perhaps a connection."""

    def __init__(self, settings: McpServer):
        self.settings, self.folder, self.users = settings, Path.cwd(), WeakSet[McpTools]()
        self._connection: _Connection | None = None
        self._listed: list[types.Tool] | None = None

    def tools(self) -> list["types.Tool"]:
        if self._listed is None:
            connection = self.connection()
            try:
                self._listed = connection.tools()
            except EnvFailure as error:
                raise SetupError(str(error)) from None
            if self.settings.per_episode:
                connection.stop().result()
        if not (by_name := {tool.name: tool for tool in self._listed}):
            raise UsageError(f"the MCP server {self.settings} has no tools")
        for name in set(self.settings.tools) - by_name.keys():
            raise UsageError(f"the MCP server {self.settings}: {unknown('tool', name, by_name)}")
        return [by_name[name] for name in self.settings.tools or by_name]

    def connection(self) -> "_Connection":
        """A new one takes the place of one that has ended."""
        with _LOCK:
            if self._connection is None or self._connection.has_ended:
                self._connection = _Connection(self.settings, self.folder)
                finalize(self, self._connection.stop)  # its environments may never be closed
            return self._connection

    def release(self, user: McpTools) -> None:
        self.users.discard(user)
        if not self.users and self._connection:
            self._listed = None
            self._connection.stop().result()


class _Connection:
    """One process or HTTP session. The SDK needs a single task to both open and close it."""

    def __init__(self, settings: McpServer, folder: Path):
        self._settings, self._folder, self.has_ended = settings, folder, False
        self._listed, self._stopping = Future[list["types.Tool"] | None](), asyncio.Event()
        self._cause = self._stderr = ""
        _RUNNING.add(self)
        self._serving = _submit(self._serve())

    def tools(self) -> list["types.Tool"]:
        """It waits for the server to start."""
        if (listed := self._listed.result()) is None:
            raise self._failure("could not start", self._cause)
        return listed

    def call(self, name: str, arguments: dict[str, Any], seconds: float | None) -> _Outcome:
        self.tools()
        try:
            return _submit(asyncio.wait_for(self._call(name, arguments), seconds)).result()
        except TimeoutError:
            return "timeout", f"it did not return within {seconds:g} seconds"
        except Exception as error:
            if self.has_ended:
                self.stop().result()
            raise self._failure(f"failed in {name}", self._cause or _cause_of(error)) from None

    def stop(self) -> Future[None]:
        self.has_ended = True
        _loop().call_soon_threadsafe(self._stopping.set)
        return self._serving

    async def _serve(self) -> None:
        import anyio

        async def limit_the_stop(scope: anyio.CancelScope) -> None:
            await self._stopping.wait()
            scope.deadline = anyio.current_time() + _SECONDS_TO_STOP * self._listed.done()

        stderr = None
        try:
            stderr = TemporaryFile()  # noqa: SIM115 (it is read however the server ends)
            with anyio.fail_after(_SECONDS_TO_START) as scope:
                limiting = asyncio.create_task(limit_the_stop(scope))
                async with _client(self._settings, self._folder, cast(TextIO, stderr)) as client:
                    self._client, listed = client, await _every_tool(client)
                    scope.deadline = math.inf
                    self._listed.set_result(listed)
                    await asyncio.shield(limiting)
        except Exception as error:
            self._cause = _cause_of(error)
        finally:
            self.has_ended = True
            self._stopping.set()
            if stderr:
                with stderr:
                    stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _STDERR_BYTES))
                    self._stderr = stderr.read().decode(errors="replace").strip()
            if not self._listed.done():
                self._listed.set_result(None)
            _RUNNING.discard(self)

    async def _call(self, name: str, arguments: dict[str, Any]) -> _Outcome:
        from mcp import MCPError

        client = self._client
        try:
            result = await client.call_tool(name, arguments)
        except Exception as error:
            try:  # the codes of errors do not tell a refused call from a dead server
                await client.list_tools()
            except Exception:
                self.has_ended = True
            if self.has_ended or not isinstance(error, MCPError) or _NO_REPLY.match(error.message):
                raise
            return "error", error.message
        return "error" if result.is_error else "ok", _text_of(result)

    def _failure(self, what: str, cause: str) -> EnvFailure:
        stderr = self._stderr and f". Its stderr ends:\n{self._stderr}"
        return EnvFailure(f"the MCP server {self._settings} {what}: {redacted(cause + stderr)}")


@asynccontextmanager
async def _client(settings: McpServer, folder: Path, stderr: TextIO) -> AsyncIterator["Client"]:
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    if settings.url is None:
        program, *args = settings.command
        if sys.platform == "linux" and shutil.which(program):
            program, args = sys.executable, ["-ISc", _END_WITH_PARENT, program, *args]
        env = {name: _variable(name) for name in settings.variables}
        process = StdioServerParameters(
            command=program, args=args, env=env, cwd=folder, encoding_error_handler="replace"
        )
        async with Client(stdio_client(process, stderr), cache=None) as client:
            yield client
        return
    token = settings.key_variable and _variable(settings.key_variable)
    http = httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {token}"} if token else None,
        timeout=httpx2.Timeout(30, read=None),
        # Many servers drop an idle connection after 5 seconds, even as a request sets out on it.
        limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
        follow_redirects=True,
    )
    transport = streamable_http_client(settings.url, http_client=http)
    mode = "legacy" if settings.per_episode else "auto"  # the newer protocol has no sessions
    async with http, Client(transport, mode=mode, cache=None) as client:
        yield client


async def _every_tool(client: "Client") -> list["types.Tool"]:
    pages = [await client.list_tools()]
    while cursor := pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=cursor))
    return [tool for page in pages for tool in page.tools]


def _text_of(result: "types.CallToolResult") -> str:
    """Servers repeat structured content as text, so it is shown only where there is none."""
    lines = list(map(_block_text, result.content))
    if result.structured_content is not None and all(b.type != "text" for b in result.content):
        lines.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(lines)


def _block_text(block: Any) -> str:
    content = getattr(block, "resource", block)
    if hasattr(content, "text"):
        return str(content.text)
    return f"[{block.type}: {getattr(content, 'uri', None) or content.mime_type}]"


def _require_base_hooks(env: type, base: type) -> None:
    """An override that never names the method that it overrides does not pass calls on to it."""
    for own in env.__mro__[: env.__mro__.index(base)]:
        for hook in ("tool_schemas", "take_turn"):
            code = getattr(inspect.unwrap(vars(own).get(hook, object)), "__code__", None)
            if code and hook not in code.co_names:
                raise UsageError(
                    f"{env.__name__} cannot take the option mcp, because it handles tools itself: "
                    f"{own.__name__}.{hook} does not call super().{hook}"
                )


def _variable(name: str) -> str:
    if name not in os.environ:
        raise SetupError(f"the environment variable {name} is not set")
    return os.environ[name].strip()


def _cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return str(error) or type(error).__name__


def _submit(coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Every connection runs on it, so that any episode's thread may call any of them."""
    in_background((loop := asyncio.new_event_loop()).run_forever)
    atexit.register(lambda: wait([own.stop() for own in _RUNNING.copy()], _SECONDS_TO_STOP))
    return loop
