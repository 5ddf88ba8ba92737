"""BM25 search by tantivy, in memory or cached on disk."""

import hashlib
import re
import shutil
import unicodedata
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path

import tantivy
from filelock import FileLock
from tantivy import Filter, Occur, Query

from mtrl.files.atomic import atomic_folder
from mtrl.files.cache import cache_folder
from mtrl.text import STOP_WORDS, UNSPACED
from mtrl.types import Passage

_INDEX_VERSION = 1  # raise it when the schema or the analysis changes
_FIELD_BOOSTS = {"title": 2.0, "text": 1.0}
_MAX_QUERY_TERMS = 64
_TIE_MARGIN = 8
_WRITER_BYTES = 256_000_000
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
_ANALYZER = (
    tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
    .filter(Filter.remove_long(80))
    .filter(Filter.lowercase())
    .filter(Filter.custom_stopword(sorted(STOP_WORDS)))
    .filter(Filter.ascii_fold())
    .filter(Filter.stemmer("english"))
    .build()
)


class BM25:
    def __init__(self, index: tantivy.Index):
        index.config_reader("manual")
        index.reload()
        self._schema, self._searcher = index.schema, index.searcher()

    @classmethod
    def in_memory(cls, passages: Iterable[Passage]) -> "BM25":
        return cls(_build(passages, None))

    @classmethod
    def cached(cls, fingerprint: str, read: Callable[[], Iterable[Passage]]) -> "BM25":
        """Open the index with this fingerprint; only if there is none, build it from `read()`."""
        key = f"{_INDEX_VERSION} {version('tantivy')} {fingerprint}".encode(errors="replace")
        folder = cache_folder() / "bm25" / hashlib.sha256(key).hexdigest()[:32]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            try:
                return cls(tantivy.Index.open(str(folder)))
            except ValueError:  # missing or damaged
                shutil.rmtree(folder, ignore_errors=True)
            with atomic_folder(folder) as draft:
                _build(read(), draft)
            return cls(tantivy.Index.open(str(folder)))

    def retrieve(self, query: str, count: int) -> list[Passage]:
        """The best passages that share a term with `query`. No query syntax is read."""
        terms = list(dict.fromkeys(_ANALYZER.analyze(_searchable(query))))[:_MAX_QUERY_TERMS]
        clauses = [
            (Occur.Should, Query.boost_query(Query.term_query(self._schema, f, t, "freq"), boost))
            for t in terms
            for f, boost in _FIELD_BOOSTS.items()
        ]
        hits = self._searcher.search(Query.boolean_query(clauses), count + _TIE_MARGIN, False).hits
        # Ties go to the earlier passage, whichever segment of the index holds it.
        ranked = []
        for score, address in hits:
            document = self._searcher.doc(address)
            ranked.append((-score, document.get_first("row"), document.get_all("passage")))
        return [Passage(*(p.decode() for p in parts)) for *_, parts in sorted(ranked)[:count]]


def _build(passages: Iterable[Passage], folder: Path | None) -> tantivy.Index:
    schema = tantivy.SchemaBuilder()
    for name in _FIELD_BOOSTS:
        schema.add_text_field(name, tokenizer_name="mtrl", index_option="freq")
    schema.add_integer_field("row", stored=True)
    schema.add_bytes_field("passage", stored=True)
    index = tantivy.Index(schema.build(), path=str(folder) if folder else None)
    index.register_tokenizer("mtrl", _ANALYZER)
    writer = index.writer(_WRITER_BYTES, num_threads=1)
    for row, passage in enumerate(passages):
        document = tantivy.Document()
        document.add_integer("row", row)
        for name, text in (("title", passage.title), ("text", passage.text)):
            document.add_text(name, _searchable(text))
            document.add_bytes("passage", text.encode())
        writer.add_document(document)
    writer.commit()
    writer.wait_merging_threads()
    return index


def _searchable(text: str) -> str:
    """Give scripts without spaces some words: each character, and each pair of neighbours."""
    if text.isascii():
        return text

    def grams(run: re.Match[str]) -> str:
        chars = run.group()
        return " ".join(["", *chars, *(chars[i : i + 2] for i in range(len(chars) - 1)), ""])

    return _UNSPACED_RUN.sub(grams, unicodedata.normalize("NFKC", text))
