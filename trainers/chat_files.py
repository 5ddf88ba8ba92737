"""Chats in JSON Lines, as OpenAI, TRL and ShareGPT write them."""

from collections.abc import Iterator
from pathlib import Path

from mtrl.actions import parse_action
from mtrl.errors import UsageError, unknown
from mtrl.files.records import Record, json_records
from mtrl.types import Message

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "observation": "tool"},
}


def read_chats(path: Path) -> Iterator[list[Message]]:
    empty = True
    for record in json_records(path):
        chat = [_message(entry) for entry in _entries(record)]
        roles = [message["role"] for message in chat]
        if "assistant" not in roles or roles[0] == "assistant":
            raise record.error("a chat needs a prompt, and then an assistant message to learn from")
        empty = False
        yield chat
    if empty:
        raise UsageError(f"{path}: holds no chats")


def _entries(record: Record) -> list[Record]:
    if isinstance(record.value, list):
        record = Record(record.where, {"messages": record.value})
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
    content = entry.get("content", "value")
    if not isinstance(content, str | list):
        content = entry.as_text(content, "content")
    extras = {name: entry.get(name) for name in ("tool_calls", "reasoning_content")}
    message = {"role": _ROLES[role], "content": content} | {k: v for k, v in extras.items() if v}
    if "tool_calls" in message and (problem := parse_action(message).error):
        raise entry.error(problem)
    return message
