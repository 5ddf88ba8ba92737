"""Keeping the credit for a call's arguments off its syntax.

A negative advantage lowers every token of its turn. The quotes and braces of a well-formed call
fall with a wrong query, and nothing lifts them until malformed calls are common enough to be
sampled. All calls share those tokens, so their noise adds up where that of the arguments cancels.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from string import punctuation, whitespace
from typing import Any

from mtrl.chat.actions import parse_action
from mtrl.types import Episode, Turn

Decode = Callable[[Sequence[int]], str]
_NOT_A_WORD = punctuation + whitespace
_ESCAPED = '"\\\n\r\t'
_BETWEEN_WORDS = r"(?:[^A-Za-z0-9]|(?<=\\)[nrt])+?"
_WORD = re.compile(r"[A-Za-z0-9]+")  # which every format spells as it is


def with_syntax_spared(group: Sequence[Episode], decode: Decode) -> list[Episode]:
    """Copies to train on, in which a well-formed call's syntax is never blamed.

    It is rewarded only if it made a difference: if some turn of the group was malformed.
    """
    some_failed = any(turn.malformed for episode in group for turn in episode.turns)

    def spared(turn: Turn) -> Turn:
        advantage = turn.advantage
        if not advantage or turn.token_advantages or (advantage > 0 and some_failed):
            return turn
        if turn.malformed or not (syntax := syntax_tokens(turn, decode)):
            return turn
        by_token = [0.0 if n in syntax else advantage for n in range(len(turn.ids))]
        return replace(turn, token_advantages=by_token)

    return [replace(episode, turns=list(map(spared, episode.turns))) for episode in group]


def syntax_tokens(turn: Turn, decode: Decode) -> set[int]:
    """The places in `turn.ids` that follow its last call's name, and hold no argument's value.

    It knows no format, and finds a value by its words. The token after a value is a choice too,
    since the value could have gone on. If a value cannot be found, no token counts as syntax.
    """
    action = parse_action(turn.text)
    if not (action.calls and action.tidy):
        return set()
    pieces = [decode([token]) for token in turn.ids]
    text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
    chosen = set[int]()
    for value in _values([call.arguments for call in action.calls]):
        words = _WORD.findall(value) if value.isascii() else []
        if not (words and (places := list(re.finditer(_BETWEEN_WORDS.join(words), text)))):
            return set()
        before, after = (
            len(value) - len(strip(_NOT_A_WORD)) for strip in (value.lstrip, value.rstrip)
        )
        for place in places:  # a sign may take three more characters, once it is escaped twice
            start = place.start() - before - 3 * sum(map(value[:before].count, _ESCAPED))
            end = place.end() + after + 3 * sum(map(value[len(value) - after :].count, _ESCAPED))
            chosen.update(range(bisect_right(ends, start), bisect_left(ends, end) + 2))
    names = re.finditer(rf"(?<![A-Za-z0-9]){re.escape(action.calls[-1].name)}\b", text)
    name_ends = [n for name in names if (n := bisect_left(ends, name.end())) not in chosen]
    return set(range(max(name_ends, default=len(ends)) + 1, len(ends))) - chosen


def _values(arguments: Any) -> Iterator[str]:
    if isinstance(arguments, dict | list):
        for value in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _values(value)
    else:
        yield arguments if isinstance(arguments, str) else str(arguments).lower()
