"""Logs of an agent's calls to a model. Calls that extend each other are joined into one chat."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from mtrl.chat import spans
from mtrl.chat.actions import message_key
from mtrl.chat.apis import MALFORMED, UNFINISHED, Json, add_item, from_anthropic, function_tools
from mtrl.chat.reading import BadMessage, read_message, with_results_in_order
from mtrl.errors import UsageError, warn_once
from mtrl.files.records import Record, with_floats
from mtrl.types import Message

_REQUEST, _RESPONSE = ("request", "request_body"), ("response", "response_body")


@dataclass(frozen=True)
class _LoggedReply:
    message: Message
    tools: str
    """As JSON, which calls with the same tools share."""
    fields: Json
    """What else its record holds."""


@dataclass(frozen=True)
class _LoggedChat:
    where: str
    messages: list[Message]
    digests: list[bytes]
    """A hash of the chat up to each message."""


def demonstrations_in(source: object, records: Iterable[Record]) -> Iterator[Record]:
    """Each logged reply is taught once, and other turns are context. Other records pass through."""
    log, taught = _Log(), set[bytes]()
    yield from log.read(source, records)
    for chat in log.chats.values():
        messages, tools = list[Message](), Json()
        for message, digest in zip(chat.messages, chat.digests, strict=True):
            if reply := log.replies.get(digest):
                tools |= {tool["function"]["name"]: tool for tool in json.loads(reply.tools)}
            if reply and digest not in taught:
                taught.add(digest)
                thought = reply.message.get("reasoning_content")  # which clients often drop
                messages.append(message | ({"reasoning_content": thought} if thought else {}))
            else:
                messages.append(message | ({"weight": 0} if message["role"] == "assistant" else {}))
        fields = {"messages": messages, "tools": list(tools.values())}
        yield Record(chat.where, log.fields_of(chat) | fields)


def tasks_in(
    source: object, records: Iterable[Record], needs_answers: bool, takes_chats: bool
) -> Iterator[Record]:
    """A task is the first prompt of a chat, each once. Other records pass through."""
    log, seen = _Log(), set[bytes]()
    yield from log.read(source, records)
    for chat in log.chats.values():
        length = next(n for n, digest in enumerate(chat.digests) if digest in log.replies)
        if chat.digests[length - 1] in seen:
            continue
        seen.add(chat.digests[length - 1])
        opening, fields = chat.messages[:length], log.fields_of(chat)
        question = "\n".join(m["content"] for m in opening if m["role"] == "user")
        prompt = {"messages": opening} if takes_chats else {"question": question}
        task = {"reference": chat.messages[-1]["content"]} | fields | prompt
        if needs_answers and Record(chat.where, fields).get("answer", "answers") is None:
            warn_once(f"Warning: {source} has no answers, so each chat's last reply counts as one.")
            task["answer"] = task["reference"]
        yield Record(chat.where, task)


class _Log:
    """The calls may come in any order. Only the chats that no call extends are kept whole."""

    def __init__(self) -> None:
        self.chats: dict[bytes, _LoggedChat] = {}
        self.replies: dict[bytes, _LoggedReply] = {}
        self._extended, self._tools = set[bytes](), dict[str, str]()
        self._by_response_id: dict[str, list[Message]] = {}
        self._unanswered = 0

    def read(self, source: object, records: Iterable[Record]) -> Iterator[Record]:
        """It yields the records that are no part of a log, and a `BadRow` for each bad call."""
        has_other_records, is_a_log = False, False
        for record in records:
            try:
                was_taken = isinstance(record.value, Mapping) and self._take(record)
            except MALFORMED as error:
                cause = f"it lacks the field {error}" if isinstance(error, KeyError) else str(error)
                problem = f"the logged call cannot be read: {' '.join(cause.split()):.200}"
                record, was_taken = Record(record.where, record.error(problem)), False
            if was_taken:
                is_a_log = True
            else:
                has_other_records = True
                yield record
        if is_a_log and not (self.chats or has_other_records):
            raise UsageError(
                f"{source}: holds no call with a whole reply. A span needs the attributes "
                f"{spans.INPUT} and {spans.OUTPUT}, which are recorded only if you opt in"
            )
        if count := self._unanswered:
            warn_once(f"Warning: {source}: left out {count:,} calls that failed or were cut off.")

    def fields_of(self, chat: _LoggedChat) -> Json:
        replies = filter(None, map(self.replies.get, chat.digests))
        return {name: value for reply in replies for name, value in reply.fields.items()}

    def _take(self, record: Record) -> bool:
        if (found := spans.spans_in(record.value)) is not None:
            for call in filter(None, map(spans.call_in, with_floats(found))):
                self._add(record.where, *call, {})
            return True
        request, response = _body(record, _REQUEST), _body(record, _RESPONSE)
        if "question" in record.value and not isinstance(response, Mapping):
            return False
        if not (isinstance(request, Mapping) and request.keys() & {"messages", "input"}):
            return False
        fields = record.other_fields(_REQUEST, _RESPONSE)
        self._add(record.where, dict(request), response or {}, fields)
        return True

    def _add(self, where: str, request: Json, response: Any, fields: Json) -> None:
        if not isinstance(response, Mapping):
            raise BadMessage("its response is not one object. Log the whole reply of a stream")
        if response.get("data"):  # embeddings
            return
        prompt, replies = self._messages_of(request, dict(response))
        prompt = with_results_in_order(m for given in prompt for m in read_message(given))
        replies = [read_message({"role": "assistant"} | reply)[-1] for reply in replies]
        replies = [reply for reply in replies if reply["content"] or "tool_calls" in reply]
        self._unanswered += not replies
        if replies and not any(message["role"] == "user" for message in prompt):
            raise BadMessage("it has no message of the user's")
        tools = json.dumps(function_tools(request.get("tools") or request.get("functions")))
        for reply in replies:
            messages = [*prompt, reply]
            *beginnings, whole = digests = _digests(messages)
            self._extended.update(beginnings)
            for digest in beginnings:
                self.chats.pop(digest, None)
            if whole not in self._extended:
                self.chats.setdefault(whole, _LoggedChat(where, messages, digests))
            self.replies[whole] = _LoggedReply(reply, self._tools.setdefault(tools, tools), fields)

    def _messages_of(self, request: Json, response: Json) -> tuple[list[Message], list[Message]]:
        """The prompt, and the replies that were not broken off."""
        is_whole = (response.get("stop_reason") or response.get("status")) not in UNFINISHED
        if choices := response.get("choices"):
            whole = (choice for choice in choices if choice.get("finish_reason") not in UNFINISHED)
            return request["messages"], [choice["message"] for choice in whole]
        if content := response.get("content"):
            prompt = from_anthropic(request.get("system"), request["messages"])
            said = {"role": "assistant", "content": content}
            return prompt, from_anthropic(None, [said] * is_whole)
        if not response.get("output"):
            return [], []
        earlier, items = request.get("previous_response_id"), request["input"]
        if earlier and earlier not in self._by_response_id:
            raise BadMessage(f"the response {earlier!r:.60} that it extends is not above it")
        chat, turn = list(self._by_response_id[earlier]) if earlier else [], list[Message]()
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            add_item(chat, item, _refuse_an_item)
        for item in response["output"]:
            add_item(turn, item, _refuse_an_item)
        self._by_response_id[response.get("id", "")] = chat + turn
        system = from_anthropic(request.get("instructions"), [])
        return [*system, *chat, *turn[:-1]], turn[-1:] * is_whole


def _body(record: Record, names: tuple[str, ...]) -> Any:
    """Loggers keep it as an object or as JSON text, and some under `body`."""
    body = next((record.value[name] for name in names if record.value.get(name)), None)
    for _ in range(2):
        with suppress(ValueError):
            body = json.loads(body) if isinstance(body, str) else body
        body = (body.get("body") or body) if isinstance(body, Mapping) else body
    return with_floats(body)


def _digests(messages: list[Message]) -> list[bytes]:
    running, digests = hashlib.sha256(), []
    for message in messages:
        running.update(message_key(message).encode())
        digests.append(running.digest())
    return digests


def _refuse_an_item(kind: str) -> NoReturn:
    raise BadMessage(f"it has an item of the type {kind!r:.40}, which a chat cannot hold")
