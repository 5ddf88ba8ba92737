import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtrl.rewards import exact_match, f1
from mtrl.rewards.answers import gives_answer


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


SUM, CAPITAL = "What is 5 + 17?", "What is the capital of France?"
OLDER = "Which is older, Rome or Milan?"


@pytest.mark.parametrize(
    ("question", "gold", "reply"),
    [
        (SUM, "22", "22"),
        (SUM, "22", "**22**"),
        (SUM, "22", "The sum is 22."),
        (SUM, "22", "The sum of 5 and 17 is **22**."),
        (SUM, "22", "5 + 17 = 22"),
        (SUM, "22", "The result of \\(5 + 17\\) is \\(22\\). Let me know if you need more!"),
        (SUM, "22", "I add 10 to 5 and get 15. The rest makes it 22."),
        (SUM, "22", "22 is the sum."),
        (SUM, "22", "Answer: 22"),
        (SUM, "22", "It's 22."),
        ("", "22", "The sum is 22."),
        ("What is 0 + 17?", "17", "The sum of 0 and 17 is 17."),
        ("What is 17 + 17?", "34", "17 + 17 equals 34."),
        ("What does it cost?", "1500", "It costs $1,500.00 in all."),
        ("How many apples are left?", "3", "3 apples"),
        (CAPITAL, "Paris", "The capital of France is Paris."),
        (CAPITAL, "Paris", "Paris is the capital of France."),
        (CAPITAL, "Paris", "The capital of France is Paris. It lies on the Seine."),
        (CAPITAL, "Paris", "That would be **Paris**, which lies on the Seine."),
        (CAPITAL, "Paris", "Lyon is large, but the answer is Paris."),
        (CAPITAL, "Paris", "The capital of France is:\n\nParis"),
        ("Where is it?", "Paris, Texas", "It is in Paris, Texas."),
        ("Who wrote it?", "J. K. Rowling", "It was written by J. K. Rowling."),
        ("Who owns Paris Motors?", "Bank of Paris", "Paris Motors is owned by the Bank of Paris."),
        (OLDER, "Rome", "Rome is older than Milan."),
        (OLDER, "Rome", "The older one is Rome."),
        ("Is it red?", "yes", "Yes, it is red."),
    ],
)
def test_a_sentence_gives_its_answer(question, gold, reply):
    assert gives_answer(reply, gold, question)


@pytest.mark.parametrize(
    ("question", "gold", "reply"),
    [
        (SUM, "22", "The sum is 220."),
        (SUM, "22", "The sum is -22."),
        (SUM, "22", "The sum is 22.5."),
        (SUM, "22", "The sum is not 22."),
        (SUM, "22", "The sum is more than 22."),
        (SUM, "22", "The sum is 22 million."),
        (SUM, "22", "The sum is 22. No, wait: it is 23."),
        (SUM, "22", "It is 21. Or 22."),
        (SUM, "22", "22 km"),
        (SUM, "17", "The sum of 5 and 17 is 22."),
        (SUM, "17", SUM),
        (CAPITAL, "York", "The capital of France is New York."),
        (CAPITAL, "Paris", "The capital of France is not Paris."),
        (CAPITAL, "Paris", "Paris is large. The capital of France is Lyon."),
        (CAPITAL, "Niger", "The capital of France is Nigeria."),
        (OLDER, "Milan", "Rome is older than Milan."),
        (OLDER, "Milan", "It is Rome or Milan."),
        (OLDER, "Rome", OLDER),
        ("Is it red?", "yes", "Yes and no."),
        (SUM, "22", ""),
    ],
)
def test_a_sentence_that_says_something_else_does_not(question, gold, reply):
    assert not gives_answer(reply, gold, question)


@pytest.mark.parametrize("candidates", [("21", "22", "23"), ("Lyon", "Paris", "Nice")])
@pytest.mark.parametrize(
    "form",
    [
        "{}, {}, {}",
        "{} {} {}",
        "{}\n{}\n{}",
        "- {}\n- {}\n- {}",
        "It is {}, {} or {}.",
        "It is one of {}, {} and {}.",
        "It is {}/{}/{}.",
        "It is **{}**, **{}**, **{}**.",
        "It is {}. It is {}. It is {}.",
        "The answer is {}. The answer is {}. The answer is {}.",
        "The candidates are:\n{}\n{}\n{}",
    ],
)
def test_a_list_of_candidates_is_wrong_wherever_the_gold_stands(form, candidates):
    assert not any(gives_answer(form.format(*candidates), gold, "Which?") for gold in candidates)


_PIECES = [
    "Lyon",
    "Paris",
    "**Nice**",
    "21",
    "22",
    "is",
    "in",
    "The",
    "answer",
    ",",
    ".",
    ":",
    "\n",
    "=",
]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(_PIECES), max_size=12))
def test_no_reply_is_right_for_two_golds_of_one_kind(pieces):
    for golds in (("Lyon", "Paris", "Nice"), ("21", "22")):
        assert sum(gives_answer(" ".join(pieces), gold, CAPITAL) for gold in golds) <= 1


@pytest.mark.parametrize(
    ("reply", "gold", "question", "correct"),
    [
        ("Python 3.1", "Python 3.10", "", False),
        ("It came with python 3.10.", "Python 3.1", "", False),
        ("It came with python 3.10.", "Python 3.10", "", True),
        ("macOS 10.1", "macOS 10.10", "", False),
        ("3.1", "3.10", "Which version brought it?", False),
        ("It costs 2.5.", "2.50", "What does it cost?", True),
        ("about 2.5 kg", "about 2.50 kg", "", True),
        ("USD 2.5", "USD 2.50", "", True),
    ],
)
def test_a_version_keeps_its_zeros_and_an_amount_does_not(reply, gold, question, correct):
    assert gives_answer(reply, gold, question) is correct
