"""JSON over HTTP, with the patience that a busy server needs."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from threading import Event
from time import monotonic, time
from typing import Any, TypeVar

import httpx

from mtrl.errors import EnvFailure, UsageError
from mtrl.text import shorten

MISCONFIGURED = (401, 403, 404, 405)
_T = TypeVar("_T")
_WORTH_A_RETRY = {408, 429}
_LONGEST_PAUSE_SECONDS = 300
_MAX_REPLY_BYTES = 1 << 26


class Refusal(UsageError):
    """The server understood, and said no. Asking again would not help."""

    def __init__(self, message: str, status: int = 400):
        super().__init__(message)
        self.status = status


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


class Server:
    """It may be used from many threads. A pause that it asks of one holds for all."""

    def __init__(
        self,
        title: str,
        address: httpx.URL,
        seconds: float,
        key: str | None = None,
        use_proxy: bool = True,
    ):
        self.name = f"{title} {address.copy_with(userinfo=b'', query=None)}"
        self.closed = Event()
        self._address, self._seconds, self._paused_until = address, seconds, 0.0
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(seconds, connect=min(seconds, 10)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=use_proxy,
        )
        self._key = key

    def send(
        self,
        route: str,
        body: Any,
        read: Callable[[Any], _T] | None,
        delays: Sequence[float],
        remedy: str = "",
        method: str = "POST",
    ) -> _T:
        """What `read` makes of the reply. An outage that outlasts `delays` is an `EnvFailure`."""
        for delay in (*delays, None):
            self.closed.wait(self._paused_until - monotonic())
            try:
                reply, content = self._exchange(method, route, body)
                if reply.is_success:
                    return read(json.loads(content)) if read else None  # type: ignore[return-value]
                said = shorten(self._without_the_key(content.decode(errors="replace").strip()), 300)
                problem = f"HTTP {reply.status_code} {said}".strip() + remedy
                if not reply.is_server_error and reply.status_code not in _WORTH_A_RETRY:
                    raise Refusal(f"{self.name} refused {route}: {problem}", reply.status_code)
                if (pause := _pause_asked(reply.headers)) > _LONGEST_PAUSE_SECONDS:
                    problem += f"; it asks for a pause of {pause:.0f} s"
                    break
                self._paused_until = max(self._paused_until, monotonic() + pause)
            except Refusal:
                raise
            except httpx.HTTPError as error:
                problem = f"{type(error).__name__}: {error}"
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                problem = f"its reply is not in the expected format ({error!r:.200})"
            if delay is not None and self.closed.wait(delay):
                break
        raise EnvFailure(f"{self.name}{route and ', '}{route}: {problem}")

    def close(self) -> None:
        self.closed.set()
        self._client.close()

    def _exchange(self, method: str, route: str, body: Any) -> tuple[httpx.Response, bytearray]:
        """The client's own limit is on silence, which a trickle never reaches."""
        path, _, query = route.partition("?")
        url = self._address.copy_with(path=self._address.path.removesuffix(path[:1]) + path)
        deadline, content = monotonic() + self._seconds, bytearray()
        url = url.copy_merge_params(query) if query else url
        with self._client.stream(method, url, json=body) as reply:
            for chunk in reply.iter_bytes():
                content += chunk
                if monotonic() > deadline or len(content) > _MAX_REPLY_BYTES:
                    raise httpx.ReadTimeout("the reply did not end")
        return reply, content

    def _without_the_key(self, text: str) -> str:
        """An error may quote it, and errors are stored with a run."""
        return text.replace(self._key, "[key]") if self._key else text


def _pause_asked(headers: httpx.Headers) -> float:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time()
    return 0.0
