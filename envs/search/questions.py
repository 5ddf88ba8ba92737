"""Question files: SQuAD, HotpotQA, 2WikiMultihopQA, MuSiQue, TriviaQA, FlashRAG, Search-R1, tables.

The layout is recognised record by record, from its fields.
"""

import ast
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mtrl.errors import UsageError
from mtrl.files.records import Record, read_records
from mtrl.text import contains_phrase
from mtrl.types import Passage, Task

_log = logging.getLogger("mtrl")
_QUESTION = ("question", "query", "questions")
_ANSWERS = ("golden_answers", "answers", "answer", "gold_answers", "gold_answer", "ground_truth")
_MAX_QUESTION_CHARS = 100_000
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^a-z0-9])|(?<=[。！？])")
_QUOTED_LIST = re.compile(r"""\[\s*["'].*["']\s*,?\s*\]""", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


@dataclass(frozen=True)
class Questions:
    tasks: tuple[Task, ...]
    passages: tuple[Passage, ...]
    """Those that the file itself holds, pooled, each once."""


def read_questions(source: str) -> Questions:
    tasks: list[Task] = []
    passages: dict[Passage, None] = {}
    unanswerable = 0
    for record in flattened(read_records(source, _is_header, "question and answer columns")):
        own, evidence = passages_of(record)
        passages.update(dict.fromkeys(own))
        if _is_unanswerable(record):
            unanswerable += 1
            continue
        question, answers = _question(record), _answers(record)
        if len(own) == 1 and not evidence:
            evidence = _sentence_with_answer(record, own[0], answers)
        name = record.text("id", "questionid", "question_id") or str(len(tasks))
        tasks.append(Task(name, question, answers, tuple(evidence), _kind(record, name)))
    if not tasks:
        raise UsageError(f"{source}: holds no questions with answers")
    if unanswerable:
        _log.info("%s: left out %d questions marked unanswerable.", source, unanswerable)
    return Questions(tuple(tasks), tuple(passages))


def flattened(records: Iterator[Record]) -> Iterator[Record]:
    """Turn SQuAD's articles into one record per question; pass other records through."""
    for record in records:
        paragraphs = record.children("paragraphs") if record.get(*_QUESTION) is None else []
        if not paragraphs:
            yield record
        for paragraph in paragraphs:
            shared = {"title": record.get("title"), "context": paragraph.get("context")}
            for entry in paragraph.children("qas"):
                entry.get("question")  # refuses an entry that is not an object
                yield Record(entry.where, {**entry.value, **shared})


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
    if supports := [step.get("support_paragraph") for step in _decomposition(record)]:
        paragraphs = paragraphs or [Record(record.where, s) for s in supports if s]
    own = [Passage(p.text("title"), p.text("paragraph_text", "text")) for p in paragraphs]
    return own, [o for o, p in zip(own, paragraphs, strict=True) if p.get("is_supporting")]


def _decomposition(record: Record) -> list[Record]:
    return record.children("question_decomposition")


def _hotpot(record: Record) -> tuple[list[Passage], list[Passage]]:
    pages: list[tuple[str, list[str]]] = []
    for page in record.children("context"):
        if isinstance(page.value, str):
            pages.append(("", [page.as_text(page.value, "context")]))
            continue
        title, body = _pair(page, ("title",), ("sentences", "content", "text"))
        sentences = body if isinstance(body, list) else [body]
        pages.append((title, [page.as_text(sentence, "a sentence") for sentence in sentences]))

    sentences_of = dict(pages)
    supporting: dict[str, Passage] = {}  # a page counts once, by its first supporting sentence
    for fact in record.children("supporting_facts"):
        title, index = _pair(fact, ("title",), ("sent_id",))
        sentences = sentences_of.get(title, [])
        in_range = isinstance(index, int) and 0 <= index < len(sentences)
        if text := (sentences[index] if in_range else "") or " ".join(sentences):
            supporting.setdefault(title, Passage(title, text))
    own = [Passage(title, " ".join(filter(None, sentences))) for title, sentences in pages]
    return own, list(supporting.values())


def _pair(record: Record, first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, Any]:
    if isinstance(record.value, list) and len(record.value) == 2:
        return record.as_text(record.value[0], first[0]), record.value[1]
    return record.text(*first), record.get(*second)


def _is_header(names: list[str]) -> bool:
    return any(name in names for name in _QUESTION) and any(name in names for name in _ANSWERS)


def _is_unanswerable(record: Record) -> bool:
    answers = record.get("answers")
    no_spans = isinstance(answers, Mapping) and answers.get("text") == []  # SQuAD 2 on the hub
    return no_spans or record.get("is_impossible") is True or record.get("answerable") is False


def _question(record: Record) -> str:
    question = record.text(*_QUESTION)
    if not question and isinstance(record.get("prompt"), list):  # Search-R1 wraps it in a prompt
        prompt = " ".join(message.text("content") for message in record.children("prompt"))
        question = prompt.rpartition("Question:")[2].strip()
    if not question:
        raise record.error(f"no question; the fields are {_fields(record)}")
    if len(question) > _MAX_QUESTION_CHARS:
        raise record.error(f"the question is longer than {_MAX_QUESTION_CHARS:,} characters")
    return question


def _answers(record: Record) -> tuple[str, ...]:
    given = [record.get(*_ANSWERS, "reward_model"), record.get("answer_aliases", "aliases")]
    answers = tuple(dict.fromkeys(filter(None, _aliases(record, given))))
    if not answers:
        raise record.error(f"no answer; the fields are {_fields(record)}")
    return answers


def _aliases(record: Record, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        inner = Record(record.where, value)
        value = [inner.get("text", "value", "target", "ground_truth"), inner.get("aliases")]
    elif isinstance(value, str) and _QUOTED_LIST.fullmatch(value.strip()):
        value = _list_in_cell(record, value)
    if isinstance(value, list):
        for item in value:
            yield from _aliases(record, item)
    else:
        yield record.as_text(value, "answer")


def _list_in_cell(record: Record, cell: str) -> Any:
    """A list as JSON, Python or NumPy prints it. NumPy leaves out the commas."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        return [ast.literal_eval(item) for item in _QUOTED.findall(cell)]
    except (ValueError, SyntaxError):
        raise record.error(f"cannot read the list of answers {cell:.60}") from None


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
