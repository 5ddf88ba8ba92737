"""An agent's requests for other models than the policy, and the server that answers them."""

import asyncio
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import httpx

from mtrl.errors import named
from mtrl.runtime.servers import BAD_REQUEST, chat_address, key_for
from mtrl.text import shorten

_KEY_VARIABLE = "MTRL_UPSTREAM_API_KEY"
_BAD_GATEWAY = 502


class Relayed(NamedTuple):
    """The server's reply, without its key."""

    status: int
    media_type: str
    text: str


class Upstream:
    """One episode's requests. An episode that is played again gets the replies that it got."""

    def __init__(self, url: str, seconds: float):
        self._address, self._seconds = chat_address(url, "upstream"), seconds
        self._key = (os.environ.get(_KEY_VARIABLE) or key_for(self._address) or "").strip()
        self._recorded = defaultdict[str, deque[Relayed]](deque)
        self._fresh = deque[tuple[str, Relayed]]()
        self._faults: dict[str, str] = {}
        self._waiting = 0

    async def relay(self, route: str, content: bytes, digest: str) -> Relayed:
        """It is sent once, since the agent's own client retries as it does in production."""
        if self._recorded[digest]:
            return self._recorded[digest].popleft()
        self._waiting += 1
        try:
            reply = await self._post(route, content)
        finally:
            self._waiting -= 1
        if reply.status < 300 or reply.status in BAD_REQUEST:  # the policy may have made it bad
            self._faults.pop(digest, None)
            self._fresh.append((digest, reply))
        else:
            hint = f" Put its key in {_KEY_VARIABLE}." * (reply.status in (401, 403))
            self._faults[digest] = f"HTTP {reply.status} {shorten(reply.text, 300)}{hint}"
        return reply

    def fault(self, has_hung: bool) -> str:
        """Why the agent's outcome does not count: a request failed, and no retry made it good."""
        causes = [*self._faults.values(), *["no reply in time"] * (has_hung and self._waiting)]
        return f"the upstream server {self._address} failed: {causes[0]}" if causes else ""

    def during(self, work: Callable[[], None], remember: Callable[..., Iterable[Any]]) -> None:
        """Do `work`, and record the replies that have come. In a replay, load them before it."""
        is_replaying = True

        def record() -> list[tuple[str, Relayed]]:
            nonlocal is_replaying
            is_replaying = False
            work()
            return [self._fresh.popleft() for _ in range(len(self._fresh))]

        replies = remember(record)
        if is_replaying:
            for digest, reply in replies:
                self._recorded[digest].append(Relayed(*reply))
            work()

    async def _post(self, route: str, content: bytes) -> Relayed:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            async with asyncio.timeout(self._seconds):
                url = f"{self._address}/{route}"
                reply = await _client().post(url, content=content, headers=headers)
            status, text = reply.status_code, reply.text
            media_type = reply.headers.get("content-type", "").partition(";")[0]
        except (httpx.HTTPError, TimeoutError, UnicodeError) as error:
            status, media_type, text = _BAD_GATEWAY, "text/plain", named(error)
        # A short key, such as EMPTY, is a placeholder that a good reply may hold by chance.
        may_quote_it = self._key and (status >= 300 or len(self._key) >= 8)
        return Relayed(
            status, media_type, text.replace(self._key, "[key]") if may_quote_it else text
        )


@cache
def _client() -> httpx.AsyncClient:
    """It is used only on the endpoint's event loop."""
    return httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))
