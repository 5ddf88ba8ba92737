"""Chats to imitate, in the layouts of OpenAI, ShareGPT and TRL, or as a log of calls."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from mtrl.chat.actions import BAD_CALL, CALL_FORM, parse_action
from mtrl.chat.call_logs import demonstrations_in
from mtrl.chat.reading import BadMessage, arranged, listed, read_message, without_nulls
from mtrl.errors import UsageError, warn_once
from mtrl.files.records import Record, json_records, usable
from mtrl.files.tables import field_name
from mtrl.types import Conversation, Message, Tools

_CONTENT = {"content", "value", "text", "tool_calls", "function_call"}
_WEIGHT = ("weight", "train", "training", "loss", "loss_mask")
_TRAINED, _CONTEXT_ONLY = ("", "1", "1.0", "true"), ("0", "0.0", "false")
_UNUSED = ("image", "images", "documents", "chat_template_kwargs", "weight", "chosen", "rejected")


def read_chats(path: Path, usual_tools: Tools = ()) -> Iterator[Conversation]:
    """The calls of a chat that names no tools are taken to be of `usual_tools`."""
    kept = rejected = 0
    records = demonstrations_in(path, json_records(path))
    for chat in usable(path, records, partial(_chat, usual_tools), _UNUSED):
        if chat:
            kept += 1
            yield chat
        else:
            rejected += 1
    if not kept:
        raise UsageError(f"{path}: holds no chats{' whose label is true' * bool(rejected)}")
    if rejected:
        warn_once(f"Warning: left out {rejected:,} chats of {path} whose label is false.")


def _chat(usual_tools: Tools, record: Record, _: int) -> Conversation | None:
    if isinstance(record.value, list):
        record = Record(record.where, {"messages": record.value})
    if _is_rejected(record):
        return None
    chat = [m for entry, is_taught in _entries(record) for m in _messages(entry, is_taught)]
    taught = [m for m in chat if m["role"] == "assistant" and m.get("weight") != 0]
    if not taught or chat[0]["role"] == "assistant":
        raise record.error("a chat needs a prompt, and then an assistant message to learn from")
    if system := record.text("system", "system_prompt"):
        if chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": system})
        elif chat[0]["content"].strip() != system:
            raise record.error("its system field and its system message differ")
    try:
        tools = without_nulls(listed(record.get("tools", "functions") or [], "tools"))
        tools = [{"type": "function", "function": tool.get("function", tool)} for tool in tools]
        return Conversation(arranged(chat, tools or usual_tools), tools)
    except BadMessage as problem:
        raise record.error(str(problem)) from None
    except (TypeError, LookupError, AttributeError):
        raise record.error("each of its tools needs a name, and a schema as parameters") from None


def _is_rejected(record: Record) -> bool:
    """Preference data, such as KTO's, labels the replies that are not to be imitated."""
    label = str(record.get("label", "kto_tag")).strip().lower()
    if label in ("0", "0.0"):
        raise UsageError(
            f"{record.where}: its label is 0. Write false if the reply is a bad one, which is then "
            "left out; otherwise rename that field"
        )
    return label == "false"


def _entries(record: Record) -> Iterator[tuple[Record, bool]]:
    """Each message, and whether it may carry loss. As in TRL, no part of a prompt does."""
    for name in ("messages", "conversations"):
        if record.get(name) is not None:
            yield from ((entry, True) for entry in record.children(name))
            return
    for name, role in (("prompt", "user"), ("completion", "assistant")):
        value = record.get(name)
        if value is None:
            raise record.error('expected "messages", or "prompt" and "completion"')
        single = Record(record.where, {"role": role, "content": value})
        for entry in record.children(name) if isinstance(value, list) else [single]:
            yield entry, name == "completion"


def _messages(entry: Record, is_taught: bool) -> list[Message]:
    weight = entry.text(*_WEIGHT, "loss_weight").lower()
    fields = entry.value if isinstance(entry.value, Mapping) else {}
    try:
        *results, message = read_message({k: v for k, v in fields.items() if k not in _WEIGHT})
    except BadMessage as problem:
        raise entry.error(str(problem)) from None
    if not _CONTENT & set(map(field_name, fields)):
        raise entry.error("a message needs content, or tool calls")
    if "tool_calls" in message and (problem_of_a_call := parse_action(message).error):
        raise entry.error(problem_of_a_call.replace(BAD_CALL, CALL_FORM))
    if message["role"] == "assistant" and weight not in _TRAINED + _CONTEXT_ONLY:
        raise entry.error(f"a message's weight must be 0 or 1, not {weight:.20}")
    is_context = message["role"] == "assistant" and (weight in _CONTEXT_ONLY or not is_taught)
    return [*results, message | ({"weight": 0} if is_context else {})]
