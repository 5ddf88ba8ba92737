import gzip
import json
from itertools import accumulate

import gymnasium as gym
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtrl import UsageError
from mtrl.envs import ChatOptions
from mtrl.envs.tasks.questions import read_questions
from mtrl.envs.tasks.splits import select_split
from mtrl.files import decoding, documents
from mtrl.types import Passage, Task

PAIRS = [("Who, then?", ("Zoë",)), ("Version?", ("3.10",)), ("Code?", ("NA",))]
CSV = 'question,answer\n"Who, then?",Zoë\nVersion?,3.10\nCode?,NA\n'
ROWS = [{"question": question, "golden_answers": list(answers)} for question, answers in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "plain.csv": CSV.encode(),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r").encode(),
    "wide.csv": CSV.encode("utf-16"),
    "unmarked.csv": CSV.encode("utf-16-le"),
    "windows.csv": CSV.encode("cp1252"),
    "titled.CSV": ("My quiz,\n\n" + CSV.replace("question,", " Question , ") + ",\n\n").encode(),
    "semicolon.csv": "sep=;\nanswer;question\nZoë;Who, then?\n3.10;Version?\nNA;Code?".encode(),
    "index.tsv": "\tquestion\tanswer\n0\tWho, then?\tZoë\n1\tVersion?\t3.10\n2\tCode?\tNA".encode(),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": JSONL.encode(),
    "lines.json": ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "number.jsonl": JSONL.replace('["3.10"]', "3.10").encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"Data": ROWS}).encode(),
    "no-suffix": JSONL.encode(),
    "indented.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "joined.jsonl": "".join(f"\ufeff{line}" for line in JSONL.splitlines(True)).encode(),
    "widest.csv": CSV.encode("utf-32"),
    "unmarked.jsonl": JSONL.encode("utf-32-be"),
    "bars.csv": "question|answer|a, b\nWho, then?|Zoë\nVersion?|3.10\nCode?|NA".encode(),
    "quoted.csv": '"answer";"question"\nZoë;"Who, then?"\n3.10;Version?\nNA;Code?'.encode(),
}


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_questions(str(path))


def pairs(questions):
    return [(task.question, task.answers) for task in questions.tasks]


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert pairs(read(tmp_path, name, SAVED[name])) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["café", "Zoë, 5 €", "“Größe” – naïve…", "São João é ótimo"])
def test_a_short_text_keeps_its_accents(tmp_path, caplog, text, encoding):
    (tmp_path / "a.txt").write_text(f"A: {text}", encoding)
    assert decoding.read_text(tmp_path / "a.txt", 100) == f"A: {text}"
    assert ("read as Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_text_that_begins_like_a_bitmap_is_still_text(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("BMW coupé\n", encoding)
    assert decoding.read_text(tmp_path / "a.txt", 100) == "BMW coupé\n"


@pytest.mark.parametrize("chunk", [1, 7, 1000])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_values_keep_their_lines_wherever_a_read_ends(tmp_path, monkeypatch, chunk, indent):
    monkeypatch.setattr(documents, "_CHUNK_CHARS", chunk)
    values = [12345, *ROWS, "a b", [1.5, None]]
    texts = [json.dumps(value, indent=indent) + "\n\n" for value in values]
    (tmp_path / "a.json").write_text("".join(texts))
    lines = accumulate((text.count("\n") for text in texts[:-1]), initial=1)
    assert list(documents.json_values(tmp_path / "a.json")) == list(zip(lines, values, strict=True))


def test_parquet_as_flashrag_and_search_r1_write_it(tmp_path):
    search_r1 = [
        {
            "prompt": [{"role": "user", "content": f"Think, then search. Question: {question}\n"}],
            "reward_model": {"ground_truth": {"target": list(answers)}, "style": "rule"},
        }
        for question, answers in PAIRS
    ]
    for rows in (ROWS, search_r1):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "q.parquet")
        assert pairs(read_questions(str(tmp_path / "q.parquet"))) == PAIRS


def test_a_hub_dataset_by_name(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    asked = []

    def load_dataset(name, config, split):
        asked.append((name, config, split))
        rows = datasets.Dataset.from_list(ROWS)
        return rows if split else datasets.DatasetDict(test=rows.select([0]), train=rows)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    assert pairs(read_questions("lab/quiz")) == pairs(read_questions("lab/quiz:en:test")) == PAIRS
    assert asked == [("lab/quiz", None, None), ("lab/quiz", "en", "test")]


@pytest.mark.parametrize("cell", ['"[""a"", ""b""]"', "\"['a', 'b']\"", "['a' 'b']"])
def test_a_list_of_answers_in_a_cell(tmp_path, cell):
    assert pairs(read(tmp_path, "q.csv", f"question,answers\nQ?,{cell}")) == [("Q?", ("a", "b"))]


def test_squad_marks_the_sentence_at_the_answers_offset(tmp_path):
    context = "Oslo is cold. The capital is Oslo. It has a port."
    qas = [
        {"id": "a", "question": "Capital?", "answers": [{"text": "Oslo", "answer_start": 29}] * 2},
        {"id": "b", "question": "Mayor?", "answers": [], "is_impossible": True},
    ]
    document = {"data": [{"title": "Old_Oslo", "paragraphs": [{"context": context, "qas": qas}]}]}
    questions = read(tmp_path, "squad.json", json.dumps(document))
    evidence = (Passage("Old Oslo", "The capital is Oslo."),)
    assert questions.tasks == (
        Task("a", "Capital?", ("Oslo",), evidence, info={"title": "Old_Oslo"}),
    )
    assert questions.passages == (Passage("Old Oslo", context),)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.jsonl", JSONL + '{"question": "cut', "line 4: not valid JSON"),
        ("q.jsonl", JSONL + '{"question": "cut\n' + JSONL, "line 4: not valid JSON"),
        ("q.json", '[\n{"question": "Q?",\n"answer": A}\n]', "line 3: not valid JSON"),
        ("q.jsonl", JSONL + '{"question": "Q?"}', "line 4: no answer"),
        ("q.jsonl", JSONL + "[1]", "line 4: expected an object"),
        ("q.jsonl", JSONL.encode() + b'{"question": "\xff"}', "line 4: not UTF-8"),
        ("q.json", '[{"asked": "Q?", "answer": "A"}]', "record 1: no question; the fields are"),
        ("q.json", "[" * 100_000, "too deep"),
        ("q.json", "", "holds no questions"),
        ("q.csv", "question,answer\nГде?,Осло".encode("cp1251"), "line 2: not UTF-8"),
        ("q.csv", "ask,reply\na,b", "no header with question and answer"),
        ("q.csv", CSV + "Who, me?,Yes", "line 5: 3 cells under 2 headings"),
        ("q.csv", CSV + '"Open,x\nmore,y', "line 5: a quote is never closed"),
        ("q.csv", "question,answer,Answer\na,b,c", "two columns are called 'answer'"),
        ("q.xls", b"PK\x03\x04rest", "save it as .xlsx, CSV"),
        ("q.parquet", b"not parquet", "cannot be read as Parquet"),
        ("q.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "ended before"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_line(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_LINE_CHARS", 50)
    with pytest.raises(UsageError, match="line 5: longer than 50"):
        read(tmp_path, "q.csv", CSV + "x" * 60)


@pytest.mark.parametrize("place", range(3))
def test_the_limit_holds_for_every_line_of_json_lines(tmp_path, monkeypatch, place):
    monkeypatch.setattr("mtrl.files.documents.MAX_LINE_CHARS", 50)
    lines = [
        '{"question": "Q?", "answer": "%s"}\n' % ("A" * (1 + 60 * (n == place))) for n in range(3)
    ]
    with pytest.raises(UsageError, match=f"line {place + 1}: longer than 50"):
        read(tmp_path, "q.jsonl", "".join(lines))
    assert read(tmp_path, "q.json", lines[place])  # a document has a limit of its own


def test_questions_without_passages_ask_for_a_corpus(tmp_path):
    (tmp_path / "q.csv").write_bytes(SAVED["plain.csv"])
    with pytest.raises(UsageError, match="--corpus"):
        gym.make("mtrl/search-qa", data=tmp_path / "q.csv")


@given(st.lists(st.integers(0, 30), min_size=2).filter(lambda n: len(set(n)) > 1), st.randoms())
def test_splits_are_disjoint_and_ignore_the_order_of_rows(numbers, random):
    tasks = [Task(str(i), f"{'Qq'[i % 2]} {n}?", ("a",)) for i, n in enumerate(numbers)]
    train, test = (
        select_split(tasks, None, ChatOptions(split=split)) for split in ("train", "test")
    )
    assert train and test and len(train) + len(test) == len(tasks)
    assert not {t.question.lower() for t in train} & {t.question.lower() for t in test}
    random.shuffle(tasks)
    assert set(select_split(tasks, None, ChatOptions(split="test"))) == set(test)
