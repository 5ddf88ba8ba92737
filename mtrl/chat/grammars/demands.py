"""What `response_format`, `tool_choice` and `strict` demand of a turn, whatever the model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from mtrl.chat.actions import MAX_CALLS_PER_TURN
from mtrl.errors import UsageError
from mtrl.types import Tools

MAX_SCHEMA_CHARS = 100_000
PROSE = "prose"
_ANY_OBJECT = '{"type": "object"}'


class BadSchema(UsageError):
    """No turn can be made to obey the request. That is never the model's fault."""


@dataclass(frozen=True)
class Demands:
    """Its schemas are JSON text, so that it can be the key of a cache."""

    tools: tuple[tuple[str, str], ...]
    """Those that may be called, each with the schema of its arguments."""
    answer: str | None
    """The schema of a turn that calls nothing, or `PROSE`; None if it must call."""
    max_calls: int


def demands_of(request: Mapping[str, Any], tools: Tools) -> Demands | None:
    """`request` is in Chat Completions' form. The result is None if any turn will do."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    choice, answer = request.get("tool_choice") or "auto", _answer_schema(request)
    is_serial = request.get("parallel_tool_calls") is False
    is_strict = any(function.get("strict") for function in functions.values())
    names, must_call = _chosen(choice, list(functions))
    if not (answer or is_strict or must_call or (tools and (is_serial or choice != "auto"))):
        return None
    if missing := [name for name in names if name not in functions]:
        raise BadSchema(f"tool_choice names {missing[0]!r:.80}, which is not among the tools")
    if must_call and not names:
        raise BadSchema("tool_choice requires a call, but there are no tools")
    is_named = isinstance(choice, Mapping) and choice.get("type") == "function"
    return Demands(
        tuple((name, _arguments_schema(functions[name])) for name in names),
        None if must_call else answer or PROSE,
        1 if is_serial or is_named else MAX_CALLS_PER_TURN,
    )


def _chosen(choice: Any, names: list[str]) -> tuple[list[str], bool]:
    """The tools that may be called, and whether one must be."""
    match choice:
        case "auto" | "required":
            return names, choice == "required"
        case "none":
            return [], False
        case {"type": "function", "function": {"name": str(name)}}:
            return [name], True
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}}:
            return [name for tool in allowed for name in _chosen(tool, [])[0]], mode == "required"
    raise BadSchema(f"tool_choice must be auto, none, required or a function, not {choice!r:.80}")


def _answer_schema(request: Mapping[str, Any]) -> str | None:
    match form := request.get("response_format"):
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return _ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **others}}:
            return _enforceable(schema, bool(others.get("strict")), "response_format")
    raise BadSchema(f"response_format must be text, json_object or a json_schema, not {form!r:.80}")


def _arguments_schema(function: Mapping[str, Any]) -> str:
    schema = {"type": "object"} | dict(function.get("parameters") or {"properties": {}})
    if "properties" in schema:  # a function takes no arguments but its own
        schema.setdefault("additionalProperties", False)
    try:
        return _enforceable(schema, bool(function.get("strict")), f"the tool {function['name']}")
    except BadSchema:
        if function.get("strict"):
            raise
        return _ANY_OBJECT


def _enforceable(schema: Mapping[str, Any], is_strict: bool, owner: str) -> str:
    """One that is not strict may use keywords that no grammar can enforce, such as `not`."""
    text = json.dumps({**schema, "x-guidance": {"lenient": not is_strict}})
    if len(text) > MAX_SCHEMA_CHARS:
        raise BadSchema(f"{owner}: its schema has more than {MAX_SCHEMA_CHARS:,} characters")
    if problem := _problem_with(text):
        raise BadSchema(f"{owner}: its schema cannot be compiled: {problem}")
    return text


@lru_cache(256)
def _problem_with(schema: str) -> str:
    problem = LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {schema}}}]}}')
    return problem.partition("\n")[0][:300]
