"""Corpora: FlashRAG and Search-R1 JSON Lines, DPR TSV, JSON, Parquet, or a folder of files."""

import re
from collections.abc import Iterator
from pathlib import Path

from mtrl.envs.tasks.questions import flattened, passages_of
from mtrl.errors import UsageError
from mtrl.files.decoding import read_text
from mtrl.files.records import SUFFIXES, Record, format_of, read_records, usable
from mtrl.text import encodable
from mtrl.types import Passage

_BODY = ("text", "contents", "content", "passage", "paragraph_text", "body")
_TEXT_SUFFIXES = (".txt", ".md", ".rst", ".text", ".markdown")
_MAX_TEXT_FILE_CHARS = 200_000_000
_PASSAGE_CHARS = 700  # about the 100 words of a DPR passage
_CHUNK = re.compile(
    rf"\S.{{0,{_PASSAGE_CHARS}}}$"  # the rest
    rf"|\S.{{{_PASSAGE_CHARS // 2},{_PASSAGE_CHARS}}}(?:[.!?](?=\s)|[。！？])"  # whole sentences
    rf"|\S.{{0,{_PASSAGE_CHARS}}}(?=\s)"  # whole words
    rf"|\S{{1,{_PASSAGE_CHARS}}}"
)


def corpus_files(path: Path) -> list[Path]:
    """The file itself, or the readable files under a folder, hidden ones aside."""
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file()
        and format_of(file) in (*_TEXT_SUFFIXES, *SUFFIXES)
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def read_corpus(source: str) -> Iterator[Passage]:
    """Stream the passages. Only a single JSON document is ever held in memory whole."""
    path = Path(source).expanduser()
    empty = True
    for file in map(str, corpus_files(path)) if path.is_dir() else [source]:
        is_text = format_of(Path(file)) in _TEXT_SUFFIXES
        for passage in _text_passages(Path(file).expanduser()) if is_text else _listed(file):
            if passage.text:
                empty = False
                yield passage
    if empty:
        raise UsageError(f"{source}: holds no passages")


def passage_of(record: Record) -> Passage:
    body = record.get(*_BODY)
    parts = body if isinstance(body, list) else [body]
    text = " ".join(record.as_text(part, "text") for part in parts)
    title = record.text("title")
    heading, newline, rest = text.partition("\n")
    # FlashRAG's `contents` is the title, often in quotes, and then the text.
    if newline and not record.get("text") and record.get("contents"):
        heading = heading.strip()
        heading = heading[1:-1] if heading[:1] == heading[-1:] == '"' else heading
        if title in ("", heading):
            return Passage(heading, rest.strip())
    return Passage(title, text)


def _listed(source: str) -> Iterator[Passage]:
    pooled: set[Passage] = set()  # question files repeat their passages
    records = read_records(source, lambda names: any(n in names for n in _BODY), "a text column")
    for passages in usable(source, records, lambda record, _: list(_passages_in(record, pooled))):
        yield from passages


def _passages_in(record: Record, pooled: set[Passage]) -> Iterator[Passage]:
    if isinstance(record.value, str):
        yield Passage("", record.as_text(record.value, "text"))
    elif record.get(*_BODY) is not None:
        yield passage_of(record)
    elif record.get("context", "paragraphs", "question") is not None:
        for question in flattened(iter([record])):
            passages, _ = passages_of(question)
            yield from (passage for passage in passages if passage not in pooled)
            pooled.update(passages)
    elif record.where.endswith(", record 1") and record.get("id", "title") is None:
        # The whole file is one mapping from titles to texts.
        for title, text in record.value.items():
            yield passage_of(Record(f"{record.where}, {title!r}", {"title": title, "text": text}))
    elif not any(str(key).lower() in _BODY for key in record.value):
        raise record.error(f"no text; expected one of the fields {', '.join(_BODY)}")


def _text_passages(path: Path) -> Iterator[Passage]:
    """One passage per paragraph, a long one in pieces, titled by the file's name."""
    title = encodable(Path(path.name.removesuffix(".gz")).stem.replace("_", " "))
    for paragraph in re.split(r"\n\s*\n", read_text(path, _MAX_TEXT_FILE_CHARS)):
        for chunk in _CHUNK.findall(" ".join(paragraph.split())):
            yield Passage(title, chunk)
