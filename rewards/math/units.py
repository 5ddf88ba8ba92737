"""The unit after a number, such as cm, degrees, p.m. or a base. Two that differ never match."""

import re

from mtrl.rewards.math.notation import tidy

_TEXT = r"\\(?:text|textbf|textrm|mathrm|mbox|operatorname) ?\{((?:[^{}]|\{[^{}]*\})*)\}"
_POWER = r"\^ ?\{?-?\d\}?"
_DEGREE = r"\^ ?\{?\\circ\}?|\\degree"
_SPELLINGS = """
    m meter metre, cm centimeter centimetre, mm millimeter millimetre, km kilometer kilometre,
    in inch inches, ft foot feet, yd yard, mi mile, g gram, kg kilogram, mg milligram, lb pound,
    oz ounce, l L liter litre, ml mL milliliter millilitre, s sec second, min minute, h hr hour,
    yr year, deg degree, rad radian, C celsius Celsius, F fahrenheit Fahrenheit, K kelvin,
    N newton, J joule, W watt, V volt, dollar USD, euro EUR, cent, am AM, pm PM, mph, Hz, Pa, mol
"""
_SYMBOL_OF = {word: unit.split()[0] for unit in _SPELLINGS.split(",") for word in unit.split()}
_ALIASES = {"mph": "mi / h", "kph": "km / h", "per": "/", "percent": "%"}
_POWER_WORDS = {"square": "^2", "sq": "^2", "cubic": "^3"}
_NOT_A_UNIT = re.compile(
    r"\d|\b(or|and|not|no|if|unless|either|maybe|perhaps|possibly|probably|approx\w*|about|roughly"
    r"|wrong|least|most|more|less|fewer|plus|minus|half|halves|thirds?|dozens?|hundredths?|pi|sqrt"
    r"|factorial|zero|one|two|three|four|five|six|seven|eight|nine|ten)\b|^(squared|cubed|k)$",
    re.IGNORECASE,
)
_MAX_WORDS = 5
_IN_TEXT = re.compile(rf"(.*?[\d}})a-z]) ?((?:(?:{_DEGREE}|{_TEXT})(?:{_POWER}|\\cdot|[ /])*)+)")
_BARE = re.compile(rf"([^a-zA-Z]*?\d|.*?\}})( ?)((?:{_DEGREE}|{_POWER}|[a-zA-Z./ ])+)")
_BASE = re.compile(r"([-\dA-F.]*\d[\dA-F.]*)_ ?\{?(\d+)\}?")
_CURRENCY = re.compile(r"(-?)([€£¥]) ?(.*)|(.*?) ?([€£¥])")
_NAME_OF = {"€": "euro", "£": "lb", "¥": "yen"}


def without_unit(tidied: str) -> tuple[str, str]:
    """The value, and its unit in one spelling; or the text as it is, and no unit.

    A single letter is a variable unless it is set as text. Words that hedge or change the number
    are no unit either, and so they stay, and make the answer wrong.
    """
    if base := _BASE.fullmatch(tidied):
        return base[1], f"base {base[2]}"
    if money := _CURRENCY.fullmatch(tidied):
        return money[4] or money[1] + money[3], _NAME_OF[money[2] or money[5]]
    if (match := _BARE.fullmatch(tidied)) and _is_bare_unit(match[2], match[3]):
        value, unit = match[1], match[3]
    elif match := _IN_TEXT.fullmatch(tidied):
        value, unit = match[1], match[2]
    else:
        return tidied, ""
    words = _words_of(unit)
    letters = [word for word in words if word[0].isalnum()]
    if not letters or len(letters) > _MAX_WORDS or _NOT_A_UNIT.search(" ".join(letters)):
        return tidied, ""
    return value.strip(), _in_one_spelling(words)


def units_agree(ours: str, theirs: str) -> bool:
    """The question often holds the unit, so one side may leave it out. A time of day may not."""
    return ours == theirs or (not (ours and theirs) and theirs not in ("am", "pm"))


def only_one_is_in_dollars(*answers: str) -> bool:
    """While the other has another unit. Tidying drops the sign, which also marks a formula."""
    signed = [r"\$" in text or text.count("$") == 1 for text in answers]
    others = (text for text, has_sign in zip(answers, signed, strict=True) if not has_sign)
    return any(signed) and any(without_unit(tidy(t))[1] not in ("", "dollar") for t in others)


def _words_of(unit: str) -> list[str]:
    plain = re.sub(_TEXT, r" \1 ", re.sub(_DEGREE, " deg ", unit)).replace(r"\cdot", " ")
    plain = re.sub(r"\^ ", "^", re.sub(r"[{}.]", "", plain))
    return re.findall(r"\^-?\d|/|\w+", plain)


def _is_bare_unit(space: str, unit: str) -> bool:
    """Without a text command, `5 cm` and `5 apples` have one, while `5h` and `5 xy` have none."""
    first, *others = _words_of(unit) or [""]
    if first == "mg" and not space:  # in physics, a weight
        return False
    is_known = _symbol(first) in _SYMBOL_OF and (len(first) > 1 or bool(space and "/" in others))
    return is_known or bool(space and len(first) > 3 and re.search("[aeiou]", first[1:]))


def _symbol(word: str) -> str:
    """The case of a symbol counts: mW is not MW."""
    for spelling in (word, word.removesuffix("s"), word.lower().removesuffix("s")):
        if spelling in _SYMBOL_OF and (spelling == word or len(spelling) > 1):
            return _SYMBOL_OF[spelling]
    return word if len(word) <= 3 else word.lower().removesuffix("s")


def _in_one_spelling(words: list[str]) -> str:
    symbols = " ".join(_ALIASES.get(word, _symbol(word)) for word in words)
    symbols = re.sub(
        r"\b(square|sq|cubic) (\w+)", lambda m: f"{m[2]} {_POWER_WORDS[m[1]]}", symbols
    )
    return re.sub(r"deg (?=[CF]\b)", "", symbols.replace("squared", "^2").replace("cubed", "^3"))
