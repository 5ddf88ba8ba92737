"""OpenEnv's protocol. Its own client cannot be installed beside verifiers."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic, sleep
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import httpx
from pydantic import BaseModel
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import connect

from mtrl.chat.apis import MALFORMED
from mtrl.envs.tools.functions import ToolError
from mtrl.errors import EnvFailure, UsageError
from mtrl.runtime.servers import address_of
from mtrl.text import shorten

_T = TypeVar("_T")
_MAX_REPLY_BYTES = 1 << 26
_SECONDS_FOR_A_SLOT, _SECONDS_TO_CLOSE = 5, 2


class Description(BaseModel):
    text: str
    action: dict[str, Any]
    """Its JSON schema."""


class ServerStep(BaseModel):
    observation: dict[str, Any]
    reward: float | None = None
    done: bool = False


class ServerFull(EnvFailure):
    """It has no session to spare."""


_IN_USE = WeakValueDictionary[str, Description]()


class Client:
    """It holds one session at a time, from `reset` to `close`."""

    def __init__(self, url: str, seconds: float, key: str | None):
        address = address_of(url, "url")
        if address.userinfo or address.query:  # options are stored with a run
            raise UsageError("url: give the key through the option key_variable, not in the URL")
        self._url, self._seconds = str(address).rstrip("/"), seconds
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._session, self.is_open = ExitStack(), False

    def describe(self) -> Description:
        """Copies are made during a run too, and an outage must then cost only their episodes."""
        try:
            with httpx.Client(headers=self._headers, timeout=self._seconds) as http:
                schema, metadata = (
                    http.get(f"{self._url}/{route}").raise_for_status().json()
                    for route in ("schema", "metadata")
                )
            description = Description(text=metadata["description"], action=schema["action"])
        except (httpx.HTTPError, *MALFORMED) as error:
            if known := _IN_USE.get(self._url):
                return known
            raise UsageError(
                f"url: no OpenEnv server answers at {self._url} ({_reason(error)})"
            ) from None
        _IN_USE[self._url] = description
        return description

    def reset(self, arguments: dict[str, Any]) -> ServerStep:
        """A full server is asked again, since it takes a moment to notice a dropped session."""
        deadline = monotonic() + min(self._seconds, _SECONDS_FOR_A_SLOT)
        while True:
            try:
                self._open()
                return self._request("reset", arguments, ServerStep.model_validate)
            except ServerFull:
                if monotonic() > deadline:
                    raise
                sleep(0.2)

    def step(self, action: dict[str, Any]) -> ServerStep:
        """An action that the server refuses, or that its environment raises on, is a ToolError."""
        return self._request("step", action, ServerStep.model_validate)

    def list_tools(self) -> list[dict[str, Any]]:
        try:
            listing = self.step({"type": "list_tools"}).observation
        except ToolError:  # a server with an action class of its own lists them only by JSON-RPC
            request = {"jsonrpc": "2.0", "method": "tools/list", "id": 1}
            listing = self._request("mcp", request, lambda reply: reply.get("result") or reply)
        if not listing.get("tools"):
            raise self._failure(f"lists no tools: {listing}")
        return list(listing["tools"])

    def close(self) -> None:
        self.is_open = False
        self._session.close()

    def _open(self) -> None:
        try:
            connection = connect(
                f"ws{self._url.removeprefix('http')}/ws",
                additional_headers=self._headers,
                open_timeout=self._seconds,
                close_timeout=min(self._seconds, _SECONDS_TO_CLOSE),
                ping_interval=None,  # a server in a long step may not answer pings
                max_size=_MAX_REPLY_BYTES,
            )
            self._socket = self._session.enter_context(connection)
        except (OSError, WebSocketException) as error:
            raise self._failure(f"cannot be reached ({_reason(error)})") from None
        self._session.callback(self._leave)
        self.is_open = True

    def _leave(self) -> None:
        """The server hangs up once the slot is free, so the next episode finds it so."""
        with suppress(OSError, WebSocketException):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(min(self._seconds, _SECONDS_TO_CLOSE))

    def _request(self, kind: str, data: dict[str, Any], read: Callable[[Any], _T]) -> _T:
        try:
            with suppress(ConnectionClosed):  # a full server has said why, and hung up
                self._socket.send(json.dumps({"type": kind, "data": data}))
            reply = json.loads(self._socket.recv(self._seconds))
            if reply["type"] != "error":
                return read(reply["data"])
            code, said = reply["data"].get("code"), _complaint(reply["data"])
        except TimeoutError:
            raise self._failure(
                f"was silent for {self._seconds:g} seconds; see the option timeout"
            ) from None
        except (OSError, WebSocketException) as error:
            raise self._failure(f"closed the session ({_reason(error)})") from None
        except MALFORMED as error:
            raise self._failure(f"sent a malformed reply ({_reason(error)})") from None
        if kind == "step" and code in ("VALIDATION_ERROR", "EXECUTION_ERROR"):
            raise ToolError(said)
        # openenv 0.10 fails to put the exception of an action's own validator into its reply,
        # and ends the session over it.
        if kind == "step" and code == "SESSION_ERROR" and "Unable to serialize" in said:
            self.close()
            raise ToolError("The action is not valid.")
        if code == "CAPACITY_REACHED":
            raise self._failure(
                f"is full; lower max_sessions, or raise its limit. {said}", ServerFull
            )
        raise self._failure(f"failed in a {kind}: {said}")

    def _failure(self, problem: str, kind: type[EnvFailure] = EnvFailure) -> EnvFailure:
        """It closes the session, where a late reply would be taken for the next one."""
        self.close()
        return kind(f"the OpenEnv server {self._url} {shorten(problem, 300)}")


def _complaint(error: dict[str, Any]) -> str:
    problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.get("errors", ()))
    return "; ".join(problems) or str(error["message"])


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
