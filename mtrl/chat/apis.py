"""Chats and tools as other APIs spell them, turned into those of OpenAI's Chat Completions.

The agents' endpoint and the reader of logs share it, so both show a model the same prompt.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from mtrl.errors import warn_once
from mtrl.runtime.servers import BROKEN_OFF
from mtrl.text import encodable
from mtrl.types import Message

Json = dict[str, Any]
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What these functions raise for JSON of another shape."""
CUT_SHORT = ("length", "model_length", "max_tokens", "model_context_window_exceeded")
"""How servers say that a token limit ended a reply."""
UNFINISHED = (*CUT_SHORT, *BROKEN_OFF, "incomplete", "failed", "refusal")
"""The finish reasons and statuses of a reply that the model did not end by itself."""


class _Parameters(BaseModel):
    model_config = ConfigDict(extra="allow")

    properties: Mapping[str, Json | bool] = {}
    required: list[str] = []


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @property
    def schema_(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        _Parameters.model_validate(parameters)
        about = {"name": encodable(self.name), "description": encodable(self.description or "")}
        strict = {} if self.strict is None else {"strict": self.strict}
        return {"type": "function", "function": about | {"parameters": parameters} | strict}


def function_tools(tools: list[Json] | None) -> list[Json]:
    """Any API's tools as checked function schemas. A provider's built-in tools are left out."""
    functions = []
    for tool in tools or ():
        if tool.get("input_schema") is not None:
            functions.append(tool | {"parameters": tool["input_schema"]})
        elif tool.get("type") in (None, "function"):
            functions.append(tool.get("function") or tool)
        else:
            warn_once("Warning: mtrl cannot honour the agent's tools that are not functions.")
    return [_Function.model_validate(function).schema_ for function in functions]


def nested(flat: Json) -> Json:
    """Chat Completions puts the fields of a typed object under the name of its type."""
    return {"type": flat["type"], flat["type"]: {k: v for k, v in flat.items() if k != "type"}}


def from_anthropic(system: str | list[Json] | None, messages: list[Json]) -> list[Message]:
    if isinstance(system, list):
        system = "\n\n".join(block["text"] for block in system)
    chat = [{"role": "system", "content": system}] if system else []
    return chat + [message for given in messages for message in _from_blocks(given)]


def add_item(chat: list[Message], item: Json, on_other: Callable[[str], None]) -> None:
    """In the Responses API a turn's thought, text and calls are items of their own."""
    kind, turn = item.get("type") or "message", Message()
    if kind == "function_call_output":
        chat.append(_result(item["call_id"], item["output"]))
    elif kind == "message" and item["role"] != "assistant":
        chat.append({"role": item["role"], "content": _content(item["content"])})
    elif kind == "message":
        turn = {"content": _content(item["content"])}
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        turn = {"reasoning_content": "".join(part["text"] for part in parts)}
    elif kind == "function_call":
        turn = {"tool_calls": [_call(item["call_id"], item["name"], item["arguments"])]}
    else:
        on_other(kind)
    if not turn:
        return
    last = chat[-1] if chat and chat[-1]["role"] == "assistant" else None
    if last is None or (kind != "function_call" and last.keys() & {"content", "tool_calls"}):
        chat.append({"role": "assistant", **turn})
    elif kind == "function_call":
        chat[-1] = last | {"tool_calls": [*last.get("tool_calls", ()), *turn["tool_calls"]]}
    else:
        chat[-1] = last | turn


def _from_blocks(given: Json) -> Iterator[Message]:
    """Anthropic puts the results of calls into the user's message."""
    if not isinstance(given["content"], list):
        yield {"role": given["role"], "content": given["content"]}
        return
    message, rest, has_results = {"role": given["role"]}, [], False
    for block in given["content"]:
        if block["type"] == "tool_result":
            has_results = True
            yield _result(block["tool_use_id"], block.get("content") or "")
        elif block["type"] == "tool_use":
            arguments = json.dumps(block["input"], ensure_ascii=False)
            call = _call(block["id"], block["name"], arguments)
            message["tool_calls"] = [*message.get("tool_calls", ()), call]
        elif block["type"] == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + block["thinking"]
        elif block["type"] != "redacted_thinking":
            rest.append(block)
    if rest or not has_results:
        yield message | {"content": _content(rest) or (None if "tool_calls" in message else "")}


def _call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call_id: str, content: Any) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": _content(content)}


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    parts = list(map(_part, content))
    is_text = all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_text else parts


def _part(part: Json) -> Json:
    kind, source = part["type"], part.get("source") or {}
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    if kind in ("text", "input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    if kind == "document" and source.get("type") == "text":
        return {"type": "text", "text": source["data"]}
    if kind == "document" and source.get("type") == "base64":
        return nested({"type": "file", "filename": "document.pdf", "file_data": url})
    if kind == "image" and source.get("type") in ("base64", "url"):
        return nested({"type": "image_url", "url": url})
    if kind == "input_image" and part.get("image_url"):
        detail = part.get("detail") or "auto"
        return nested({"type": "image_url", "url": part["image_url"], "detail": detail})
    return nested(part | {"type": "file"}) if kind == "input_file" else part
