"""How a system prompt shows tools to a model that calls them in mtrl's tags."""

import json
from typing import Any

from mtrl.chat.actions import PLAIN_WORDING, call_text, content_text
from mtrl.types import Message, Tools

CLOSING_LINES = ("When you know, reply ", "To end, reply ")
"""How the line begins that follows the tools in a system prompt."""
_OF_PLAIN_ARGUMENTS = {"type", "properties", "required", "additionalProperties", "title"}
_OF_A_PLAIN_ARGUMENT = {"type", "default", "title"}
_PLAIN_TYPES = ("string", "integer", "number", "boolean")


def usage_of(schema: dict[str, Any], in_full: bool = True) -> str:
    """A tool's description and a sample call; and its schema, if the sample leaves some out."""
    function = schema["function"]
    parameters = function.get("parameters") or {}
    properties = parameters.get("properties", {})
    sample = {name: _placeholder(spec) for name, spec in properties.items()}
    usage = f"{function.get('description', '')}\n{call_text(function['name'], sample)}".lstrip()
    if in_full and not _sample_says_all(parameters):
        usage += f"\nSchema of its arguments: {json.dumps(parameters, ensure_ascii=False)}"
    return usage


def with_usage(chat: list[Message], schemas: Tools, in_full: bool = True) -> list[Message]:
    """In tags, a model learns of tools from the system prompt, unless that shows them already."""
    has_one = chat[0]["role"] == "system"
    own = content_text(chat[0].get("content"))
    missing = (tool for tool in schemas if not has_one or usage_of(tool, False) not in own)
    if not (added := [usage_of(tool, in_full) for tool in missing]):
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
            for usage in (usage_of(tool, full) for tool in schemas for full in (True, False)):
                text = text.replace(f"\n{usage}", "")
            plain += [message | {"content": text[1:]}] if text else []
        elif role == "user" and isinstance(text, str) and text.startswith("Error: "):
            for in_tags, wording in PLAIN_WORDING.items():
                text = text.replace(f"Error: {in_tags}", f"Error: {wording}")
            plain.append(message | {"content": text})
        else:
            plain.append(message)
    return plain


def _sample_says_all(parameters: dict[str, Any]) -> bool:
    """tags.jinja has the same rule."""
    required = parameters.get("required", ())
    return parameters.keys() <= _OF_PLAIN_ARGUMENTS and all(
        isinstance(spec, dict)
        and spec.keys() <= _OF_A_PLAIN_ARGUMENT
        and spec.get("type") in _PLAIN_TYPES
        and (name in required or "default" in spec)
        for name, spec in parameters.get("properties", {}).items()
    )


def _placeholder(spec: Any) -> Any:
    spec = spec if isinstance(spec, dict) else {}  # `true` is a schema too
    if "default" in spec:
        return spec["default"]
    if "enum" in spec:
        return "|".join(map(str, spec["enum"]))
    samples = {"integer": 0, "number": 0.0, "boolean": False, "array": [], "object": {}}
    return samples.get(str(spec.get("type")), "...")
