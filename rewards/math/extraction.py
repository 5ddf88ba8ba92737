"""Finding the final answer in a response. It takes untrusted text, in linear time."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s$]+")
_LAST_LINE = re.compile(r"(?:####|A:|(?:Final )?Answer:)(.*)", re.IGNORECASE)
_PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}[ ,:]")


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
    marked = _LAST_LINE.match(text.strip().rpartition("\n")[2].strip())
    return marked[1].strip() if marked else None


def final_answer(response: str) -> str:
    """The marked answer, or the whole response if that is one formula. Never a stray number."""
    if (marked := marked_answer(response)) is not None:
        return marked
    whole = response.strip()
    return "" if "\n" in whole or _PROSE.search(whole) else whole
