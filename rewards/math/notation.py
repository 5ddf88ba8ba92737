"""Finding the final answer, tidying its spelling for the parser, and cutting it into items.

The search for the answer takes untrusted text, in linear time.
"""

import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

from mtrl.text import spelled_out

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s$]+")
_LAST_LINE = re.compile(r"(?:#{1,6} (?=Final|Answer))?(?:####|A:|(?:Final )?Answer:)(.*)", re.I)
_MARKDOWN = re.compile(r"(?<![\w*)}])(\*{1,3}|__|`)(?=\S)([^*`]{1,1000}?)(?<=\S)\1(?![\w*(])")
_MOST_MARKED_UP = 2000
_PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}[ ,:]")
_SYMBOLS = {
    "–": "-",
    "×": r"\times ",
    "·": r"\cdot ",
    "÷": r"\div ",
    "π": r"\pi ",
    "∞": r"\infty ",
    "∪": r"\cup ",
    "∈": r"\in ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "±": r"\pm ",
    "°": r"^\circ ",
    "√": r"\sqrt ",
    "≈": r"\approx ",
    "，": ",",
    "（": "(",
    "）": ")",
}
_MAGNITUDES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_TEXT = r"\\(?:text|textbf|mathrm|mbox)\s*"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
        (
            r"(\\\\)|\\?\$|\\[()\[\]!]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])",
            r"\1",
        ),
        (r"(\\\\)|\\[ ,;:]|\\q?quad|~", r"\1 "),
        (r"\\[dt](frac|binom)", r"\\\1"),
        (r"\\([lg])eq(?:slant)?", r"\\\1e "),
        (r"\\?%", r"\\%"),
        (rf"{_TEXT}\{{\s*(and|or)\s*\}}", r" \1 "),
        (rf"^\s*{_TEXT}\{{([^{{}}]*)\}}\s*$", r"\1"),
        (r"\s+", " "),
        (
            rf"(?:{_TEXT}\{{ ?for all ?\}}|\\forall) ?[a-z]( ?\\in ?\\mathbb\{{\w\}}(_\{{>0\}})?)?",
            "",
        ),
        (r"(?<![\w.^/])(\d+) (\d+) ?/ ?(\d+)(?![\d.^])", r"\1\\frac{\2}{\3}"),  # a mixed number
        # A set that is given by a condition becomes that condition.
        (r"^ ?\\\{ ?[a-z] ?(?:\||\\mid|:)(.*[<>].*|.*\\[lg]e .*)\\\} ?$", r"\1"),
    ]
]
_MAGNITUDE = re.compile(rf"({_TEXT}\{{\s*)?({'|'.join(_MAGNITUDES)})\b( ?\}})?")
_COLUMN = re.compile(r"\\begin\{[pb]matrix\}((?:(?!\\begin)[^&])*)\\end\{[pb]matrix\}")
_FUNCTION = re.compile(r"[a-zA-Z]\(([a-z])\) ?=")
_COMMAND_OR_LETTER = re.compile(r"\\[a-zA-Z]+|[a-zA-Z]")
_SPARE_NAMES = ("xi", "eta", "chi", "psi", "kappa", "upsilon", "iota", "nu")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?:\.\d+)?(?![\d,])")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:/0*[1-9]\d*|[eE][-+]?\d{1,3})?")
_BRACKET_OR_SEPARATOR = re.compile(r"[([{]|[)\]}]|[,;]? and |[,;]")
_LABEL = re.compile(rf"(?:{_TEXT}\{{)?([A-Za-z][\w ]*|\\[a-z]+)\}}?\s*(?:=|: )(?!.*[=<>])")


def last_box(text: str) -> str | None:
    """What the last box holds; "" if that box is never closed, and None if there is no box."""
    start = max((match.end() for match in _BOX.finditer(text)), default=None)
    if start is None:
        return None
    if text[start : start + 1] != "{":
        return word[0].rstrip(".") if (word := _UNBRACED.match(text, start)) else ""
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip()
    return ""


def marked_answer(text: str) -> str | None:
    """The last box, or else a last line that begins with ####, A: or Answer:."""
    if (box := last_box(text)) is not None:
        return box
    line = text.strip().rpartition("\n")[2].strip()
    marked = _LAST_LINE.match(_MARKDOWN.sub(r"\2", line[:_MOST_MARKED_UP]) + line[_MOST_MARKED_UP:])
    return marked[1].strip() if marked else None


def final_answer(response: str) -> str:
    """The marked answer, or the whole response if that is one formula. Never a stray number."""
    if (marked := marked_answer(response)) is not None:
        return marked
    whole = response.strip()
    return "" if "\n" in whole or _PROSE.search(whole) else whole


@dataclass(frozen=True)
class Item:
    value: str
    label: str | None
    """The x of "x = 3"."""


def tidy(answer: str) -> str:
    answer = re.sub(r"\^([-+]?\d+)", r"^{\1}", spelled_out(_MARKDOWN.sub(r"\2", answer)))
    answer = answer.translate(str.maketrans(_SYMBOLS))
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    answer = _MAGNITUDE.sub(_as_a_power, answer).strip(" ")
    if column := _COLUMN.fullmatch(answer):
        answer = "(" + column[1].strip(" ").removesuffix("\\\\").replace("\\\\", ", ") + ")"
    if grouped := _GROUPED.match(answer):
        answer = re.sub("[, ]", "", grouped[0]) + answer[grouped.end() :]
    return answer.removesuffix(".").strip()


def _as_a_power(magnitude: re.Match[str]) -> str:
    """Any words that follow it in the same text stay text."""
    opening, word, closing = magnitude.groups("")
    rest = "" if opening and closing else opening + closing
    return rf"\times 10^{{{_MAGNITUDES[word]}}} {rest}"


def cases_apart(answer: str, gold: str) -> tuple[str, str]:
    """The parser reads R as r. So where both occur, the capital gets another name."""
    names = set(_COMMAND_OR_LETTER.findall(answer + " " + gold))
    capitals = sorted(name for name in names if name.isupper() and name.lower() in names)
    spare = (rf"\{name} " for name in _SPARE_NAMES if rf"\{name}" not in names)
    renamed = dict(zip(capitals, spare, strict=False))
    return _renamed(answer, renamed), _renamed(gold, renamed)


def in_the_variable_of(gold: str, answer: str) -> str:
    """f(m) = 2m becomes f(n) = 2n, if the gold defines a function of n."""
    theirs, ours = _FUNCTION.match(gold), _FUNCTION.match(answer)
    if not (theirs and ours):
        return answer
    return _renamed(answer, {ours[1]: theirs[1], theirs[1]: ours[1]})


def _renamed(formula: str, new_names: dict[str, str]) -> str:
    return _COMMAND_OR_LETTER.sub(lambda match: new_names.get(match[0], match[0]), formula)


def plain_number(tidied: str) -> Fraction | None:
    if not (tidied.isascii() and _NUMBER.fullmatch(tidied)):
        return None
    top, _, bottom = tidied.partition("/")
    return Fraction(top) / int(bottom or 1)


def items(tidied: str) -> list[Item]:
    """The members of a list or a set. A tuple or an interval is one item."""
    if tidied.startswith(r"\{") and tidied.endswith(r"\}") and tidied.count(r"\{") == 1:
        tidied = tidied if re.search(r"[|:]|\\mid", tidied) else tidied[2:-2]
    pieces, depth, start = [], 0, 0
    for mark in _BRACKET_OR_SEPARATOR.finditer(tidied):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth == 0 and mark[0] not in ")]}":
            pieces.append(tidied[start : mark.start()])
            start = mark.end()
    return [_item(piece.strip()) for piece in (*pieces, tidied[start:]) if piece.strip()]


def members(tidied: str) -> list[Item] | None:
    """Those of a tuple or an interval, in order; None for anything else."""
    if not (tidied.startswith(("(", "[")) and tidied.endswith((")", "]"))):
        return None
    depths = list(accumulate((char in "([") - (char in ")]") for char in tidied))
    inner = items(tidied[1:-1]) if min(depths[:-1]) > 0 else []
    return inner if len(inner) > 1 and not tidied[1:].lstrip().startswith(r"\{") else None


def _item(text: str) -> Item:
    label = _LABEL.match(text)
    return Item(text[label.end() :].strip(), label[1].strip()) if label else Item(text, None)
