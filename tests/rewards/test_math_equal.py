from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.math_checker import mistakes, samples
from mtrl.rewards import math_equal
from mtrl.rewards.math import checker
from mtrl.rewards.math.notation import final_answer, items, members, tidy

SAME = [
    (r"\frac{2}{1+\frac{1}{3}}", "1.5"),
    (r"2\frac14", r"\dfrac{9}{4}"),
    (r"\$1,250.50", "1250.5"),
    (r"2 \text{ billion}", r"2 \times 10^9"),
    (r"12 \text{ km}", "12"),
    (r"40\%", r"\frac25"),
    ("−3", "x = -3"),
    (r"\sqrt{18}", r"3\sqrt2"),
    ("(x+1)^2", "x^2+2x+1"),
    (r"1 \pm \sqrt{3}", r"1+\sqrt{3}, 1-\sqrt{3}"),
    (r"b=4 \text{ and } a=1", "1, 4"),
    (r"\begin{pmatrix} 1 \\ \frac12 \end{pmatrix}", "(1, 0.5)"),
    (r"\{t \mid 0 < t < 2\}", "(0, 2)"),
    (r"g(t) = \tan t", r"g(x) = \tan x"),
    (r"\frac{22}{7}", "3.14"),
    (r"\text{even}", "Even"),
]
DIFFERENT = [
    (r"5\sqrt{2}", "5"),
    ("10^{-50}", "0"),
    (r"(10^{-50}, 1)", "(0, 1)"),
    (r"\pm 3", "3"),
    (r"2 \text{ billion}", "2"),
    (r"0.4\%", r"40\%"),
    ("3.14", r"\frac{22}{7}"),
    (r"\frac{1}{3}", "0.3"),
    ("(1, 2)", "(2, 1)"),
    ("[1, 2]", "[1, 2)"),
    (r"1 \text{ or } 2", "2"),
    ("1, 1", "1, 2"),
    ("x=1, y=2", "x=2, y=1"),
    ("x=1, x=2", "2"),
    (r"\text{stop}", r"\text{post}"),
    ("", ""),
    ("1" * 2000, "1" * 2000),
]


@pytest.mark.parametrize(("answer", "gold"), SAME + DIFFERENT, ids=lambda text: text[:30])
def test_an_answer_in_a_box(answer, gold):
    assert math_equal(rf"So $\boxed{{{answer}}}$.", gold) == ((answer, gold) in SAME)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"\boxed{1}, no: \boxed{\{2\}}. Check: 3", r"\{2\}"),
        (r"\boxed{1}, no: \boxed{\frac{2}{", ""),
        (r"$\boxed 7$", "7"),
        ("6 * 7\n#### 42\n", "42"),
        ("#### Steps\nThere are 42", ""),
        (r" \frac{1}{2} ", r"\frac{1}{2}"),
        ("It is 42", ""),
    ],
)
def test_only_a_marked_answer_counts(response, answer):
    assert final_answer(response) == answer


def test_a_gold_may_be_a_number_or_a_solution():
    assert all(math_equal(r"\boxed{0.00001}", gold) for gold in (1e-5, r"So \boxed{10^{-5}}."))
    assert math_equal(r"\boxed{100}", 100)


@given(st.fractions(max_denominator=50), st.fractions(max_denominator=50), st.integers(1, 9))
def test_fractions_are_compared_exactly(ours, gold, factor):
    response = rf"\boxed{{\frac{{{ours.numerator * factor}}}{{{ours.denominator * factor}}}}}"
    for other in (ours, gold, ours + Fraction(1, 10**30)):
        assert math_equal(response, str(other)) == (other == ours)


@given(st.lists(st.sampled_from([*r"\{}()[],=$%.1x ", r"\boxed{", r"\text{", "٣", " and "])))
def test_reading_any_text_raises_nothing(pieces):
    tidied = tidy(final_answer("".join(pieces)))
    assert all(len(item.value) <= len(tidied) for item in items(tidied) + (members(tidied) or []))


def test_a_tower_is_wrong_from_any_thread_and_the_next_check_works(monkeypatch):
    monkeypatch.setattr(checker, "SECONDS", 0.3)
    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(math_equal, r"\boxed{8^{8^{8^{8}}}}", "1").result(timeout=120)
    monkeypatch.undo()
    assert math_equal(r"\boxed{2^{3^{2}}}", "512")


def test_public_samples(data):
    by_name = samples(data)
    for name in ("GSM8K references", "GSM8K model solutions"):
        assert mistakes(math_equal, by_name[name][::3]) == []
    # The one "wrong" answer that it accepts is 5, for x=5.
    assert {gold for _, gold, _ in mistakes(math_equal, by_name["MATH references"][::3])} <= {"x=5"}
