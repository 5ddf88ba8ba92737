"""OpenTelemetry's GenAI spans, as OTLP's JSON or as the console exporter prints them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from mtrl.chat.apis import UNFINISHED, Json, from_anthropic

INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_MODEL_CALLS = (None, "chat", "generate_content", "text_completion")
_ONLY_IN_SPANS = {"spanId", "span_id", "traceId", "trace_id", "parent_id", "start_time"}


def spans_in(record: Mapping[str, Any]) -> list[Json] | None:
    """None if the record is neither a span nor a batch of them."""
    if batch := _field(record, "resourceSpans", "resource_spans"):
        scopes = (s for resource in batch for s in _field(resource, "scopeSpans", "scope_spans"))
        return [span for scope in scopes for span in _field(scope, "spans")]
    if "attributes" not in record or record.keys() & {"question", "prompt", "messages"}:
        return None
    is_a_span = record.keys() & _ONLY_IN_SPANS or "gen_ai." in str(record["attributes"])
    return [dict(record)] if is_a_span else None


def call_in(span: Json) -> tuple[Json, Json] | None:
    """Its request and response, as Chat Completions has them. None if it holds no model's call."""
    attributes: Json = {}
    for holder in (*_field(span, "events"), span):  # the content may be on either
        given = holder.get("attributes") or {}
        attributes |= given if isinstance(given, Mapping) else _pairs(given)
    if INPUT not in attributes or attributes.get("gen_ai.operation.name") not in _MODEL_CALLS:
        return None

    def listed(name: str) -> Any:
        value = attributes.get(name) or []
        return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] == "[" else value

    messages, system = list(_messages(listed(INPUT))), listed("gen_ai.system_instructions")
    if not (messages and messages[0]["role"] == "system"):  # some libraries give it twice
        messages[:0] = from_anthropic(
            system if isinstance(system, str) else list(map(_block, system)), []
        )
    whole = [reply for reply in listed(OUTPUT) if reply.get("finish_reason") not in UNFINISHED]
    request = {"messages": messages, "tools": listed("gen_ai.tool.definitions")}
    return request, {"choices": [{"message": message} for message in _messages(whole)]}


def _field(holder: Mapping[str, Any], *spellings: str) -> Any:
    return next(filter(None, map(holder.get, spellings)), [])


def _pairs(pairs: list[Json]) -> Json:
    return {pair["key"]: _unwrapped(pair.get("value") or {}) for pair in pairs}


def _unwrapped(value: Json) -> Any:
    """OTLP names the type of every value."""
    kind = next(iter(value), "")
    inner: Any = value.get(kind)
    if kind.startswith("array"):
        return list(map(_unwrapped, _field(inner, "values")))
    if kind.startswith("kvlist"):
        return _pairs(_field(inner, "values"))
    return int(inner) if kind.startswith("int") else inner


def _messages(given: list[Json]) -> Iterator[Json]:
    """Their parts are close to Anthropic's blocks."""
    for message in given:
        content = list(map(_block, message["parts"])) if "parts" in message else message["content"]
        yield from from_anthropic(None, [{"role": message["role"], "content": content}])


def _block(part: Json) -> Json:
    kind = part["type"]
    if kind == "text":
        return {"type": "text", "text": part["content"]}
    if kind in ("reasoning", "thinking"):
        return {"type": "thinking", "thinking": part.get("content") or ""}
    if kind == "tool_call":
        arguments = part.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return {"type": "tool_use", "id": part.get("id"), "name": part["name"], "input": arguments}
    if kind == "tool_call_response":
        result = part["response"] if "response" in part else part["result"]
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        return {"type": "tool_result", "tool_use_id": part.get("id"), "content": text}
    return {"type": kind}
