"""The JSON schemas of tools, as people write them and as chat templates can show them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import regex

from mtrl.errors import UsageError

_HOLD_DATA = ("default", "enum", "const", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")
_JSON_TYPES = {
    **{"dict": "object", "list": "array", "tuple": "array", "set": "array", "str": "string"},
    **{"int": "integer", "float": "number", "bool": "boolean", "none": "null", "nonetype": "null"},
}
_SECONDS_TO_MATCH = 1.0


def with_json_types(schema: Any) -> Any:
    """Some datasets, such as BFCL, name the types as Python does."""
    if isinstance(schema, list):
        return list(map(with_json_types, schema))
    if not isinstance(schema, dict):
        return schema
    converted: dict[str, Any] = {}
    for key, inner in schema.items():
        if key in _HOLD_NAMES and isinstance(inner, dict):
            converted[key] = {name: with_json_types(spec) for name, spec in inner.items()}
        elif key == "type":
            given = inner if isinstance(inner, list) else [inner]
            names = [str(name).partition("[")[0].lower() for name in given]
            types = [_JSON_TYPES.get(name, name) for name in names]
            if "any" not in names:
                converted[key] = list(dict.fromkeys(types)) if given is inner else types[0]
        else:
            converted[key] = inner if key in _HOLD_DATA else with_json_types(inner)
    return converted


def validator_of(tool: str, schema: dict[str, Any]) -> Any:
    """Patterns go to `regex`, because `re` lacks parts of JSON Schema's dialect, such as \\p{L}."""
    from jsonschema import FormatChecker, SchemaError, ValidationError, validators  # slow to import
    from referencing import Registry

    kind, formats = validators.validator_for(schema), FormatChecker(())
    formats.checks("regex", regex.error)(lambda text: bool(regex.compile(str(text))))
    try:
        kind.check_schema(schema, format_checker=formats)
    except SchemaError as error:
        raise UsageError(f"tool {tool!r}: its schema is not valid: {error.message}") from None

    def pattern(_: Any, wanted: str, given: Any, __: Any) -> Iterator[Any]:
        if isinstance(given, str) and not _matches(wanted, given):
            yield ValidationError(f"{given!r} does not match {wanted!r}")

    def by_pattern(validator: Any, patterns: Any, given: Any, _: Any) -> Iterator[Any]:
        for name in given if isinstance(given, dict) else ():
            for wanted in (wanted for wanted in patterns if _matches(wanted, name)):
                yield from validator.descend(given[name], patterns[wanted], path=name)

    def additional(validator: Any, allowed: Any, given: Any, spec: Any) -> Iterator[Any]:
        if isinstance(given, dict):
            patterns = spec.get("patternProperties", ())
            rest = {k: v for k, v in given.items() if not any(_matches(p, k) for p in patterns)}
            listed = {"properties": spec.get("properties", {})}
            yield from kind.VALIDATORS["additionalProperties"](validator, allowed, rest, listed)

    rules = {
        "pattern": pattern,
        "patternProperties": by_pattern,
        "additionalProperties": additional,
    }
    return validators.extend(kind, rules)(schema, registry=Registry())  # which fetches nothing


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(regex.search(pattern, text, timeout=_SECONDS_TO_MATCH))
    except TimeoutError:
        return False


def with_types_in_place(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Some chat templates print nothing of `$defs`. They stay only for a type that holds itself."""
    definitions = schema.get("$defs", {})
    whole = dict(_inlined({k: v for k, v in schema.items() if k != "$defs"}, definitions))
    return whole | {"$defs": definitions} if '"$ref"' in json.dumps(whole) else whole


def _inlined(schema: Any, definitions: Mapping[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(inner, definitions) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    if (name := str(schema.get("$ref")).rpartition("/")[2]) in definitions:
        beside = {key: value for key, value in schema.items() if key != "$ref"}
        others = {other: spec for other, spec in definitions.items() if other != name}
        return _inlined(definitions[name] | beside, others)
    inlined = {}
    for key, inner in schema.items():
        if key == "properties":
            inlined[key] = {name: _inlined(spec, definitions) for name, spec in inner.items()}
        elif key not in ("title", "discriminator"):  # the latter only points into `$defs`
            inlined[key] = inner if key in _HOLD_DATA else _inlined(inner, definitions)
    return inlined
