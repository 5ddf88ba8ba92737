"""A change of notation is always accepted, and a change of meaning never is."""

from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtrl.rewards import exact_match, f1, math_equal, squad_exact_match
from mtrl.text import question_key

digits = st.integers(1, 10**9).filter(lambda n: n % 10)
numbers = st.builds(lambda n, point: Decimal(n).scaleb(-point), digits, st.integers(0, 4))
signed = st.builds(lambda number, sign: sign * number, numbers, st.sampled_from([1, -1]))
UNITS = [("m", "meters"), ("cm", "centimetres"), ("kg", "kilograms"), ("s", "seconds")]
UNITS += [("ft", "feet"), ("h", "hours"), ("mW",), ("MW",), ("apples",), ("pears",)]


def boxed(answer, gold):
    return math_equal(rf"\boxed{{{answer}}}", gold)


def spellings(number):
    plain = f"{number:f}"
    padded = plain + ("0" if "." in plain else ".0")
    return [plain, f"{number:,f}", padded, plain.replace("-", "−"), f"{number:e}", f"**{plain}**"]


def other_numbers(number):
    return [
        -number,
        number * 10,
        number / 10,
        number + Decimal(1).scaleb(number.as_tuple().exponent),
    ]


@pytest.mark.parametrize("equal", [exact_match, boxed])
@given(number=signed, data=st.data())
def test_a_number_is_its_value(equal, number, data):
    gold = data.draw(st.sampled_from(spellings(number)))
    assert all(equal(own, gold) for own in spellings(number))
    assert not any(equal(own, gold) for other in other_numbers(number) for own in spellings(other))


@given(number=signed, frame=st.sampled_from(["{} kg", "about {} people", "${}", "({})", "{}%"]))
def test_a_number_among_words_is_its_value(number, frame):
    gold = frame.format(f"{number:f}")
    assert all(exact_match(frame.format(own), gold) for own in spellings(number)[:4])
    assert not any(exact_match(frame.format(f"{n:f}"), gold) for n in other_numbers(number))


@given(number=signed, units=st.permutations(UNITS))
def test_a_changed_unit_is_never_accepted(number, units):
    own, other = ([rf"{number:f} \text{{ {name}}}" for name in unit] for unit in units[:2])
    assert (boxed(own[-1], own[0]), boxed(own[0], f"{number:f}")) == (True, True)
    assert not boxed(other[-1], own[0])
    assert not exact_match(f"{number} {units[0][-1]}", f"{number} km")


@settings(max_examples=8)
@given(st.permutations("chmstuvxyRr"), st.integers(2, 9), st.integers(2, 9))
def test_a_dropped_or_changed_variable_is_never_accepted(letters, a, b):
    x, y, z = letters[:3]
    gold = f"{a}{x}+{b}{y}"
    assert boxed(rf"{b} \cdot {y} + {x} \times {a}", gold)
    wrong = f"{a}{x}+{b}", f"{a}{x}+{b}{z}", f"{a}{x}-{b}{y}", f"{a + b}{x}"
    assert not any(boxed(own, gold) or boxed(gold, own) for own in wrong)


@settings(max_examples=25)
@given(st.integers(1, 99), st.fractions(0, 1, max_denominator=9).filter(lambda f: 0 < f < 1))
def test_a_mixed_number_is_a_sum(whole, part):
    for equal in (exact_match, boxed):
        assert equal(f"{whole} {part}", str(whole + part))
        assert equal(f"-{whole} {part}", str(-whole - part))
        assert not equal(f"{whole} {part}", f"{whole}{part}")


@pytest.mark.parametrize(
    "hedge",
    [
        *(r"7 \text{ or maybe 8 or 9}", r"7 \text{ or eight}", r"7 \text{ or more}", "7 or 8"),
        *(
            r"7 \text{ (or 8)}",
            r"7 \quad 8",
            r"7 \\ 8",
            "7; 8",
            "7 = 8",
            "8 = 7",
            "7|8",
            r"7 \to 8",
        ),
        *(r"\text{not } 7", r"\text{at most } 7", r"7 \text{ is wrong}", r"7 \text{ dozen}"),
        *(r"7 \text{ and a half}", r"7 \text{ squared}", r"7 \text{ cm} \text{ or } 8 \text{ cm}"),
    ],
)
def test_a_hedge_is_never_accepted(hedge):
    assert not any(boxed(hedge, gold) for gold in ("7", "8", "78", "56"))


@pytest.mark.parametrize(
    ("answer", "gold", "is_right"),
    [
        ("101_2", "101_3", False),
        ("101_{2}", "101_2", True),
        ("101_2", "1012", False),
        (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}", False),
        ("4:30 PM", r"\text{4:30 p.m.}", True),
        ("4:30", r"4:30 \text{ p.m.}", False),
        (r"5 \text{ cm}^2", r"5 \text{ cm}", False),
        (r"5 \text{ square cm}", r"5 \text{ cm}^2", True),
        (r"5 \text{ m/s}", r"5 \text{ km/h}", False),
        (r"5 \text{ miles per hour}", "5 mph", True),
        ("5 cm", "5 km", False),
        (r"30^\circ", r"30 \text{ radians}", False),
        (r"30^\circ \text{C}", "30°F", False),
        (r"30 \text{ degrees}", r"30^{\circ}", True),
        ("€5", r"\$5", False),
        (r"5\%", r"5 \text{ cm}", False),
        (r"2 \text{ million years}", r"2000000 \text{ days}", False),
        (r"6.2 \times 10^{21}", "6.2e21", True),
        ("6.2E-3", "0.0062", True),
        ("4:30", "2:15", False),
        ("2", "2mg", False),
        ("12 000", "12000", True),
        ("3¼", "3.25", True),
        ("10²", "102", False),
        ("2**3", "23", False),
        ("3+4=7", "7", True),
        (r"\frac13 \approx 0.33", "1/3", True),
        ("y=3", "x=3", False),
        ("-4.9", "-4.9t", False),
        ("(b)", r"\text{(B)}", True),
    ],
)
def test_units_bases_and_notations(answer, gold, is_right):
    assert boxed(answer, gold) is is_right


@pytest.mark.parametrize(
    "line",
    ["Answer: **58**", "**Final Answer:** 58", "**Answer: 58**", "### Answer: `58`", "**58**"],
)
def test_markdown_is_no_part_of_an_answer(line):
    assert (math_equal(line, "58"), math_equal(line, "59")) == (True, False)


@pytest.mark.parametrize(
    "pair",
    [
        *("C++|C#", "C|C#", "A+|A-", "O-|O", "Vitamin A|Vitamin", "$5|€5", "5%|5", "5!|5", "<5|>5"),
        *("1/2|12", "50/50|1", "3:30|330", "1.2.3|12.3", "10²|102", "007|7", "m/s|ms", "x|-x"),
        *("a != b|a = b", "(2+3)*4|2+3*4", "5'|5\"", "1990-91|199091", "2,5|25", "v1.10|v1.1"),
    ],
)
def test_exact_match_keeps_symbols_that_carry_meaning(pair):
    first, second = pair.split("|")
    assert not exact_match(first, second) and not exact_match(second, first)


@pytest.mark.parametrize(
    "pair",
    [
        *("1/2|0.5", "1½|1.5", ".5|0.50", "+5|5.", "5kg|5 kg", "B-52|B52", "1990–91|1990 - 91"),
        *('"5"|5', "**Oslo**|oslo", "the 1990's|1990s", "July 20, 1969|july 20 1969", "50 %|50%"),
    ],
)
def test_exact_match_passes_over_notation(pair):
    assert exact_match(*pair.split("|"))


def test_f1_pays_nothing_for_the_wrong_sign():
    assert (f1("5", "-5"), f1("-5 degrees", "-5.0")) == (0, pytest.approx(2 / 3))


def test_squads_rule_and_the_split_into_train_and_test_stay_as_they_were():
    assert (squad_exact_match("5", "-5"), squad_exact_match("4", "4.0")) == (True, False)
    assert question_key("What is -1.5 + C#?") == question_key("what is 15 c")
