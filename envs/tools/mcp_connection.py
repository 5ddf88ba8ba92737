"""One process or HTTP session of an MCP server, through the official SDK."""

import asyncio
import atexit
import json
import math
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any, TextIO, TypeVar, cast

from mtrl.envs.core.options import McpServer
from mtrl.errors import EnvFailure, SetupError
from mtrl.redaction import redacted
from mtrl.runtime.background import in_background

if TYPE_CHECKING:
    from mcp import Client, types

_T = TypeVar("_T")
CallResult = tuple[str, str]
"""How a call ended (ok, error or timeout), and its text."""
_SECONDS_TO_START, _SECONDS_TO_STOP, _STDERR_BYTES = 120, 10, 1000
_SECONDS_TO_SHOW_LIFE = 3
_NO_REPLY = re.compile("Server returned an error response|SSE stream ended")
"""How the SDK words an HTTP error and a broken stream, which it raises like a server's reply."""
_END_WITH_PARENT = """import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG, which lasts through exec
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])"""
"""A run that is killed cannot stop its servers, and a busy one does not see its input close."""
_RUNNING = set["Connection"]()


class Connection:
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

    def call(self, name: str, arguments: dict[str, Any], seconds: float | None) -> CallResult:
        self.tools()
        try:
            return _submit(asyncio.wait_for(self._call(name, arguments), seconds)).result()
        except TimeoutError:
            if not self._is_alive():  # if it is, the policy may have asked too much
                self.stop()
                raise self._failure(f"failed in {name}", "it has stopped answering") from None
            return "timeout", f"it did not return within {seconds:g} seconds"
        except Exception as error:
            if self.has_ended:
                self.stop().result()
            raise self._failure(f"failed in {name}", self._cause or _cause_of(error)) from None

    def stop(self) -> Future[None]:
        self.has_ended = True
        _loop().call_soon_threadsafe(self._stopping.set)
        return self._serving

    def _is_alive(self) -> bool:
        listing = asyncio.wait_for(self._client.list_tools(), _SECONDS_TO_SHOW_LIFE)
        return _submit(listing).exception() is None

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

    async def _call(self, name: str, arguments: dict[str, Any]) -> CallResult:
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
    atexit.register(lambda: wait([each.stop() for each in _RUNNING.copy()], _SECONDS_TO_STOP))
    return loop
