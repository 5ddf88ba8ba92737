"""A retriever on another machine, speaking Search-R1's `/retrieve`."""

import time
from functools import cached_property

import httpx

from mtrl.envs.search.corpus import passage_of
from mtrl.errors import EnvFailure, UsageError
from mtrl.files.records import Record
from mtrl.types import Passage

RETRY_DELAYS = (0.25, 1.0, 4.0)
_TIMEOUT_SECONDS = 30
_MAX_QUERY_CHARS = 2000
_OUTAGE_SECONDS = 10


class RemoteRetriever:
    def __init__(self, url: str):
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise UsageError(f"corpus: not a valid URL ({error})") from None
        self._url = address.copy_with(path="/retrieve") if address.path == "/" else address
        self._outage: tuple[float, str] | None = None

    def retrieve(self, query: str, count: int) -> list[Passage]:
        # Once retries have failed, the rest of a batch need not each wait them out again.
        if self._outage and time.monotonic() < self._outage[0]:
            raise EnvFailure(self._outage[1])
        for delay in (*RETRY_DELAYS, None):
            try:
                return self._ask(query[:_MAX_QUERY_CHARS], count)
            except httpx.HTTPStatusError as error:
                problem = f"HTTP {error.response.status_code}"
            except httpx.HTTPError as error:
                problem = f"{type(error).__name__}: {error}"
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                problem = f"its reply is not in Search-R1's format ({error!r})"
            if delay is not None:
                time.sleep(delay)
        public = self._url.copy_with(userinfo=b"", query=None)
        self._outage = (time.monotonic() + _OUTAGE_SECONDS, f"the retriever {public}: {problem}")
        raise EnvFailure(self._outage[1])

    @cached_property
    def _client(self) -> httpx.Client:
        return httpx.Client(timeout=_TIMEOUT_SECONDS)

    def _ask(self, query: str, count: int) -> list[Passage]:
        request = {"queries": [query], "topk": count, "return_scores": True}
        hits = self._client.post(self._url, json=request).raise_for_status().json()["result"][0]
        passages = [passage_of(Record("a hit", hit.get("document", hit))) for hit in hits[:count]]
        if passages and not any(passage.text for passage in passages):
            raise ValueError("no hit has `contents` or `text`")
        return passages
