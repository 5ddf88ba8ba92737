"""From the options `data` and `corpus` to tasks and a retriever, shared by copies of an env."""

import hashlib
from functools import lru_cache
from typing import Protocol

from mtrl.envs.search import encyclopedia
from mtrl.envs.search.bm25 import BM25
from mtrl.envs.search.corpus import corpus_files, read_corpus
from mtrl.envs.search.questions import Questions, read_questions
from mtrl.envs.search.remote import RemoteRetriever
from mtrl.errors import UsageError
from mtrl.files.cache import fingerprint
from mtrl.files.records import is_url
from mtrl.types import Passage, Task


class Retriever(Protocol):
    def retrieve(self, query: str, count: int) -> list[Passage]: ...


def tasks(data: str) -> tuple[Task, ...]:
    return _questions(data, fingerprint(data)).tasks


def retriever(data: str | None, corpus: str | None, world_seed: int) -> Retriever:
    if data is None:
        return _generated_index(world_seed)
    if corpus is None:
        return _pooled_index(data, fingerprint(data))
    if is_url(corpus):
        return _remote(corpus)
    return _corpus_index(corpus, fingerprint(corpus, corpus_files))


_remote = lru_cache(maxsize=4)(RemoteRetriever)


@lru_cache(maxsize=4)
def _questions(data: str, version: str) -> Questions:
    return read_questions(data)


@lru_cache(maxsize=4)
def _generated_index(world_seed: int) -> BM25:
    return BM25.in_memory(encyclopedia.generate(world_seed).pages)


@lru_cache(maxsize=4)
def _pooled_index(data: str, version: str) -> BM25:
    passages = _questions(data, version).passages
    if not passages:
        raise UsageError(f"{data} holds no passages to search; name some with corpus= or --corpus")
    digest = hashlib.sha256()  # a hub dataset can change under its name
    for passage in passages:
        digest.update(f"{passage.title}\0{passage.text}\0".encode())
    return BM25.cached(digest.hexdigest(), lambda: passages)


@lru_cache(maxsize=4)
def _corpus_index(corpus: str, version: str) -> BM25:
    return BM25.cached(version, lambda: read_corpus(corpus))
