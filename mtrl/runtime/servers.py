"""Requests to chat, inference and retrieval servers, through the `openai` client."""

import os
import re
from collections.abc import Callable, Iterator
from threading import Event
from time import monotonic
from typing import Any, TypeVar

import httpx

from mtrl.errors import EnvFailure, UsageError, warn_once
from mtrl.text import shorten

MISCONFIGURED = (401, 403, 404, 405)
_T = TypeVar("_T")
_RETRIED = (408, 409, 429)  # by the client, as is every status from 500
# The finish reasons of vLLM, SGLang, OpenRouter, DeepSeek and OpenAI that no model chooses.
BROKEN_OFF = ("error", "abort", "cancelled", "insufficient_system_resource", "content_filter")
_MAX_REPLY_BYTES = 1 << 26
BAD_REQUEST = (400, 413, 422)
_REFUSED = {name: rf"\b{name}\b" for name in ("seed", "temperature", "stop")} | {
    "max_tokens": r"use\W+max_completion_tokens|unsupported\W+(parameter\W+)?max_tokens"
}
PARTNER_KEY = "MTRL_PARTNER_API_KEY"


class Refusal(UsageError):
    """The server understood, and said no. Asking again would not help."""

    def __init__(self, message: str, status: int = 400, said: str = ""):
        """`said` is the server's own error, with its code."""
        super().__init__(message)
        self.status, self.said = status, said


def address_of(url: str, option: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise UsageError(f"{option}: not a valid URL ({error})") from None
    if address.scheme not in ("http", "https") or not address.host or "%" in address.host:
        raise UsageError(f"{option}: give an address such as http://localhost:8000")
    return address


def chat_address(url: str, option: str) -> httpx.URL:
    """Of an OpenAI-compatible server. It is stored with a run, and so may hold no secret."""
    address = address_of(url, option)
    if address.userinfo or address.query:
        raise UsageError(f"{option}: give the key in an environment variable, not in the URL")
    return address.copy_with(path=address.path.rstrip("/") or "/v1")


def key_variable_for(address: httpx.URL, named: str | None = None) -> str | None:
    """OPENAI_API_KEY goes unasked only where OpenAI's own client would send it."""
    meant = httpx.URL(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")
    is_meant = (address.scheme, address.netloc) == (meant.scheme, meant.netloc)
    return named or ("OPENAI_API_KEY" if is_meant else None)


def key_for(address: httpx.URL, named: str | None = None) -> str | None:
    variable = key_variable_for(address, named)
    return os.environ.get(variable) if variable else None


def served_model(text: str, option: str) -> tuple[httpx.URL, str]:
    """The address and the model's name in `URL#model`."""
    url, _, model = text.partition("#")
    address = chat_address(url, option)
    if not model:
        raise UsageError(f"{option}: name the served model, as in http://localhost:8000/v1#model")
    return address, model


class Server:
    """It may be used from many threads. Once `closed` is set, new requests are not retried."""

    def __init__(
        self,
        title: str,
        address: httpx.URL,
        seconds: float,
        key: str | None = None,
        use_proxy: bool = True,
    ):
        from openai import OpenAI, omit  # slow to import

        self.name = f"{title} {address.copy_with(userinfo=b'', query=None)}"
        self.closed = Event()
        self._address, self._key = address, (key or "").strip()
        self._refused: set[str] = set()

        def limit(reply: httpx.Response) -> None:
            reply.stream = _LimitedStream(reply.stream, seconds)

        http = httpx.Client(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=use_proxy,
            event_hooks={"response": [limit]},
        )
        timeout = httpx.Timeout(seconds, connect=min(seconds, 10))
        self._client = OpenAI(api_key="unused", base_url=address, timeout=timeout, http_client=http)
        # The client fills its own headers from OPENAI_* variables, which are not for this server.
        self._headers: dict[str, Any] = dict.fromkeys(self._client.default_headers, omit)
        self._headers["Content-Type"] = "application/json"
        self._headers["Authorization"] = f"Bearer {self._key}" if self._key else omit

    def chat(self, read: Callable[[Any], _T], retries: int = 4, **body: Any) -> _T:
        """What `read` makes of one chat completion, as a plain dict."""

        def unless_broken_off(reply: Any) -> _T:
            choice = (reply.get("choices") or [{}])[0]
            reason, error = choice.get("finish_reason"), reply.get("error") or choice.get("error")
            if error or reason in BROKEN_OFF:
                cause = self._redacted(str(error)) if error else f"finish_reason {reason}"
                raise EnvFailure(f"{self.name} broke off its reply: {cause}")
            return read(reply)

        return self.send("/chat/completions", body, unless_broken_off, retries)

    def complete(
        self, read: Callable[[Any], _T], retries: int = 4, thinking_tokens: int = 0, **body: Any
    ) -> _T:
        """As `chat`, but a parameter that this server has refused is left out or respelled.

        One that refuses `max_tokens` has a reasoning model, which gets `thinking_tokens` more.
        """
        sent = {name: value for name, value in body.items() if name not in self._refused}
        if "max_tokens" in self._refused:
            sent["max_completion_tokens"] = body["max_tokens"] + thinking_tokens
        try:
            return self.chat(read, retries, **sent)
        except Refusal as refusal:
            said = refusal.said.lower() if refusal.status in BAD_REQUEST else ""
            refused = {name for name in sent.keys() & _REFUSED if re.search(_REFUSED[name], said)}
            if not refused:
                raise
        self._refused |= refused
        if "temperature" in refused:
            warn_once(f"Warning: {self.name} takes no temperature, so it samples at its own.")
        return self.complete(read, retries, thinking_tokens, **body)

    def send(
        self,
        route: str,
        body: Any,
        read: Callable[[Any], _T] | None,
        retries: int,
        remedy: str = "",
        method: str = "POST",
    ) -> _T:
        """An outage that outlasts the retries is an `EnvFailure`, and so is a malformed reply."""
        from openai import APIConnectionError, APIStatusError

        try:
            reply = self._request(method, route, body, 0 if self.closed.is_set() else retries)
            return read(reply.json() if reply.content else None) if read else None  # type: ignore[return-value]
        except APIStatusError as error:
            status, said = error.status_code, self._redacted(error.response.text.strip())
            problem = f"HTTP {status} {said}".strip() + remedy
            if status < 500 and status not in _RETRIED:
                raise Refusal(
                    f"{self.name} refused {route}: {problem}", status, error.response.text
                ) from None
        except APIConnectionError as error:
            problem = self._redacted(f"{type(error.__cause__).__name__}: {error.__cause__}")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"its reply is not in the expected format ({self._redacted(repr(error))})"
        raise EnvFailure(f"{self.name}{route and ', '}{route}: {problem}")

    def close(self) -> None:
        self.closed.set()
        self._client.close()

    def _request(self, method: str, route: str, body: Any, retries: int) -> httpx.Response:
        path, _, query = route.partition("?")
        url = self._address.copy_with(path=self._address.path.removesuffix(path[:1]) + path)
        url = url.copy_merge_params(query) if query else url
        options: Any = {"headers": self._headers, "max_retries": retries}
        if method == "GET":
            return self._client.get(str(url), cast_to=httpx.Response, options=options)
        return self._client.post(str(url), cast_to=httpx.Response, body=body, options=options)

    def _redacted(self, text: str) -> str:
        """An error may quote the key, and errors are stored with a run."""
        return shorten(text.replace(self._key, "[key]") if self._key else text, 300)


class _LimitedStream(httpx.SyncByteStream):
    """Ends a reply that goes on for ever. The client's own timeout is only on silence."""

    def __init__(self, stream: Any, seconds: float):
        self._stream, self._deadline = stream, monotonic() + seconds

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        for chunk in self._stream:
            size += len(chunk)
            if monotonic() > self._deadline or size > _MAX_REPLY_BYTES:
                raise httpx.ReadTimeout("the reply did not end")
            yield chunk

    def close(self) -> None:
        self._stream.close()
