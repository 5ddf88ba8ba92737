"""Typed Python functions as tools."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model

from mtrl.actions import PLAIN_WORDING, call_text, content_text
from mtrl.errors import EnvFailure, SetupError, UsageError, named, unknown
from mtrl.settings import describe
from mtrl.text import encodable, shorten
from mtrl.types import Message, ToolCall, ToolResult, Tools

_MAX_ERROR_CHARS = 300
CLOSING_LINES = ("When you know, reply ", "To end, reply ")
"""How the line begins that follows the tools in a system prompt."""


class ToolError(Exception):
    """A failure that the tool has put in words for the policy, which sees them whole."""


class Tool:
    """A function whose signature gives its schema, and whose docstring describes it."""

    def __init__(self, function: Callable[..., Any]):
        self.function = function
        self.name = function.__name__
        self.description = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
        hints = get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        # Fields go by alias, so that a parameter may be called `json`, `copy` or `schema`.
        fields: dict[str, Any] = {}
        for name, parameter in parameters.items():
            by_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if name not in hints or not by_keyword:
                raise UsageError(f"tool {self.name!r}: {name!r} must be a typed, named parameter")
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"arg_{name}"] = (hints[name], Field(default, alias=name))
        self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The OpenAI function schema."""
        parameters = self._arguments.model_json_schema()
        for titled in (parameters, *parameters["properties"].values()):
            titled.pop("title", None)
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @cached_property
    def usage(self) -> str:
        return usage_of(self.schema)

    def __call__(self, arguments: dict[str, Any]) -> Any:
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            raise ToolError(
                shorten(f"bad arguments: {describe(error)}", _MAX_ERROR_CHARS)
            ) from None
        return self.function(**{name.removeprefix("arg_"): value for name, value in checked})


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]], max_result_chars: int):
        self.tools = {tool.name: tool for tool in map(Tool, functions)}
        self._max_result_chars = max_result_chars

    def run(self, call: ToolCall) -> ToolResult:
        """Run a call. An error that is the policy's doing becomes its result."""
        if call.name not in self.tools:
            return _failed(call, unknown("tool", call.name[:50], self.tools))
        try:
            value = self.tools[call.name](call.arguments)
        except (EnvFailure, SetupError):
            raise
        except ToolError as error:
            return _failed(call, str(error), self._max_result_chars)
        except Exception as error:
            failed = _failed(call, f"{type(error).__name__}: {error}")
            return replace(failed, exception=encodable(named(error)))
        text = encodable(shorten(str(value), self._max_result_chars))
        return ToolResult(call, text, ok=True, value=value)


def usage_of(schema: dict[str, Any]) -> str:
    """A tool's description and a sample call, for the system prompt."""
    function = schema["function"]
    properties = (function.get("parameters") or {}).get("properties", {})
    sample = {name: _placeholder(spec) for name, spec in properties.items()}
    return f"{function.get('description', '')}\n{call_text(function['name'], sample)}".lstrip()


def with_usage(chat: list[Message], schemas: Tools) -> list[Message]:
    """In tags, a model learns of tools from the system prompt, unless that shows them already."""
    has_one = chat[0]["role"] == "system"
    own = content_text(chat[0]["content"])
    if not (added := [u for u in map(usage_of, schemas) if not has_one or u not in own]):
        return chat
    lines = own.split("\n") if has_one else []
    place = len(lines) - (has_one and lines[-1].startswith(CLOSING_LINES))
    lines[place:place] = added
    return [{"role": "system", "content": "\n".join(lines)}, *chat[has_one:]]


def without_usage(chat: list[Message], schemas: Tools) -> list[Message]:
    """Without any lesson in calling by tags, for a model that has a format of its own."""
    plain = []
    for message in chat:
        role, text = message["role"], message.get("content")
        if role == "system":
            text = f"\n{content_text(text)}"
            for usage in map(usage_of, schemas):
                text = text.replace(f"\n{usage}", "")
            plain += [message | {"content": text[1:]}] if text else []
        elif role == "user" and isinstance(text, str) and text.startswith("Error: "):
            for in_tags, wording in PLAIN_WORDING.items():
                text = text.replace(f"Error: {in_tags}", f"Error: {wording}")
            plain.append(message | {"content": text})
        else:
            plain.append(message)
    return plain


def _failed(call: ToolCall, reason: str, max_chars: int = _MAX_ERROR_CHARS) -> ToolResult:
    return ToolResult(call, encodable(f"Error: {shorten(reason, max_chars)}"), ok=False)


def _placeholder(spec: dict[str, Any]) -> Any:
    if "default" in spec:
        return spec["default"]
    if "enum" in spec:
        return "|".join(map(str, spec["enum"]))
    samples = {"integer": 0, "number": 0.0, "boolean": False, "array": [], "object": {}}
    return samples.get(str(spec.get("type")), "...")
