"""Chats to imitate, in the layouts of OpenAI, ShareGPT and TRL."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mtrl.actions import parse_action
from mtrl.envs.tool_prompts import with_usage
from mtrl.errors import UsageError, unknown
from mtrl.files.records import Record, json_records, usable, with_floats
from mtrl.files.tables import field_name
from mtrl.types import Conversation, Message

_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant"},
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(_CALLING_ROLES, "assistant"),
}
_CONTENT = ("content", "value", "text")
_WEIGHT = ("weight", "train", "training", "loss", "loss_mask")
_TRAINED, _CONTEXT_ONLY = ("", "1", "1.0", "true"), ("0", "0.0", "false")
_UNUSED = ("image", "images", "documents", "chat_template_kwargs", "weight", "chosen", "rejected")


def read_chats(path: Path) -> Iterator[Conversation]:
    empty = True
    for chat in usable(path, json_records(path), _chat, _UNUSED):
        empty = False
        yield chat
    if empty:
        raise UsageError(f"{path}: holds no chats")


def _chat(record: Record, _: int) -> Conversation:
    if isinstance(record.value, list):
        record = Record(record.where, {"messages": record.value})
    chat = [_message(entry) for entry in _entries(record)]
    taught = [m for m in chat if m["role"] == "assistant" and m.get("weight") != 0]
    if not taught or chat[0]["role"] == "assistant":
        raise record.error("a chat needs a prompt, and then an assistant message to learn from")
    system = {"role": "system", "content": record.text("system", "system_prompt")}
    if system["content"] and chat[0] != system:
        if chat[0]["role"] == "system":
            raise record.error("its system field and its system message differ")
        chat.insert(0, system)
    tools = _listed(record, record.get("tools", "functions") or [], "tools")
    try:
        tools = [{"type": "function", "function": own.get("function", own)} for own in tools]
        return Conversation(with_usage(chat, tools), tools)
    except (TypeError, LookupError, AttributeError):
        raise record.error("each of its tools needs a name, and a schema as parameters") from None


def _entries(record: Record) -> list[Record]:
    for name in ("messages", "conversations"):
        if record.get(name) is not None:
            return record.children(name)
    entries = []
    for name, role in (("prompt", "user"), ("completion", "assistant")):
        value = record.get(name)
        if value is None:
            raise record.error('expected "messages", or "prompt" and "completion"')
        single = Record(record.where, {"role": role, "content": value})
        entries += record.children(name) if isinstance(value, list) else [single]
    return entries


def _message(entry: Record) -> Message:
    role = entry.text("role", "from").lower()
    if role not in _ROLES:
        raise entry.error(unknown("role", role, _ROLES))
    content, calls = entry.get(*_CONTENT), entry.get("tool_calls", "function_call")
    if role in _CALLING_ROLES:
        content, calls = "", content or "?"
    if not calls and not set(_CONTENT) & set(map(field_name, entry.value)):
        raise entry.error("a message needs content, or tool calls")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("text") is not None for part in content):
            raise entry.error("its content has a part that is not text")
    elif not isinstance(content, str):
        content = entry.as_text(content, "content")
    extras = {
        "tool_calls": calls and _listed(entry, calls, "tool calls"),
        "reasoning_content": entry.get("reasoning_content", "reasoning", "thinking"),
    }
    message = {"role": _ROLES[role], "content": content} | {k: v for k, v in extras.items() if v}
    if "tool_calls" in message and (problem := parse_action(message).error):
        raise entry.error(problem)
    if message["role"] != "assistant" or (weight := entry.text(*_WEIGHT).lower()) in _TRAINED:
        return message
    if weight not in _CONTEXT_ONLY:
        raise entry.error(f"a message's weight must be 0 or 1, not {weight:.20}")
    return message | {"weight": 0}


def _listed(record: Record, value: Any, name: str) -> list[Any]:
    """One object or several, which ShareGPT gives as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else with_floats(value)
    except (ValueError, RecursionError):
        raise record.error(f"its {name} are not valid JSON") from None
    return value if isinstance(value, list) else [value]
