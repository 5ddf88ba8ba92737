"""OpenAI's Responses API, which its Agents SDK uses. Its items become chat messages, and back."""

import time
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from mtrl.envs.agent.chat_completions import Body, Json, note_unhonoured
from mtrl.envs.agent.exchange import Exchange, ModelReply, Refused, Request
from mtrl.types import Message


class ResponsesBody(Body):
    id_prefix = "resp_"

    input: str | list[Json] = Field(default_factory=list)
    instructions: str | None = None
    tools: list[Json] | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    previous_response_id: str | None = None
    conversation: Any = None
    text: Json | None = None

    def parameters(self) -> Json:
        choice, form = self.tool_choice, (self.text or {}).get("format")
        if isinstance(choice, dict):
            tools = {"tools": list(map(_nested, choice["tools"]))} if "tools" in choice else {}
            choice = _nested(choice | tools)
        if form and form["type"] == "json_schema":
            form = _nested(form)
        return super().parameters() | {"tool_choice": choice, "response_format": form}

    def request(self, exchange: Exchange) -> Request:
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
            _add(chat, _referred_to(item, exchange) if _is_a_reference(item) else item)
        if not chat:
            raise Refused("The input is empty.")
        request = self._request(exchange, chat, self.tools or [], max_tokens=self.max_output_tokens)
        request.has_instructions = bool(self.instructions)
        return request

    def reply(self, request: Request, answer: ModelReply) -> Json:
        is_cut = answer.finish_reason == "length"
        read, written = answer.prompt_tokens, answer.completion_tokens
        return {
            "id": request.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(_items(request.id, answer.message)),
            **{"tools": self.tools or [], "tool_choice": "auto", "parallel_tool_calls": True},
            "usage": {
                **{"input_tokens": read, "output_tokens": written, "total_tokens": read + written},
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    def events(self, request: Request, answer: ModelReply) -> Iterator[Json | str]:
        for number, (kind, fields) in enumerate(_events(self.reply(request, answer))):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _nested(flat: Json) -> Json:
    """Chat Completions puts the fields of a typed object under the name of its type."""
    return {"type": flat["type"], flat["type"]: {k: v for k, v in flat.items() if k != "type"}}


def _is_a_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _referred_to(reference: Json, exchange: Exchange) -> Json:
    for request in reversed(exchange.answered):
        for item in _items(request.id, request.answer.result().message):
            if item["id"] == reference["id"]:
                return item
    raise Refused(f"This episode has no item with the id {reference['id']!r:.80}.", status=404)


def _add(chat: list[Message], item: Json) -> None:
    """A turn's thought, text and calls are items of their own, and become one message."""
    kind, turn = item.get("type", "message"), Message()
    if kind == "function_call_output":
        chat.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
    elif kind == "message" and item["role"] != "assistant":
        chat.append({"role": item["role"], "content": item["content"]})
    elif kind == "message":
        turn = {"content": item["content"]}
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        turn = {"reasoning_content": "".join(part["text"] for part in parts)}
    elif kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        turn = {"tool_calls": [{"id": item["call_id"], "type": "function", "function": function}]}
    else:
        note_unhonoured(f"input items of the type {kind!r:.40}")
    if not turn:
        return
    last = chat[-1] if chat and chat[-1]["role"] == "assistant" else None
    if last is None or (kind != "function_call" and last.keys() & {"content", "tool_calls"}):
        chat.append({"role": "assistant", **turn})
    elif kind == "function_call":
        chat[-1] = last | {"tool_calls": [*last.get("tool_calls", ()), *turn["tool_calls"]]}
    else:
        chat[-1] = last | turn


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
