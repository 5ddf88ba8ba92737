"""The published formats, on samples of the real datasets."""

from statistics import fmean

import gymnasium as gym
import pytest

from mtrl.envs.search.corpus import read_corpus
from mtrl.envs.tasks.questions import read_questions
from mtrl.rewards.evidence import share_held
from mtrl.rollouts.demonstrations import demonstration


@pytest.mark.parametrize(
    ("name", "count", "least_evidence"),
    [
        ("2wiki/qa_sub.json", 1, 2),
        ("2wiki/questions_and_answers.json", 80, 0),
        ("flashrag/nq_test.jsonl", 13, 0),
        ("hotpotqa/hotpot_dev_columnar.json", 80, 2),
        ("hotpotqa/hotpot_dev_distractor_v1.json", 82, 2),
        ("hotpotqa/hotpotqa_train.json", 80, 2),
        ("musique/musique_train.json", 80, 2),
        ("nq_open/NQ-open.dev.jsonl", 2888, 0),
        ("squad_v2/dev-v2.0-small.json", 233, 1),
        ("triviaqa/wikipedia-train.json", 3, 0),
        ("xquad/xquad.de.json", 949, 1),
        ("xquad/xquad.en.json", 949, 1),
        ("xquad/xquad.zh.json", 949, 1),
    ],
)
def test_questions(data, name, count, least_evidence):
    questions = read_questions(str(data / name))
    assert len(questions.tasks) == count
    assert min(len(task.evidence) for task in questions.tasks) == least_evidence
    for task in questions.tasks[:10] if least_evidence else ():
        assert share_held(task, set(questions.passages)) == 1


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("2wiki/2wikimultihopqa_corpus.json", 6119),
        ("dpr_tsv/passages.tsv", 6),
        ("flashrag/search_r1_corpus.jsonl", 10),
        ("flashrag/wiki_sample_corpus.jsonl", 1000),
        ("hotpotqa/hotpotqa_train_corpus.json", 994),
        ("musique/musique_train_corpus.json", 1890),
        ("xquad/xquad.en.json", 185),
    ],
)
def test_corpora(data, name, count):
    passages = list(read_corpus(str(data / name)))
    assert len(passages) == count
    assert all(passage.title and "\n" not in passage.title for passage in passages)


@pytest.mark.parametrize(
    ("name", "corpus", "least"),
    [
        ("xquad/xquad.en.json", None, 0.9),
        ("xquad/xquad.de.json", None, 0.85),
        ("xquad/xquad.zh.json", None, 0.9),
        ("hotpotqa/hotpotqa_train.json", "hotpotqa/hotpotqa_train_corpus.json", 0.8),
        ("musique/musique_train.json", "musique/musique_train_corpus.json", 0.5),
        ("2wiki/questions_and_answers.json", "2wiki/2wikimultihopqa_corpus.json", 0.3),
    ],
)
def test_the_experts_searches_find_the_evidence(data, name, corpus, least):
    env = gym.make("mtrl/search-qa", data=data / name, corpus=corpus and data / corpus).unwrapped
    found = []
    for task in range(0, len(env.tasks), len(env.tasks) // 60):
        demonstration(env, task)
        found.append(env.metrics()["evidence"])
    assert fmean(found) >= least
