"""Question files: SQuAD, HotpotQA, 2WikiMultihopQA, MuSiQue, TriviaQA, FlashRAG, Search-R1, tables.

The layout is recognised record by record, from its fields.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from mtrl.chat.call_logs import tasks_in
from mtrl.chat.reading import BadMessage, read_message
from mtrl.config.objects import Source
from mtrl.errors import BadRow, UsageError, cached_with_warnings, warn_once
from mtrl.files.cache import fingerprint
from mtrl.files.records import Record, read_records, usable
from mtrl.files.tables import DecimalComma
from mtrl.text import contains_phrase
from mtrl.types import Message, Passage, Task

_QUESTION = ("question", "query", "questions")
_ANSWERS = ("golden_answers", "answers", "answer", "gold_answers", "gold_answer", "ground_truth")
_ID, _CHAT = ("id", "questionid", "question_id"), ("messages", "prompt")
_OF_PASSAGES = (
    *("context", "passage", "paragraphs", "supporting_facts", "question_decomposition"),
    *("metadata", "entitypages", "searchresults", "entity_pages", "search_results"),
)
_MAX_QUESTION_CHARS, _MAX_CHAT_CHARS = 100_000, 1_000_000
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^a-z0-9])|(?<=[。！？])")
_NO_ANSWER = "<unk>"  # TriviaQA's test sets hide theirs
NOT_PART_OF_A_TASK = ("system", "system_prompt", "tools", "choices", "options", "image", "images")


@dataclass(frozen=True)
class Questions:
    tasks: tuple[Task, ...]
    passages: tuple[Passage, ...]
    """Those that the file itself holds, pooled, each once."""


@dataclass(frozen=True)
class Reading:
    """What an environment wants of its records."""

    needs_answers: bool = True
    is_for_search: bool = True
    """Passages are then the corpus, and need not be kept a second time in `info`."""
    opening_chats: bool = False
    unused: tuple[str, ...] = NOT_PART_OF_A_TASK


def questions_of(source: Source, reading: Reading = Reading()) -> Questions:
    """The copies of an environment share them."""
    return _remembered(source, reading, fingerprint(source))


@cached_with_warnings
def _remembered(source: Source, reading: Reading, version: str) -> Questions:
    return read_questions(source, reading)


def read_questions(source: Source, reading: Reading = Reading()) -> Questions:
    tasks: list[Task] = []
    passages: dict[Passage, None] = {}
    unanswerable = 0

    def task_of(record: Record, _: int) -> Task | None:
        context, evidence = list[Passage](), list[Passage]()
        with nullcontext() if reading.is_for_search else suppress(BadRow):
            context, evidence = passages_of(record)
        passages.update(dict.fromkeys(context))
        if reading.needs_answers and _is_unanswerable(record):
            return None
        messages = _opening_chat(record) if reading.opening_chats else ()
        question = "" if messages and not record.get(*_QUESTION) else _question(record)
        answers = _answers(record, reading.needs_answers)
        if len(context) == 1 and not evidence:
            evidence = _sentence_with_answer(record, context[0], answers)
        name = record.text(*_ID) or str(len(tasks))
        kind = record.get("kind") if reading.opening_chats else None
        kind = kind if isinstance(kind, str) else _kind(record, name)
        info = _info(record, reading, bool(messages), bool(answers))
        return Task(name, question, answers, tuple(evidence), kind, info=info, messages=messages)

    columns = "question and answer columns" if reading.needs_answers else "a question column"
    records = flattened(read_records(source, partial(_is_header, reading.needs_answers), columns))
    records = tasks_in(source, records, reading.needs_answers, reading.opening_chats)
    for task in usable(source, records, task_of, reading.unused):
        tasks += [task] if task else []
        unanswerable += not task
    if not tasks:
        raise UsageError(f"{source}: holds no questions{' with answers' * reading.needs_answers}")
    if unanswerable:
        warn_once(f"Warning: {source}: left out {unanswerable:,} questions marked unanswerable.")
    return Questions(tuple(tasks), tuple(passages))


def flattened(records: Iterator[Record]) -> Iterator[Record]:
    """Turn SQuAD's articles into one record per question; pass other records through."""
    for record in records:
        try:
            yield from _questions_in(record)
        except BadRow as problem:
            yield Record(record.where, problem)


def _questions_in(record: Record) -> Iterator[Record]:
    paragraphs = record.children("paragraphs") if record.get(*_QUESTION) is None else []
    if not paragraphs:
        yield record
    for paragraph in paragraphs:
        shared = {"title": record.get("title"), "context": paragraph.get("context")}
        for entry in paragraph.children("qas"):
            is_object = isinstance(entry.value, Mapping)
            yield Record(entry.where, {**entry.value, **shared}) if is_object else entry


def passages_of(record: Record) -> tuple[list[Passage], list[Passage]]:
    """The passages of a question's record, and the evidence that it marks in them."""
    metadata = record.get("metadata")
    if record.get("context", "paragraphs") is None and isinstance(metadata, Mapping):
        record = Record(record.where, metadata)  # FlashRAG keeps the original fields here
    context = record.get("context", "passage")
    if isinstance(context, str):
        title = record.text("title").replace("_", " ")
        return [Passage(title, record.as_text(context, "context"))], []
    if context is not None:
        return _hotpot(record)
    paragraphs = record.children("paragraphs")
    supports = [step.get("support_paragraph") for step in record.children("question_decomposition")]
    paragraphs = paragraphs or [Record(record.where, support) for support in supports if support]
    passages = [Passage(p.text("title"), p.text("paragraph_text", "text")) for p in paragraphs]
    return passages, list(compress(passages, (p.get("is_supporting") for p in paragraphs)))


def _hotpot(record: Record) -> tuple[list[Passage], list[Passage]]:
    pages: list[tuple[str, list[str]]] = []
    for page in record.children("context"):
        if isinstance(page.value, str):
            pages.append(("", [page.as_text(page.value, "context")]))
            continue
        title, body = _titled(page, "sentences", "content", "text")
        sentences = body if isinstance(body, list) else [body]
        pages.append((title, [page.as_text(sentence, "a sentence") for sentence in sentences]))

    sentences_of = dict(pages)
    supporting: dict[str, Passage] = {}  # a page counts once, by its first supporting sentence
    for fact in record.children("supporting_facts"):
        title, index = _titled(fact, "sent_id")
        sentences = sentences_of.get(title, [])
        in_range = isinstance(index, int) and 0 <= index < len(sentences)
        if text := (sentences[index] if in_range else "") or " ".join(sentences):
            supporting.setdefault(title, Passage(title, text))
    passages = [Passage(title, " ".join(filter(None, sentences))) for title, sentences in pages]
    return passages, list(supporting.values())


def _titled(record: Record, *names: str) -> tuple[str, Any]:
    """A title and a value, from a pair or from an object with one of these fields."""
    if isinstance(record.value, list) and len(record.value) == 2:
        return record.as_text(record.value[0], "title"), record.value[1]
    return record.text("title"), record.get(*names)


def _is_header(needs_answers: bool, names: list[str]) -> bool:
    has_answers = not needs_answers or any(name in names for name in _ANSWERS)
    return has_answers and any(name in names for name in (*_QUESTION, "prompt"))


def _info(record: Record, reading: Reading, has_a_chat: bool, has_answers: bool) -> dict[str, Any]:
    """A field that is itself called info, as in verifiers' datasets, is unpacked."""
    used = [_ID, (*_QUESTION, "prompt"), _ANSWERS * has_answers, _CHAT * has_a_chat]
    used += [(name,) for name in _OF_PASSAGES if reading.is_for_search]
    info = record.other_fields(*used)
    return info.pop("info") | info if isinstance(info.get("info"), dict) else info


def _opening_chat(record: Record) -> tuple[Message, ...]:
    """A prompt of one message is a question."""
    name = "messages" if record.get("messages") else "prompt"
    if not isinstance(chat := record.get(name), list) or (name == "prompt" and len(chat) == 1):
        return ()
    messages = []
    for message in record.children(name):
        try:
            messages += read_message(message.value)
        except BadMessage as problem:
            raise message.error(str(problem)) from None
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        raise record.error(f"{name} must end with the message that the model is to answer")
    if not messages[-1]["content"].strip() and messages[-1]["role"] == "user":
        raise record.error(f"the last of its {name} is empty")
    if sum(len(message["content"]) for message in messages) > _MAX_CHAT_CHARS:
        raise record.error(f"{name} is longer than {_MAX_CHAT_CHARS:,} characters")
    return tuple(messages)


def _is_unanswerable(record: Record) -> bool:
    answers = record.get("answers")
    no_spans = isinstance(answers, Mapping) and answers.get("text") == []  # SQuAD 2 on the hub
    return no_spans or record.get("is_impossible") is True or record.get("answerable") is False


def _question(record: Record) -> str:
    question = record.text(*_QUESTION)
    if not question and isinstance(record.get("prompt"), list):  # Search-R1 wraps it in a prompt
        prompt = " ".join(message.text("content") for message in record.children("prompt"))
        question = prompt.rpartition("Question:")[2].strip()
    elif not question:
        question = record.text("prompt")
    if not question:
        raise record.error(f"no question; the fields are {_fields(record)}")
    if len(question) > _MAX_QUESTION_CHARS:
        raise record.error(f"the question is longer than {_MAX_QUESTION_CHARS:,} characters")
    return question


def _answers(record: Record, are_needed: bool) -> tuple[str, ...]:
    given = [record.get(*_ANSWERS, "reward_model"), record.get("answer_aliases", "aliases")]
    given += [given[0].typed] if isinstance(given[0], DecimalComma) else []
    answers = tuple(dict.fromkeys(record.as_texts(given, "answer")))
    if are_needed and not answers:
        raise record.error(f"no answer; the fields are {_fields(record)}")
    if answers == (_NO_ANSWER,):
        raise record.error(f"its answer is withheld, as {_NO_ANSWER}")
    return answers


def _sentence_with_answer(
    record: Record, passage: Passage, answers: tuple[str, ...]
) -> list[Passage]:
    """The sentence at SQuAD's `answer_start`, or else the first that holds an answer."""
    spans = record.get("answers")
    first = spans[0] if isinstance(spans, list) and spans else spans
    start = first.get("answer_start") if isinstance(first, Mapping) else None
    start = start[0] if isinstance(start, list) and start else start
    end, holding = 0, []
    for sentence in _SENTENCE_END.split(passage.text):
        end = passage.text.find(sentence, end) + len(sentence)
        if any(contains_phrase(sentence, answer) for answer in answers):
            holding.append((isinstance(start, int) and end <= start, sentence))
    if not holding:
        return [passage]
    return [Passage(passage.title, min(holding, key=lambda found: found[0])[1])]


def _kind(record: Record, name: str) -> str:
    if hops := re.match(r"(\d)hop", name):  # MuSiQue
        return f"{hops[1]}-hop"
    kind = record.get("type")
    return kind if isinstance(kind, str) else ""


def _fields(record: Record) -> str:
    return ", ".join(repr(key) for key in list(record.value)[:12]) or "(none)"
