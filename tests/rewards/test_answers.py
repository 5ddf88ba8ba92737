import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtrl.rewards import exact_match, f1


@pytest.mark.parametrize(
    ("answer", "gold", "correct"),
    [
        ("the Niger.", "Niger", True),
        ("", "Niger", False),
        (None, "Niger", False),
        ("Nigeria", "Niger", False),
        ("Niger or Chad", "Niger", False),
        ("A", "A", True),
        ("", "A", False),
        ("the", "A", False),
        (unicodedata.normalize("NFD", "Zoë"), "Zoë", True),
        ("“rock ’n’ roll”", "rock 'n' roll", True),
        ("New\u00a0York", "New York", True),
        ("北京", "南京", False),
        ("北京。", "北京", True),
    ],
)
def test_exact_match(answer, gold, correct):
    assert exact_match(answer, [gold]) is correct
    assert exact_match(answer, gold) is correct


@pytest.mark.parametrize(
    ("answer", "golds", "expected"),
    [
        ("red fox", ["quick red dog"], 0.4),
        ("red fox", ["dog", "the red fox"], 1),
        ("yes and no", ["yes"], 0),
        ("北京市", ["北京"], 0.8),
        ("", ["x"], 0),
    ],
)
def test_f1(answer, golds, expected):
    assert f1(answer, golds) == pytest.approx(expected)


@given(st.text().filter(str.strip), st.text())
def test_a_gold_matches_itself_and_f1_is_symmetric(gold, other):
    assert exact_match(gold, [other, gold])
    assert f1(gold, [gold]) == 1
    assert f1(gold, [other]) == f1(other, [gold])


def test_reference_verdicts(data):
    path = data.parent / "cases" / "qa_answers.jsonl"
    if not path.exists():
        pytest.skip("no reference verdicts beside MTRL_TEST_DATA")
    cases = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
    assert cases
    assert [c for c in cases if exact_match(c["answer"], c["gold"]) != c["correct"]] == []
