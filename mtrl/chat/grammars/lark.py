"""A request's demands in one model's spelling, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from mtrl.chat.actions import ANSWER, END_ANSWER, END_THINK, THINK
from mtrl.chat.grammars.demands import PROSE, Demands
from mtrl.chat.grammars.masks import vocabulary_of
from mtrl.chat.grammars.spelling import NAME, JsonArguments, ListedArguments, Spelling, spelling_of
from mtrl.chat.renderers.base import REMEMBERED, Renderer

_ANYTHING = "/(?s:.*)/"
_FIRST_TAG = re.compile(r"\s*([^>\]]*[>\]]|.*)", re.S)
_POINTER_START = re.compile(r'(?<="\$ref": "#)(?=[/"])')
_JSON_TYPES = ("string", "boolean", "number", "array", "object")


@lru_cache(REMEMBERED)
def grammar_for(demands: Demands, renderer: Renderer, is_open: bool, after_results: bool) -> str:
    """`is_open` says that the prompt begins a thought. A thought is free, and the rest is bound."""
    writer, starts = _Writer(renderer, demands), []
    if is_open or renderer.thinks:
        starts.append(writer.after_a_thought(spelling_of(renderer, is_open, after_results, True)))
    if not is_open:
        spelling = spelling_of(renderer, is_open, after_results, False)
        if not (starts and renderer.thought.close_tag in spelling.before_answer):
            starts.append(writer.turn(spelling))
    return "\n".join([f"start: {' | '.join(starts)}", *writer.rules])


def after_the_thought(grammar: str) -> str:
    """For a server that goes on with a turn whose thought has been closed for it."""
    rules = grammar.partition("\n")[2]
    return f"start: after_thought\n{rules}" if "\nafter_thought:" in grammar else grammar


class _Writer:
    """Its methods give expressions, and add the rules that those name."""

    def __init__(self, renderer: Renderer, demands: Demands):
        self._renderer, self._demands, self._vocabulary = renderer, demands, vocabulary_of(renderer)
        self._names: dict[tuple[str, str], str] = {}
        self.rules: list[str] = []

    def after_a_thought(self, spelling: Spelling) -> str:
        thought = self._renderer.thought
        after_the_tag = thought.closing.partition(thought.close_tag)[2]
        self.rules.append(f"after_thought: {self.turn(spelling, thought.closing)}")
        parts = self._literal(spelling.before_thought), self._text_up_to(thought.close_tag)
        return f"{' '.join(parts)} {self._literal(after_the_tag)} after_thought"

    def turn(self, spelling: Spelling, said: str = "") -> str:
        """`said` is the start of the spelling, which another rule has taken."""
        demands, ways = self._demands, []
        before, first = (
            text.partition(said.strip())[2].removeprefix(said[len(said.rstrip()) :])
            if said
            else text
            for text in (spelling.before_answer, spelling.first_call)
        )
        opener = _FIRST_TAG.match(first.partition(NAME)[0])[1]  # type: ignore[index]
        if demands.answer:
            answer = self._prose(opener) if demands.answer == PROSE else self._json(demands.answer)
            ways.append(f"{self._literal(before)} {answer} {self._ending(spelling.after_answer)}")
        if demands.tools and demands.answer == PROSE and not before.strip():
            calls = self._calls(spelling, first.partition(opener)[2])
            ways.append(f"{self._text_up_to(opener)} {calls}")
        elif demands.tools:
            ways.append(self._calls(spelling, first))
        return self._rule(" | ".join(ways))

    def _calls(self, spelling: Spelling, first: str) -> str:
        def one_of_them(head: str) -> str:
            return self._one_of(
                f"{self._literal(head.replace(NAME, name))} {self._arguments(spelling, schema)}"
                for name, schema in self._demands.tools
            )

        more, others = self._demands.max_calls - 1, ""
        if more and spelling.next_call:
            others = f"{one_of_them(spelling.next_call)}{{0,{more}}}"
        return f"{one_of_them(first)} {others} {self._ending(spelling.after_calls)}"

    def _arguments(self, spelling: Spelling, schema: str) -> str:
        if isinstance(spelling.arguments, JsonArguments):
            return self._json(schema, spelling.arguments)
        form, whole = spelling.arguments, json.loads(schema)
        top = next(_single_types(whole, whole), {}) | whole if "$ref" in whole else whole
        members = [
            (f"{_quoted(key)} {self._value(form, spec, whole)}", key in top.get("required", ()))
            for key, spec in top.get("properties", {}).items()
        ]
        # Any member up to the first required one may come first, and takes no separator.
        ways, rest = [self._literal(form.none)], self._literal(form.closing)
        for member, is_required in reversed(members):
            ways = [] if is_required else ways
            ways.append(f"{self._literal(form.opening)} {member} {rest}")
            optional = "" if is_required else "?"
            rest = self._rule(f"({self._literal(form.separator)} {member}){optional} {rest}")
        return self._one_of(ways)

    def _value(self, form: ListedArguments, spec: Any, whole: dict[str, Any]) -> str:
        ways, (before, after) = [], map(self._literal, form.around_json)
        for each in _single_types(spec, whole):
            if each["type"] == "string":
                ways.append(self._string(form, each))
            elif each["type"] == "boolean":
                values = each.get("enum", (True, False))
                spelled = self._one_of(_quoted(form.booleans[not value]) for value in values)
                ways.append(f"{before} {spelled} {after}")
            elif each["type"] != "null":  # most formats cannot tell it from a string
                ways.append(f"{before} {self._json(_standing_alone(each, whole))} {after}")
        return self._one_of(ways or [f'{before} "null" {after}'])

    def _string(self, form: ListedArguments, spec: dict[str, Any]) -> str:
        before, after = form.around_text
        if "enum" in spec:
            return self._one_of(self._literal(before + value + after) for value in spec["enum"])
        character = "(?s:.)"
        if after in ("'", '"'):
            character = rf"(?:[^{after}\\\x00-\x1f]|\\[{after}\\nt])"
        limits = [f"/{character}{{{spec.get('minLength', 0)},{spec.get('maxLength', '')}}}/"]
        if pattern := spec.get("pattern"):
            start, end = (
                "" if edge else "(?s:.*)" for edge in (pattern[0] == "^", pattern[-1] == "$")
            )
            inner = re.sub(r"\\?/", r"\\/", pattern.removeprefix("^").removesuffix("$"))
            limits.append(f"/{start}(?:{inner}){end}/")
        plain, *tokens = self._pieces(after)
        if not tokens and character == "(?s:.)":
            limits.append(f"~({_ANYTHING} {_quoted(after.strip())} {_ANYTHING})")
        # The text and its end are one lexeme, or the lexer would take the end for more text.
        text = self._rule(f"({' & '.join(limits)}) {plain}", "TEXT")
        return f"{self._literal(before)} {text} {' '.join(tokens)}"

    def _json(self, schema: str, form: JsonArguments = JsonArguments()) -> str:  # noqa: B008
        """White space is fixed, so that it is forced, and a model cannot lose itself in it."""
        whole = json.loads(schema)
        whole["x-guidance"] = {
            **whole.get("x-guidance", {}),
            **vars(form),
            "whitespace_flexible": False,
        }
        return self._rule(f"%json {json.dumps(whole)}")

    def _prose(self, opener: str) -> str:
        """Any text in which no call begins. Some of mtrl's tags may be control tokens."""
        without = f" & ~({_ANYTHING} {_quoted(opener)} {_ANYTHING})" if opener else ""
        text = self._rule(_ANYTHING + without, "TEXT")
        tags = (
            self._pieces(tag) for tag in (ANSWER, END_ANSWER, THINK, END_THINK) if tag != opener
        )
        tokens = [pieces[1] for pieces in tags if len(pieces) == 2]
        return f"{text} (({' | '.join(tokens)}) {text})*" if tokens else text

    def _text_up_to(self, tag: str) -> str:
        plain, *others = self._pieces(tag)
        if others:  # plain text in it would be taken for more prose, unless both are one lexeme
            is_plain = plain != '""'
            text = self._rule(f"{_ANYTHING} {plain}", "TEXT") if is_plain else self._prose(tag)
            return " ".join([text, *others])
        return self._rule(f"{_ANYTHING} {_quoted(tag)}", "text", "[lazy]")

    def _ending(self, text: str) -> str:
        """Up to the token that ends the turn. llguidance itself allows the end of the sequence."""
        ids = self._renderer.encode(text)
        end = next((n for n, token in enumerate(ids) if token in self._renderer.end_ids), len(ids))
        last = [
            f"<[{token}]>" for token in ids[end : end + 1] if token != self._vocabulary.eos_token
        ]
        return " ".join([self._literal(self._renderer.decode(ids[:end])), *last])

    def _literal(self, text: str) -> str:
        return " ".join(piece for piece in self._pieces(text) if piece != '""') or '""'

    def _pieces(self, text: str) -> list[str]:
        """Plain text, which comes first even if it is empty, and control tokens by number."""
        pieces: list[str] = []
        for token in filter(self._vocabulary.is_special_token, self._renderer.encode(text)):
            plain, _, text = text.partition(self._renderer.decode([token]))
            pieces += [_quoted(plain)] * bool(plain or not pieces) + [f"<[{token}]>"]
        return pieces + [_quoted(text)] * bool(text or not pieces)

    def _one_of(self, ways: Iterable[str]) -> str:
        return self._rule(" | ".join(ways))

    def _rule(self, expression: str, stem: str = "rule", attributes: str = "") -> str:
        """A stem in capitals makes it a lexeme."""
        if (stem, expression) not in self._names:
            name = self._names[stem, expression] = f"{stem}_{len(self._names)}"
            self.rules.append(f"{name}{attributes}: {expression}")
        return self._names[stem, expression]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _standing_alone(part: dict[str, Any], whole: dict[str, Any]) -> str:
    """Part of a schema as JSON. A `$ref` may point anywhere in the whole, which then goes along."""
    part = part | {"x-guidance": whole.get("x-guidance", {})}
    if '"$ref"' in json.dumps(part):
        part["$defs"] = {"whole": {key: value for key, value in whole.items() if key != "$id"}}
    return _POINTER_START.sub("/$defs/whole", json.dumps(part))


def _single_types(
    spec: Any, whole: dict[str, Any], seen: Sequence[str] = ()
) -> Iterator[dict[str, Any]]:
    """A schema as alternatives that each have one type."""
    spec = spec if isinstance(spec, dict) else {}
    if reference := spec.get("$ref"):
        target: Any = whole
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        yield from () if reference in seen else _single_types(target, whole, [*seen, reference])
    elif branches := spec.get("anyOf") or spec.get("oneOf"):
        for branch in branches:
            yield from _single_types(branch, whole, seen)
    elif values := [spec["const"]] if "const" in spec else spec.get("enum"):
        for value in values:
            kind = {str: "string", bool: "boolean", type(None): "null"}.get(type(value))
            yield {"type": kind or list(_JSON_TYPES), "enum": [value]}
    elif spec.get("allOf") and "type" not in spec:  # its first part says which types it has
        for each in _single_types(spec["allOf"][0], whole, seen):
            yield each if each["type"] in ("string", "boolean") else spec | {"type": each["type"]}
    else:
        kinds = spec.get("type", _JSON_TYPES)
        yield from (
            spec | {"type": kind} for kind in ([kinds] if isinstance(kinds, str) else kinds)
        )
