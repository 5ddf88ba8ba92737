"""Comparing two answers with math-verify and SymPy, in a process that `checker` can end.

math-verify is lenient in ways that a policy would learn: it rounds numbers, reads a part of what
it cannot read whole, takes a list for its last equation, and drops whatever looks like a unit. So
lists, numbers and units are settled here.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from mtrl.rewards.math import notation
from mtrl.rewards.math.notation import Item, items, members, plain_number
from mtrl.rewards.math.units import units_agree, without_unit

_DIGITS = 60
_PERCENT = r"\%"
_WORDS = re.compile(r"[A-Za-z]{3,}(?: [A-Za-z]+)*")
_TIME = re.compile(r"[0-2]?\d:[0-5]\d")
_CHOICE = re.compile(r"\(?([A-Ea-e])\)?")
_SIDE_BY_SIDE = re.compile(r"(?<![\w\\^_])\d[\d.]* \d|\d ?\\\\(?!.*\\end)")
_MAX_MEMORY_BYTES = 2 << 30


def equal(answer: str, gold: str) -> bool:
    """Both have been through `tidy`."""
    with suppress(Exception):  # SymPy fails in any way on text that is not quite math
        return _same_list(answer, gold)
    return False


def _same_list(answer: str, gold: str) -> bool:
    answer = notation.in_the_variable_of(gold, answer)
    answers, golds = items(answer), items(gold)
    if len(answers) == len(golds) > 1:
        return _pair_up(answers, golds)
    if len(answers) == len(golds) == 1 and _same_item(answers[0], golds[0]):
        return True
    if len(answers) != len(golds) and r"\pm" not in answer + gold:
        return False
    return _same(answer, gold)


def _pair_up(answers: Sequence[Item], golds: Sequence[Item]) -> bool:
    left = list(answers)
    for gold in golds:
        if (match := next((item for item in left if _same_item(item, gold)), None)) is None:
            return False
        left.remove(match)
    return True


def _same_item(answer: Item, gold: Item) -> bool:
    clash = answer.label and gold.label and answer.label != gold.label
    return not clash and _same(answer.value, gold.value)


def _same(answer: str, gold: str) -> bool:
    if _SIDE_BY_SIDE.search(answer) and answer != gold:  # the parser would join or multiply them
        return False
    if answer.replace(" ", "") == gold.replace(" ", ""):
        return bool(answer)
    if _WORDS.fullmatch(answer) and _WORDS.fullmatch(gold):  # not a product of letters
        return answer.casefold() == gold.casefold()
    if (chosen := _CHOICE.fullmatch(answer)) and (right := _CHOICE.fullmatch(gold)):
        return chosen[1].lower() == right[1].lower()
    (answer, our_unit), (gold, their_unit) = without_unit(answer), without_unit(gold)
    if our_unit or their_unit:
        our_unit = our_unit or "%" * answer.endswith(_PERCENT)
        their_unit = their_unit or "%" * gold.endswith(_PERCENT)
        return units_agree(our_unit, their_unit) and _same(answer, gold)
    if _TIME.fullmatch(answer) and _TIME.fullmatch(gold):  # as ratios, 4:30 would be 2:15
        return answer.lstrip("0") == gold.lstrip("0")
    if (answers := members(answer)) and (golds := members(gold)):
        alike = (answer[0], answer[-1], len(answers)) == (gold[0], gold[-1], len(golds))
        return alike and all(map(_same_item, answers, golds))
    if answer.endswith(_PERCENT) or gold.endswith(_PERCENT):
        return _same_percentage(answer, gold)
    ours, theirs = map(_read, notation.cases_apart(answer, gold))
    if _is_number(theirs) and len(sides := answer.partition(r"\approx")[0].split("=")) > 1:
        numbers = [side.strip() for side in sides if _is_number(_read(side.strip()))]
        return bool(numbers) and all(_same(number, gold) for number in numbers)
    if _is_number(theirs) and (exact := answer.partition(r"\approx")[0].strip()) != answer:
        return _is_number(_read(exact)) and _same(exact, gold)
    if ours is None or theirs is None:
        return False
    if _is_number(ours) and _is_number(theirs):
        return _same_number(ours, theirs) or _rounds_to(ours, answer, gold)
    return bool(verify(theirs, ours, allow_set_relation_comp=True, timeout_seconds=None))


def _same_percentage(answer: str, gold: str) -> bool:
    """With the sign on one side only, 35% is both 0.35 and 35: the question may hold the unit."""
    bare = [text.removesuffix(_PERCENT).strip() for text in (answer, gold)]
    if _same(*bare):
        return True
    if answer.endswith(_PERCENT):
        return not gold.endswith(_PERCENT) and _same(rf"\frac{{{bare[0]}}}{{100}}", gold)
    return _same(rf"100 \cdot ({answer})", bare[1])


def _same_number(ours: Any, theirs: Any) -> bool:
    if ours.is_Rational and theirs.is_Rational:
        return bool(ours == theirs)
    ours, theirs = ours.evalf(_DIGITS), theirs.evalf(_DIGITS)
    if not (ours.is_finite and theirs.is_finite):
        return ours == theirs and ours in (sympy.oo, -sympy.oo)
    return bool(abs(ours - theirs) <= abs(theirs) * sympy.Rational(1, 10 ** (_DIGITS - 10)))


def _rounds_to(ours: Any, answer: str, gold: str) -> bool:
    """A gold such as 30.52 may be the rounding of an exact answer such as 1587/52."""
    decimals, value = gold.partition(".")[2], plain_number(gold)
    if value is None or "." in answer or not decimals.isdigit() or not ours.is_real:
        return False
    precise = len(decimals.rstrip("0")) >= 2 and abs(value) * 10 ** len(decimals) >= 100
    return precise and bool(abs(ours - sympy.Rational(value)) * 10 ** len(decimals) < 0.5)


def _is_number(parsed: Any) -> bool:
    return isinstance(parsed, sympy.Expr) and not parsed.is_Matrix and bool(parsed.is_number)


@lru_cache(maxsize=4096)
def _read(text: str) -> Any:
    if (number := plain_number(text)) is not None:
        return sympy.Rational(number)
    box = LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)
    box = replace(box, normalization_config=replace(box.normalization_config, units=False))
    found = parse(rf"\boxed{{{text}}}", [box], "no_fallback", "first_match", None)
    if not found or not isinstance(found[0], sympy.Expr):
        return found[0] if found else None
    exact = found[0].xreplace({f: sympy.Rational(str(f)) for f in found[0].atoms(sympy.Float)})
    return exact.doit() if _is_number(exact) else found[0]


if __name__ == "__main__":
    with suppress(ImportError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    logging.disable()
    _same_list(r"\sqrt{4}x", "2x")  # the parser's first use is slow
