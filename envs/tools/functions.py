"""Python functions as tools."""

import inspect
import json
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, get_type_hints

import docstring_parser
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from mtrl.chat.actions import BRIEF
from mtrl.config.base import describe
from mtrl.config.objects import name_of
from mtrl.envs.core.options import ChatOptions
from mtrl.envs.tools.schemas import validator_of, with_json_types, with_types_in_place
from mtrl.errors import EnvFailure, SetupError, UsageError, named, unknown
from mtrl.redaction import scrubbed
from mtrl.runtime.background import SLOW_CALLS, Abandoned, awaited
from mtrl.runtime.outages import is_outage, never_arrived
from mtrl.text import encodable, shorten
from mtrl.types import ToolCall, ToolResult

_MAX_ERROR_CHARS = 300
RETRY_SECONDS = (0.2, 0.8)
_ADDRESS = re.compile(r"(^|_)(ur[li]|host|hostname|domain|endpoint|port|ip)s?$", re.I)
_SECTION = "Args|Arguments|Parameters|Params|Returns?|Yields?|Raises"
_ABOUT_THE_SIGNATURE = re.compile(
    rf"^(?:{_SECTION}):.*(?:\n+[ \t]+.*)*"  # Google's style
    rf"|^(?:{_SECTION})\n-{{3,}}(?:\n.+)*"  # NumPy's
    r"|^:(?:param|type|returns?|rtype|raises?)\b.*(?:\n[ \t]+.*)*",  # Sphinx's
    re.M,
)
_DEFAULT_STRS: tuple[Any, ...] = (object.__str__, BaseModel.__str__)
Runner = Callable[[Callable[[], Any]], Any]


def in_place(call: Callable[[], Any]) -> Any:
    """The runner for calls that have no time limit."""
    return call()


class ToolError(Exception):
    """A failure that a tool or a hook has put in words for the policy, which sees them whole."""


class Tool:
    """A function that the policy may call: plain or async, a method, a partial or a callable.

    Its signature gives the schema, and its docstring describes it and its arguments. Or give
    `schema`: an OpenAI function schema, or the JSON schema of the arguments alone.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        schema: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        description: str | None = None,
    ):
        if not callable(function):
            raise UsageError(
                f"a tool is a function or Tool(function, schema), not {function!r:.80}"
            )
        given = dict((schema or {}).get("function", schema or {}))
        if schema is not None and "name" not in given and "parameters" not in given:
            given = {"parameters": given}
        self.function, self._docstring = function, _docstring_of(function)
        self.name: str = name or given.get("name") or name_of(function)
        self._given_description = description or given.get("description")
        self.description: str = self._given_description or _prose_of(self._docstring)
        self._arguments = (
            _TypedArguments(self.name, function)
            if schema is None
            else _SchemaArguments(self.name, given.get("parameters", given.get("input_schema")))
        )

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The OpenAI function schema."""
        return self._function_schema(self._arguments.schema(self._docstring))

    @cached_property
    def brief_schema(self) -> dict[str, Any]:
        """With only the docstring's first paragraph, and the types as pydantic gives them."""
        schema = self._function_schema(self._arguments.schema(None))
        if not self._given_description:
            schema["function"]["description"] = " ".join(self._docstring.split("\n\n")[0].split())
        return schema | {BRIEF: True}

    def __call__(self, arguments: dict[str, Any]) -> Any:
        return awaited(self.function(**self._arguments.checked(arguments)))

    def revived(self, value: Any) -> Any:
        """What it returned, from the JSON of a journal, as far as its annotation says."""
        with suppress(KeyError, NameError, TypeError, ValidationError, PydanticUserError):
            return TypeAdapter(_hints_of(self.function)["return"]).validate_python(value)
        return value

    def _function_schema(self, parameters: dict[str, Any]) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class _TypedArguments:
    """The arguments of a signature. What a partial has bound is hidden from the policy."""

    def __init__(self, tool: str, function: Callable[..., Any]):
        bound = function.keywords if isinstance(function, partial) else {}
        try:
            hints, fields = _hints_of(function), dict[str, Any]()
            for name, parameter in inspect.signature(function).parameters.items():
                if name not in bound:
                    fields[f"arg_{name}"] = _field_of(parameter, hints)
            self._model = create_model(tool, __config__=ConfigDict(extra="forbid"), **fields)
            self._schema = self._model.model_json_schema()
        except (NameError, ValueError, TypeError, PydanticUserError) as error:
            reason = str(error).partition("\n")[0].partition(". Set `")[0]
            raise UsageError(f"tool {tool!r}: {reason}") from None

    def schema(self, docstring: str | None) -> dict[str, Any]:
        """Without a docstring, it is as pydantic gives it."""
        schema = {key: value for key, value in self._schema.items() if key != "title"}
        if docstring is None:
            specs = schema["properties"].items()
            untitled = {n: {k: v for k, v in spec.items() if k != "title"} for n, spec in specs}
            return schema | {"properties": untitled}
        schema = with_types_in_place(schema)
        for said in docstring_parser.parse(docstring).params:
            if said.description and (spec := schema["properties"].get(said.arg_name)) is not None:
                spec.setdefault("description", " ".join(said.description.split()))
        return schema

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            checked = self._model.model_validate(arguments)
        except ValidationError as error:
            raise _BadArguments(describe(error)) from None
        return {name.removeprefix("arg_"): value for name, value in checked}


class _SchemaArguments:
    def __init__(self, tool: str, schema: Mapping[str, Any] | None):
        self._schema = with_json_types({"type": "object", **(schema or {})})
        self._validator = validator_of(tool, self._schema)

    def schema(self, docstring: str | None) -> dict[str, Any]:
        return {"type": "object", "properties": {}} | with_types_in_place(self._schema)

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for error in self._validator.iter_errors(arguments):
            place = ".".join(map(str, error.path))
            raise _BadArguments(f"{place}: {error.message}" if place else error.message)
        return arguments


class Toolbox:
    def __init__(
        self,
        functions: Iterable[Callable[..., Any]],
        options: ChatOptions,
        earlier: "Toolbox | None" = None,
    ):
        """The tools that `earlier` has made of the same functions are not made again."""
        self.tools: dict[str, Tool] = {}
        self._options = options
        made = earlier.tools.values() if earlier else ()
        for function in functions:
            known = (tool for tool in made if tool.function == function)
            tool = function if isinstance(function, Tool) else next(known, None) or Tool(function)
            if self.tools.setdefault(tool.name, tool).function != tool.function:
                raise UsageError(
                    f"two tools are called {tool.name!r}; rename one with Tool(function, name=...)"
                )

    @property
    def schemas(self) -> list[dict[str, Any]]:
        is_brief = self._options.tool_docs == "brief"
        schemas = [tool.brief_schema if is_brief else tool.schema for tool in self.tools.values()]
        if not self._options.strict_tools:
            return schemas
        return [tool | {"function": tool["function"] | {"strict": True}} for tool in schemas]

    def run(self, call: ToolCall, runner: Runner = in_place) -> ToolResult:
        """Run a call. An error that is the policy's doing becomes its result."""
        if call.name not in self.tools:
            reason = unknown("tool", call.name[:50], self.tools)
            return replace(failed(call, reason), malformed=True)

        def value_and_text() -> tuple[Any, str]:
            value = self._call_with_retries(call)
            return value, str(value) if self._options.result_format == "str" else _shown(value)

        try:
            with SLOW_CALLS.watching(f"a call to the tool {call.name}", "max_tool_seconds"):
                value, text = runner(value_and_text)
        except (EnvFailure, SetupError):
            raise
        except ToolError as error:
            result = failed(call, str(error), self._options.max_result_chars)
            return replace(result, malformed=isinstance(error, _BadArguments))
        except Abandoned as error:
            reason = f"TimeoutError: {error}"
            return replace(failed(call, reason), exception=reason)
        except (Exception, SystemExit) as error:
            if is_outage(error) and not _names_an_address(call):
                raise EnvFailure(f"the tool {call.name} met an outage: {named(error)}") from error
            result = failed(call, f"{type(error).__name__}: {error}")
            return replace(result, exception=encodable(named(error)))
        text = shorten(scrubbed(text), self._options.max_result_chars)
        return ToolResult(call, encodable(text), True, value)

    def _call_with_retries(self, call: ToolCall) -> Any:
        """Only a request that never arrived is made again, so that nothing happens twice."""
        for seconds in () if _names_an_address(call) else RETRY_SECONDS:
            try:
                return self.tools[call.name](call.arguments)
            except Exception as error:
                if isinstance(error, EnvFailure | ToolError) or not never_arrived(error):
                    raise
            time.sleep(seconds)
        return self.tools[call.name](call.arguments)


def _names_an_address(call: ToolCall) -> bool:
    """The policy then chose where to connect, and could choose a place that is down."""
    return any(map(_ADDRESS.search, call.arguments)) or "://" in json.dumps(call.arguments)


def failed(call: ToolCall, reason: str, max_chars: int = _MAX_ERROR_CHARS) -> ToolResult:
    return ToolResult(call, encodable(f"Error: {shorten(scrubbed(reason), max_chars)}"), ok=False)


def as_json(value: Any) -> Any:
    try:
        return to_jsonable_python(value, fallback=_plain)
    except (ValueError, TypeError):
        return str(value)


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays have `tolist`."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _shown(value: Any) -> str:
    """Structured data as JSON, unless its class says how it is to be shown."""
    is_data = isinstance(value, dict | list | tuple | BaseModel) or is_dataclass(value)
    if is_data and type(value).__str__ in _DEFAULT_STRS:
        return json.dumps(as_json(value), ensure_ascii=False)
    return str(value)


class _BadArguments(ToolError):
    def __init__(self, reason: str):
        super().__init__(shorten(f"bad arguments: {reason}", _MAX_ERROR_CHARS))


def _field_of(parameter: inspect.Parameter, hints: Mapping[str, Any]) -> Any:
    """Fields go by alias, so that a parameter may be called `json`, `copy` or `schema`."""
    name, default = parameter.name, parameter.default
    by_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    if name not in hints or not by_keyword:
        raise ValueError(f"{name!r} must be a typed, named parameter")
    if isinstance(default, FieldInfo):
        return Annotated[hints[name], default, Field(alias=default.alias or name)]
    return hints[name], Field(... if default is parameter.empty else default, alias=name)


def _hints_of(function: Any) -> dict[str, Any]:
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = function.__init__ if inspect.isclass(function) else type(function).__call__
    return get_type_hints(function, include_extras=True)


def _docstring_of(function: Any) -> str:
    while isinstance(function, partial) and "__doc__" not in vars(function):
        function = function.func
    is_an_object = not (inspect.isroutine(function) or isinstance(function, partial | type))
    if is_an_object and (docstring := type(function).__call__.__doc__):
        return inspect.cleandoc(docstring)
    return inspect.getdoc(function) or ""


def _prose_of(docstring: str) -> str:
    """Every paragraph, but not the sections on arguments and results."""
    paragraphs = re.split(r"\n\s*\n", _ABOUT_THE_SIGNATURE.sub("\n", docstring).strip())
    return "\n\n".join([" ".join(paragraphs[0].split()), *paragraphs[1:]])
