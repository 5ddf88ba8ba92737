"""A retriever on another machine, speaking Search-R1's `/retrieve`."""

import time
from typing import Any

from mtrl.envs.search.corpus import passage_of
from mtrl.errors import EnvFailure
from mtrl.files.records import Record
from mtrl.servers import Refusal, Server, address_of
from mtrl.types import Passage

_RETRIES = 3
_TIMEOUT_SECONDS = 30
_MAX_QUERY_CHARS = 2000
_OUTAGE_SECONDS = 10


class RemoteRetriever:
    def __init__(self, url: str):
        address = address_of(url, "corpus")
        address = address.copy_with(path="/retrieve") if address.path == "/" else address
        self._server = Server("the retriever", address, _TIMEOUT_SECONDS)
        self._outage: tuple[float, str] | None = None

    def retrieve(self, query: str, count: int) -> list[Passage]:
        # Once retries have failed, the rest of a batch need not each wait them out again.
        if self._outage and time.monotonic() < self._outage[0]:
            raise EnvFailure(self._outage[1])
        request = {"queries": [query[:_MAX_QUERY_CHARS]], "topk": count, "return_scores": True}
        try:
            return self._server.send("", request, _passages, _RETRIES)[:count]
        except (EnvFailure, Refusal) as failure:
            self._outage = (time.monotonic() + _OUTAGE_SECONDS, str(failure))
            raise EnvFailure(str(failure)) from None


def _passages(reply: Any) -> list[Passage]:
    passages = [passage_of(Record("a hit", hit.get("document", hit))) for hit in reply["result"][0]]
    if passages and not any(passage.text for passage in passages):
        raise ValueError("no hit has `contents` or `text`")
    return passages
