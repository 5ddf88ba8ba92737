"""The one reader of chats, for tasks, demonstrations and agents.

It takes the spellings of OpenAI, Anthropic, ShareGPT and LLaMA-Factory, and gives OpenAI's.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from mtrl.chat.actions import content_text, parse_action
from mtrl.errors import unknown
from mtrl.types import ROLES, Message, Tools

_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ROLES},
    **{"developer": "system", "human": "user", "gpt": "assistant"},
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(_CALLING_ROLES, "assistant"),
}
_SPELLINGS = {
    **{"from": "role", "value": "content", "text": "content", "function_call": "tool_calls"},
    **dict.fromkeys(["reasoning", "thinking"], "reasoning_content"),
}
_FIELDS = {*_SPELLINGS, *_SPELLINGS.values()}
_THOUGHTS, _CALLS = ("reasoning", "thinking"), ("tool_call", "tool_use")
_NO_RESULT = "Error: there is no result."


class BadMessage(ValueError):
    pass


def _refuse(kind: str) -> None:
    raise BadMessage(f"its content has a part that is not text, of the type {kind!r:.40}")


def read_message(given: Any, on_other_part: Callable[[str], None] = _refuse) -> list[Message]:
    """A message with tool results among its parts becomes several. Unknown fields are kept."""
    if not isinstance(given, Mapping):
        raise BadMessage(f"a message is an object with a role and content, not {given!r:.60}")
    message: Message = {}
    for key, value in given.items():
        name = plain if (plain := str(key).strip().lower()) in _FIELDS else key
        if value not in (None, []) and not message.get(name := _SPELLINGS.get(name, name)):
            message[name] = value
    if (role := str(message.get("role", "")).strip().lower()) not in _ROLES:
        raise BadMessage(unknown("role", role, _ROLES))
    content, results = message.get("content", ""), list[Message]()
    if role in _CALLING_ROLES:
        content, message["tool_calls"] = "", content or "?"
    if "tool_calls" in message:
        message["tool_calls"] = listed(message["tool_calls"], "tool calls")
    if isinstance(content, Mapping):
        raise BadMessage(f"content must be text, not {content!r:.60}")
    if isinstance(content, list):
        content = "".join(_take_part(part, message, results, on_other_part) for part in content)
    message |= {"role": _ROLES[role], "content": content_text(str(content))}
    return [*results, message] if message["content"] or not results else results


def listed(value: Any, name: str) -> list[Any]:
    """One object or several, which ShareGPT gives as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadMessage(f"its {name} are not valid JSON") from None
    return list(value) if isinstance(value, list | tuple) else [value]


def arranged(chat: Iterable[Message], tools: Tools = ()) -> list[Message]:
    """As a model would have met it: whole turns, calls without padding, and results in order."""
    turns: list[Message] = []
    for message in chat:
        if message["role"] == "assistant" and turns and _is_one_turn(turns[-1], message):
            turns[-1] = _joined(turns[-1], _without_padding(message, tools))
        else:
            turns.append(_without_padding(message, tools))
    return with_results_in_order(turns)


def with_results_in_order(chat: Iterable[Message]) -> list[Message]:
    """Chat templates pair results with calls by their places, and ignore `tool_call_id`."""
    ordered: list[Message] = []
    for are_results, run in groupby(chat, lambda message: message["role"] == "tool"):
        messages = list(run)
        ordered += _by_their_calls(messages, ordered[-1]) if are_results and ordered else messages
    return ordered


def without_nulls(schema: Any) -> Any:
    """Arrow gives each row's objects the keys of all the others, as nulls."""
    if isinstance(schema, list):
        return list(map(without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    kept = ("default", "const") if _allows_null(schema) else ()
    return {k: without_nulls(v) for k, v in schema.items() if v is not None or k in kept}


def _take_part(
    part: Any, message: Message, results: list[Message], on_other: Callable[[str], None]
) -> str:
    """It returns the part's text. A thought or a call goes into `message`."""
    if not isinstance(part, Mapping):
        return str(part)
    kind = str(part.get("type") or "text")
    text = next((part[k] for k in ("text", "value", "thinking") if part.get(k) is not None), None)
    if kind in _CALLS:
        function = {"name": part.get("name"), "arguments": part.get("input")}
        calls = (
            listed(text, "tool calls") if text else [{"id": part.get("id"), "function": function}]
        )
        message["tool_calls"] = [*message.get("tool_calls", ()), *calls]
    elif kind == "tool_result":
        result = {"role": "tool", "tool_call_id": part.get("tool_use_id")}
        results += read_message(result | {"content": part.get("content")}, on_other)
    elif kind in _THOUGHTS and text is not None:
        message["reasoning_content"] = message.get("reasoning_content", "") + str(text)
    elif kind.endswith("text") and text is not None:
        return str(text)
    else:
        on_other(kind)
    return ""


def _is_one_turn(first: Message, second: Message) -> bool:
    return bool(first["role"] == "assistant" and first.get("weight") == second.get("weight"))


def _joined(first: Message, second: Message) -> Message:
    joined = first | second
    for name in joined.keys() & {"content", "reasoning_content"}:
        texts = (content_text(half.get(name)) for half in (first, second))
        joined[name] = "\n\n".join(filter(None, texts))
    calls = [*(first.get("tool_calls") or ()), *(second.get("tool_calls") or ())]
    return joined | ({"tool_calls": calls} if calls else {})


def _by_their_calls(results: list[Message], asked: Message) -> Sequence[Message]:
    if len(asked.get("tool_calls") or ()) < 2:
        return results
    calls = parse_action(asked).calls
    for field, keys in (("tool_call_id", [c.id for c in calls]), ("name", [c.name for c in calls])):
        given = [result.get(field, "") for result in results]
        if all(key and keys.count(key) == given.count(key) == 1 for key in given):
            by_place = dict(zip(map(keys.index, given), results, strict=True))
            return [
                by_place.get(n) or {"role": "tool", field: keys[n], "content": _NO_RESULT}
                for n in range(max(by_place) + 1)
            ]
    return results


def _without_padding(message: Message, tools: Tools) -> Message:
    """Arguments that are JSON text cannot have been padded."""
    if not isinstance(message.get("tool_calls"), list):
        return message
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}

    def clean(call: Any) -> Any:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            return call | {"function": clean(call["function"])}
        if not (isinstance(call, dict) and isinstance(call.get("arguments"), dict)):
            return call
        return call | {
            "arguments": _without_padded_nulls(
                call["arguments"], schemas.get(str(call.get("name")))
            )
        }

    return message | {"tool_calls": list(map(clean, message["tool_calls"]))}


def _without_padded_nulls(value: Any, schema: Any) -> Any:
    """The value without the nulls that its schema neither requires nor allows."""
    schema = schema if isinstance(schema, dict) else {}
    for other in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        schema = other | schema if isinstance(other, dict) else schema
    if isinstance(value, list):
        return [_without_padded_nulls(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    properties, required = schema.get("properties") or {}, schema.get("required") or ()
    return {
        name: _without_padded_nulls(item, properties.get(name))
        for name, item in value.items()
        if item is not None or name in required or _allows_null(properties.get(name))
    }


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds, others = schema.get("type"), [*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ())]
    is_named = kinds == "null" or (isinstance(kinds, list) and "null" in kinds)
    return is_named or schema.get("nullable") is True or any(map(_allows_null, others))
