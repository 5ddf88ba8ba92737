"""The tokens by which answers are compared.

SQuAD's rule drops all punctuation, and so takes -5 for 5, 1.5 for 15 and C++ for C#. Here a number
is its value, and a symbol stays wherever it may carry meaning. Model output is untrusted, so
tokenising runs in linear time.
"""

import re
from fractions import Fraction

from mtrl.text import ARTICLES, bare_words, fold, spelled_out

_MARKS = str.maketrans({"–": "-", "‐": "-", "‑": "-", "“": '"', "”": '"', "’": "'", "‘": "'"})
_WRAPPED = re.compile(r"""(?<![\w*])(\*{1,3}|"|')(?=\S)([^*"]{1,200}?)(?<=\S)\1(?![\w*])""")
_OPERATOR = re.compile(r"[+*^=]|[\d)] ?[-/] ?[\d(]")
_PATTERN = r"""(
    \d++(?:[.:/]\d++){2,}+ | \d++:\d++                              # a date, a time or a version
  | [1-9]\d{0,2}(?:(?:,\d{3})++|(?:,\d\d)++,\d{3})(?:\.\d++)?(?!,?\d)
  | (?<!\d,)\d++,\d++(?!,\d)                                      # a decimal comma, or a pair
  | (?:\d++\ )?\d++/\d++(?!\.\d)
  | (?:\d++(?:\.\d++)?|(?<![\w.])\.\d++)(?:e[-+]?\d{1,3}(?!\w))?
  | (?<![^\s(\[{=<>,:*/^+$€£¥-])-(?=[^\s-]) | ^- | (?<=[\d%)])\ ?-\ ?(?=[\d(]) | (?<=\w)-(?!\S)
  | (?<=[\d)])! | !(?==) | (?<=\d)['"]++(?!s)
  | [+*/^=<>~|$%\#&@°‰BRACKETS]
)"""
_TOKEN, _TOKEN_OF_A_FORMULA = (
    re.compile(_PATTERN.replace("BRACKETS", brackets), re.VERBOSE) for brackets in ("", "()")
)
_NUMBER = re.compile(r"(?!0\d)(?:(\d+) )?(\d+/0*[1-9]\d*|[\d.]+(?:e[-+]?\d+)?)", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d\d\d?)*,\d{3}(\.\d+)?")
_MAX_NUMBER_CHARS = 200
_DECIMAL = re.compile(r"(?<![\d.,])\d{1,6}\.\d{1,6}(?!\.?\d)")
_AFTER_A_NAME = re.compile(r"([^\W\d][\w+#]{0,30})[ -]\Z")
_BEFORE_AN_AMOUNT = re.compile(
    r"about|around|approx\w*|roughly|nearly|almost|exactly|only|just|over|under|than|least|most"
    r"|is|are|was|were|of|at|to|by|for|and|or|costs?|price|ph|magnitude|rs|usd|eur|gbp|chf|[ac][au]d"
)
_ASKS_FOR_A_VERSION = re.compile(r"\b(version|release|section|chapter|clause)s?\b", re.I)


def answer_tokens(text: str) -> list[str]:
    """Text made only of articles or punctuation ("A", "!!!") keeps them, and so matches itself."""
    folded = " ".join(fold(spelled_out(text)).translate(_MARKS).split())
    bare = re.sub(r"^\+(?=[\d.])", "", _WRAPPED.sub(r"\2", folded))
    pieces = (_TOKEN_OF_A_FORMULA if _OPERATOR.search(bare) else _TOKEN).split(bare)
    tokens: list[str] = []
    for number, piece in enumerate(pieces):
        if number % 2:
            # A sign belongs to its number, or F1 would pay two thirds for the wrong one.
            is_signed = tokens[-1:] == ["-"] and not "".join(tokens[-2:-1])[-1:].isdigit()
            sign = tokens.pop() if is_signed and piece[-1].isdigit() else ""
            is_a_version = "." in piece and "a" <= pieces[number - 1][-1:] <= "z"
            tokens.append(sign + (piece if is_a_version else _canonical(piece.strip())))
        else:
            words = bare_words(piece)
            # Vitamin A, 5 A and a + b have no article: one stands before a word or a number.
            following = [*words[1:], *pieces[number + 1 : number + 2], ""]
            pairs = zip(words, following, strict=False)
            tokens += (w for w, after in pairs if w not in ARTICLES or not after[:1].isalnum())
    return tokens or folded.split()


def is_another_version(answer: str, gold: str, question: str) -> bool:
    """Whether the answer has 3.1 for the gold's Python 3.10. As amounts, the two would be equal."""
    for found in _DECIMAL.finditer(gold):
        name = _AFTER_A_NAME.search(gold, max(0, found.start() - 32), found.start())
        is_named = name and not _BEFORE_AN_AMOUNT.fullmatch(name[1].lower())
        if is_named or (found[0] == gold.strip() and _ASKS_FOR_A_VERSION.search(question)):
            given = _DECIMAL.findall(answer)
            if found[0] not in given and float(found[0]) in map(float, given):
                return True
    return False


def _canonical(token: str) -> str:
    """A number in one spelling. Codes such as 007, and ratios such as 50/50, stay as they are."""
    plain = token.replace(",", "") if _GROUPED.fullmatch(token) else token
    match = _NUMBER.fullmatch(plain) if len(plain) <= _MAX_NUMBER_CHARS else None
    if not match or plain.count(".") > 1:
        return token
    value = Fraction(match[2])
    is_a_ratio = "/" in plain and (value.denominator == 1 or (match[1] and value > 1))
    return token if is_a_ratio else str(int(match[1] or 0) + value)
