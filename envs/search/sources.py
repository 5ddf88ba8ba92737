"""From the options `data` and `corpus` to tasks and a retriever, shared by copies of an env."""

import hashlib
import time
from functools import lru_cache
from typing import Any

from mtrl.config.objects import Source
from mtrl.envs.search import encyclopedia
from mtrl.envs.search.bm25 import BM25
from mtrl.envs.search.corpus import corpus_files, passage_of, read_corpus
from mtrl.envs.tasks.questions import questions_of
from mtrl.errors import EnvFailure, UsageError, cached_with_warnings
from mtrl.files.cache import fingerprint
from mtrl.files.records import Record, is_url
from mtrl.runtime.servers import Refusal, Server, address_of
from mtrl.types import Passage

_RETRIES = 3
_TIMEOUT_SECONDS = 30
_MAX_QUERY_CHARS = 2000
_OUTAGE_SECONDS = 10


class RemoteRetriever:
    """The client of a server with Search-R1's `/retrieve` route."""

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


def retriever(data: list[Source], corpus: str | None, world_seed: int) -> BM25 | RemoteRetriever:
    """`data` are the sources of the questions, held-out ones included."""
    if not data:
        return _generated_index(world_seed)
    if corpus is None:
        return _pooled_index(tuple(data), tuple(map(fingerprint, data)))
    if is_url(corpus):
        return _remote(corpus)
    return _corpus_index(corpus, fingerprint(corpus, corpus_files))


_remote = lru_cache(maxsize=4)(RemoteRetriever)


@lru_cache(maxsize=4)
def _generated_index(world_seed: int) -> BM25:
    return BM25.in_memory(encyclopedia.generate(world_seed).pages)


@cached_with_warnings
def _pooled_index(data: tuple[Source, ...], versions: tuple[str, ...]) -> BM25:
    for source in data:
        if not questions_of(source).passages:
            raise UsageError(
                f"{source} holds no passages to search; name some with corpus= or --corpus"
            )
    passages = tuple(dict.fromkeys(p for source in data for p in questions_of(source).passages))
    digest = hashlib.sha256()  # a hub dataset can change under its name
    for passage in passages:
        digest.update(f"{passage.title}\0{passage.text}\0".encode())
    return BM25.cached(digest.hexdigest(), lambda: passages)


@cached_with_warnings
def _corpus_index(corpus: str, version: str) -> BM25:
    return BM25.cached(version, lambda: read_corpus(corpus))
