import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import play, search, total

from mtrl import EnvFailure, UsageError
from mtrl.envs.search.bm25 import BM25
from mtrl.envs.search.corpus import read_corpus
from mtrl.envs.search.sources import RemoteRetriever
from mtrl.types import Passage

OSLO, BERN = Passage("Oslo", 'A "port" in Norway.'), Passage("Bern", "It has bears.")
INDEX = BM25.in_memory([OSLO, BERN])
CORPORA = {
    "dpr.tsv": 'id\ttext\ttitle\n1\t"A ""port"" in Norway."\tOslo\n2\tIt has bears.\tBern\n',
    "raw.tsv": 'id\ttext\ttitle\n1\tA "port" in Norway.\tOslo\n2\tIt has bears.\tBern',
    "flashrag.jsonl": "\n".join(
        json.dumps({"id": "0", "contents": f'"{p.title}"\n{p.text}'}) for p in (OSLO, BERN)
    ),
    "titles.json": json.dumps({"Oslo": ['A "port"', " in Norway."], "Bern": [BERN.text]}),
}


@pytest.fixture
def questions(tmp_path):
    path = tmp_path / "questions.csv"
    path.write_text("question,answer\nWhere is Oslo?,Norway\n")
    return path


@pytest.mark.parametrize("name", CORPORA)
def test_corpus_layouts(tmp_path, name):
    (tmp_path / name).write_text(CORPORA[name])
    assert list(read_corpus(str(tmp_path / name))) == [OSLO, BERN]


def test_a_folder_of_text_files_loses_no_word(tmp_path):
    words = [f"word{n}" for n in range(1000)]
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "Long_one.md").write_text(" ".join(words))
    (tmp_path / "Oslo.txt").write_text(OSLO.text, encoding="utf-16")
    (tmp_path / "._Oslo.txt").write_bytes(b"\xff\x00")
    (tmp_path / "photo.png").write_bytes(b"\x89PNG")
    first, *rest = read_corpus(str(tmp_path))
    assert first == OSLO
    assert {passage.title for passage in rest} == {"Long one"}
    assert max(len(passage.text) for passage in rest) <= 702
    assert " ".join(passage.text for passage in rest).split() == words


def test_search_stems_folds_accents_and_reads_chinese():
    beijing = Passage("", "北京是中国的首都")
    index = BM25.in_memory([OSLO, BERN, beijing, Passage("", "南方的天气")])
    assert index.retrieve("BEAR", 5) == index.retrieve("Bérn", 5) == [BERN]
    assert index.retrieve("首都在哪里", 1) == [beijing]
    assert index.retrieve("the", 5) == []


@given(st.text('ab:"*()~^-+ ') | st.text())
def test_a_query_is_never_read_as_syntax(noise):
    assert OSLO in INDEX.retrieve(f"Norway {noise}", 2)


def test_an_index_is_built_once_and_again_when_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("MTRL_CACHE", str(tmp_path))
    reads = []

    def found():
        return BM25.cached("key", lambda: reads.append(1) or [OSLO]).retrieve("port", 1)

    assert (found(), found(), len(reads)) == ([OSLO], [OSLO], 1)
    next(tmp_path.rglob("meta.json")).write_text("{")
    assert (found(), len(reads)) == ([OSLO], 2)


def test_an_edited_corpus_is_indexed_again(tmp_path, questions):
    corpus = tmp_path / "Oslo.txt"
    for text, evidence in (("It is in Sweden.", 0), ("It is in Norway.", 0.5)):
        corpus.write_text(text)
        assert total(play([search("Oslo")], data=questions, corpus=corpus), "evidence") == evidence


def test_an_empty_corpus_is_refused(tmp_path, questions):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match="empty: holds no passages"):
        gym.make("mtrl/search-qa", data=questions, corpus=tmp_path / "empty")


@pytest.fixture
def server(no_backoff, monkeypatch):
    """A retriever that, like a dense one, returns a hit for any query."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            served.requests.append((self.path, json.loads(body)))
            self.send_response(served.statuses.pop(0) if served.statuses else 200)
            self.end_headers()
            self.wfile.write(json.dumps(served.reply).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        hit = {"document": {"id": "0", "contents": f'"Oslo"\n{OSLO.text}'}, "score": 1.0}
        served.requests, served.statuses, served.reply = [], [], {"result": [[hit]]}
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        served.shutdown()


def test_a_remote_retriever_stands_in_and_is_retried(server, questions):
    server.statuses = [503]
    infos = play([search("zzzz"), search("Oslo")], data=questions, corpus=server.url)
    assert [info["rewards"]["evidence"] for info in infos] == [0, 0.5]
    request = {"queries": ["Oslo"], "topk": 3, "return_scores": True}
    assert (len(server.requests), server.requests[-1]) == (3, ("/retrieve", request))


@pytest.mark.parametrize(
    ("statuses", "reply", "message"), [([500] * 4, {}, "HTTP 500"), ([], {"hits": []}, "format")]
)
def test_an_outage_is_a_failure_that_hides_the_password(server, statuses, reply, message):
    server.statuses, server.reply = statuses, reply
    with pytest.raises(EnvFailure, match=message) as failure:
        RemoteRetriever(server.url.replace("//", "//me:secret@")).retrieve("Oslo", 1)
    assert "secret" not in str(failure.value)
