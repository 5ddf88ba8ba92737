"""OpenAI's Responses API, which its Agents SDK uses. Its items become chat messages, and back."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field

from mtrl.chat.apis import Json, add_item, nested
from mtrl.envs.agent.chat_completions import Body, ChatBody, note_unhonoured
from mtrl.envs.agent.exchange import Exchange, ModelReply, Refused, Request
from mtrl.types import Message


class ResponsesBody(Body):
    id_prefix = "resp_"

    input: str | list[Json] = Field(default_factory=list)
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    previous_response_id: str | None = None
    conversation: Any = None
    text: Json | None = None
    reasoning: Json | None = None
    truncation: str | None = None
    include: Any = None

    def as_chat(self, exchange: Exchange) -> ChatBody:
        if self.truncation == "auto":
            note_unhonoured("parameter truncation")
        choice, text = self.tool_choice, self.text or {}
        if isinstance(choice, dict):
            tools = {"tools": list(map(nested, choice["tools"]))} if "tools" in choice else {}
            choice = nested(choice | tools)
        form = text.get("format")
        fields = {
            "messages": self._messages(exchange),
            "tools": self.tools,
            "tool_choice": choice,
            "max_tokens": self.max_output_tokens,
            "response_format": nested(form) if form and form["type"] == "json_schema" else form,
            "verbosity": text.get("verbosity"),
            "reasoning_effort": (self.reasoning or {}).get("effort"),
            "n": None,
        }
        return ChatBody.model_validate((self.model_extra or {}) | fields)

    def requests(self, exchange: Exchange) -> list[Request]:
        [request] = super().requests(exchange)
        request.has_instructions = bool(self.instructions)
        return [request]

    def reply(self, name: str, answers: Sequence[ModelReply]) -> Json:
        [answer] = answers
        is_cut = answer.finish_reason == "length"
        read, written = answer.prompt_tokens, answer.completion_tokens
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(_items(name, answer.message)),
            **{"tools": self.tools or [], "tool_choice": "auto", "parallel_tool_calls": True},
            "usage": {
                **{"input_tokens": read, "output_tokens": written, "total_tokens": read + written},
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    def events(self, name: str, answers: Sequence[ModelReply]) -> Iterator[Json | str]:
        for number, (kind, fields) in enumerate(_events(self.reply(name, answers))):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}

    def _messages(self, exchange: Exchange) -> list[Message]:
        if self.conversation:
            raise Refused("Conversations are not stored; use previous_response_id.", "unsupported")
        chat = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if self.previous_response_id:
            earlier = exchange.answered[exchange.turn_of(self.previous_response_id)]
            chat += [*earlier.messages[earlier.has_instructions :], earlier.answer.result().message]
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        for item in items:
            given = _referred_to(item, exchange) if _is_a_reference(item) else item
            add_item(chat, given, lambda kind: note_unhonoured(f"items of the type {kind!r:.40}"))
        if not chat:
            raise Refused("The input is empty.")
        return chat


def _is_a_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _referred_to(reference: Json, exchange: Exchange) -> Json:
    for request in reversed(exchange.answered):
        for item in _items(request.id, request.answer.result().message):
            if item["id"] == reference["id"]:
                return item
    raise Refused(f"This episode has no item with the id {reference['id']!r:.80}.", status=404)


def _items(response: str, message: Message) -> Iterator[Json]:
    calls, done = message.get("tool_calls", ()), {"status": "completed"}
    if thought := message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": thought}]
        yield {"type": "reasoning", "id": f"rs_{response}", "summary": [], "content": content}
    if message["content"] or not calls:
        parts = [{"type": "output_text", "text": message["content"], "annotations": []}]
        yield {
            "type": "message",
            "id": f"msg_{response}",
            "role": "assistant",
            "content": parts,
        } | done
    for call in calls:
        about = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"]}
        yield about | call["function"] | done


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": response | begun}
    for index, item in enumerate(response["output"]):
        place: Json = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield "function_call_arguments.done", place | whole
        elif item["type"] == "message":
            [part], place = item["content"], place | {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
