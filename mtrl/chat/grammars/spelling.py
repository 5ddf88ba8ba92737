"""How a model writes an answer and its calls. It is found by having its renderer write samples."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from mtrl.chat.actions import END_THINK, THINK
from mtrl.chat.renderers.base import Renderer, message_of
from mtrl.errors import UsageError
from mtrl.types import Message

NAME = "mtrlname"
"""A placeholder for a tool's name."""
_THOUGHT, _TEXT, _KEY, _NUMBER = "mtrlthought", "mtrltext", "mtrlkey", 7391
_JSON_OBJECT = re.compile(rf'\{{"{_KEY}1"(: ?)"{_TEXT}"(, ?)"{_KEY}2": ?"{_TEXT}"\}}')
_PIECE = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]|.", re.S)


@dataclass(frozen=True)
class JsonArguments:
    key_separator: str = ": "
    item_separator: str = ", "


@dataclass(frozen=True)
class ListedArguments:
    """Each is written by itself, as in XML or in a Python call."""

    none: str
    opening: str
    separator: str
    closing: str
    around_text: tuple[str, str]
    """What stands between a key and its string, and after that string."""
    around_json: tuple[str, str]
    booleans: list[str]


@dataclass(frozen=True)
class Spelling:
    """A turn is `before_answer`, a text and `after_answer`; or a list of calls.

    That is `first_call` and its arguments, then `next_call` and arguments, and `after_calls`.
    """

    before_thought: str
    before_answer: str
    after_answer: str
    first_call: str
    next_call: str | None
    after_calls: str
    arguments: JsonArguments | ListedArguments


@lru_cache(32)
def spelling_of(renderer: Renderer, is_open: bool, after_results: bool, thinks: bool) -> Spelling:
    """`is_open` says that the prompt begins a thought. With `thinks`, this is what follows one."""
    prompt_ids = renderer.encode(renderer.thought.opening) if is_open else []
    heard = message_of("tool" if after_results else "user", "?")
    thought = f"{THINK}{_THOUGHT}{END_THINK}" if thinks else ""

    def write(message: Message) -> str:
        ids = renderer.written(prompt_ids, [heard, message], 1)
        return renderer.decode(ids)

    def calling(*arguments: dict[str, Any]) -> str:
        calls = [{"function": {"name": NAME, "arguments": each}} for each in arguments]
        return write(message_of("assistant", thought) | {"tool_calls": calls}).split(_THOUGHT)[-1]

    opening, _, answer = write(message_of("assistant", thought + _TEXT)).rpartition(_THOUGHT)
    before_answer, _, after_answer = answer.partition(_TEXT)
    texts = {f"{_KEY}1": _TEXT, f"{_KEY}2": _TEXT}
    sample = calling(texts)
    arguments: JsonArguments | ListedArguments
    if found := _JSON_OBJECT.search(sample):
        first, last = sample[: found.start()], sample[found.end() :]
        arguments, written = JsonArguments(found[1], found[2]), found[0]
    else:
        first = sample[: sample.rindex(NAME) + len(NAME)]
        last = _shared_end(sample[len(first) :], calling({})[len(first) :])

        def inside(given: dict[str, Any]) -> str:
            return calling(given)[len(first) :].removesuffix(last)

        arguments, written = _listed(inside, texts), inside(texts)
    try:
        between = calling(texts, texts).split(written)
    except UsageError:  # its template takes one call at most
        between = []
    following = between[1] if len(between) == 3 and NAME in between[1] else None
    return Spelling(opening, before_answer, after_answer, first, following, last, arguments)


def _listed(inside: Callable[[dict[str, Any]], str], texts: dict[str, str]) -> ListedArguments:
    marks = rf"{_KEY}[12]|{_TEXT}|{_NUMBER}"
    _, before_text, after_text, *_ = re.split(marks, inside(texts))
    numbers = inside(dict.fromkeys(texts, _NUMBER))
    opening, before_json, separator, _, closing = re.split(marks, numbers)
    start = f"{opening}{_KEY}1{before_json}"
    booleans = (inside({f"{_KEY}1": value}) for value in (True, False))
    # What closes every value belongs to the value, since it is what ends a text.
    pieces = [_PIECE.findall(separator), _PIECE.findall(closing)]
    after_json = "".join(commonprefix(pieces))  # noqa: RUF071 (they are no paths)
    return ListedArguments(
        none=inside({}),
        opening=opening,
        separator=separator.removeprefix(after_json),
        closing=closing.removeprefix(after_json),
        around_text=(before_text, after_text.removesuffix(separator) + after_json),
        around_json=(before_json, after_json),
        booleans=[text.removeprefix(start).removesuffix(closing) for text in booleans],
    )


def _shared_end(*texts: str) -> str:
    """Their common suffix, which never begins within a tag."""
    backwards = [_PIECE.findall(text)[::-1] for text in texts]
    return "".join(reversed(commonprefix(backwards)))  # noqa: RUF071 (they are no paths)
