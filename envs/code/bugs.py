"""Small faults to put in working code, each a change of one token."""

import io
import random
import tokenize
from collections.abc import Iterator

from mtrl.rewards.code.repository import syntax_tree

_PAIRS = "+ -, * //, += -=, *= +=, < <=, > >=, == !=, and or, min max, any all, True False, & |"
_ONE_WAY = "/ *, % //, ** *, << >>, >> <<, ^ |, upper lower, lower upper, break continue, sum max"
_SWAPS = {
    **dict(pair.split() for pair in _ONE_WAY.split(", ")),
    **{b: a for a, b in map(str.split, _PAIRS.split(", ")[::-1])},
    **dict(pair.split() for pair in _PAIRS.split(", ")),
    "not": "",
}
_MAX_SWAPS_TRIED = 12


def faulty_versions(source: str, first_line: int, rng: random.Random) -> Iterator[str]:
    """Changed from `first_line` on, counted from 1. The last ones each forget a `return`."""
    lines = source.split("\n")
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    swaps, returns = [], []
    for token in (token for token in tokens if token.start[0] >= first_line):
        if token.string in _SWAPS:
            swaps.append((token, _SWAPS[token.string]))
        elif token.string.isdecimal():
            swaps.append((token, str(abs(int(token.string) + rng.choice((-1, 1))))))
        elif token.string == "return":
            returns.append((token, ""))
    rng.shuffle(swaps)
    for token, wrong in swaps[:_MAX_SWAPS_TRIED] + returns[::-1][:_MAX_SWAPS_TRIED]:
        (number, start), (_, end) = token.start, token.end
        line = lines[number - 1]
        changed = line[:start] + wrong + (line[end:] if wrong else line[end:].lstrip())
        version = "\n".join([*lines[: number - 1], changed, *lines[number:]])
        if syntax_tree(version):
            yield version
