"""Anthropic's Messages API: its requests, replies and streams."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import Field

from mtrl.chat.actions import message_text
from mtrl.chat.apis import Json, from_anthropic, function_tools, nested
from mtrl.envs.agent.chat_completions import Body, ChatBody, note_unhonoured
from mtrl.envs.agent.exchange import Exchange, ModelReply, Refused
from mtrl.types import Message

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"tool_calls": "tool_use", "length": "max_tokens"}
_SAMPLING = ("temperature", "top_p", "top_k")
_CHANGE_NOTHING = ("metadata", "cache_control", "service_tier", "inference_geo", "speed")
_CHARS_PER_TOKEN = 4
# About what a chat template adds to each message, to a whole prompt, and to explain tool calls.
_TOKENS_PER_MESSAGE, _TOKENS_PER_PROMPT, _TOKENS_FOR_TOOL_USE = 5, 25, 100


class MessagesBody(Body):
    id_prefix = "msg_"

    messages: list[Json] = Field(min_length=1)
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[str] | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None
    """Older clients' name for `output_config.format`."""

    def as_chat(self, exchange: Exchange) -> ChatBody:
        if self.messages[-1].get("role") == "assistant":
            raise Refused("mtrl takes no prefill: end with a user's message.", "unsupported")
        others, output = self.model_extra or {}, self.output_config or {}
        for name in sorted(others.keys() - {*_SAMPLING, *_CHANGE_NOTHING}):
            note_unhonoured(f"parameter {name}")
        if "budget_tokens" in (self.thinking or {}):
            note_unhonoured("parameter budget_tokens")
        fields = {name: others.get(name) for name in _SAMPLING} | {
            "model": self.model,
            "messages": from_anthropic(self.system, self.messages),
            "tools": function_tools(self.tools) or None,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "reasoning_effort": output.get("effort"),
        }
        if form := output.get("format") or self.output_format:
            fields["response_format"] = nested(form | {"name": "output", "strict": True})
        if choice := self.tool_choice:
            named = nested({"type": "function", "name": choice.get("name")})
            fields["tool_choice"] = named if choice["type"] == "tool" else _CHOICES[choice["type"]]
            if choice.get("disable_parallel_tool_use"):
                fields["parallel_tool_calls"] = False
        return ChatBody.model_validate(fields)

    def count_tokens(self, exchange: Exchange) -> int:
        """An environment has no tokenizer, so this estimates from the latest prompt's count."""
        body = self.as_chat(exchange)
        estimate = _estimated_tokens(body.messages, body.tools or [])
        for request in exchange.answered[-1:]:
            if request.answer.done() and (tokens := request.answer.result().prompt_tokens):
                latest = _estimated_tokens(request.messages, request.tools)
                scale = tokens / latest
                if estimate > latest:  # a scale below 1 may come from a short template alone
                    return math.ceil(tokens + (estimate - latest) * max(scale, 1))
                return round(estimate * scale)
        return math.ceil(estimate)

    def reply(self, name: str, answers: Sequence[ModelReply]) -> Json:
        [answer] = answers
        stopped = "stop_sequence" if answer.stop_text else "end_turn"
        reason = _STOP_REASONS.get(answer.finish_reason, stopped)
        return {
            **{"id": name, "type": "message", "role": "assistant", "model": self.model},
            "content": list(self._blocks(answer.message)),
            "stop_reason": reason,
            "stop_sequence": answer.stop_text if reason == "stop_sequence" else None,
            "usage": {
                **{"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens},
                **{"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0},
            },
        }

    def events(self, name: str, answers: Sequence[ModelReply]) -> Iterator[Json | str]:
        message = self.reply(name, answers)
        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        begun = {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
        yield {"type": "message_start", "message": message | dict.fromkeys(ending) | begun}
        for index, block in enumerate(message["content"]):
            empty, deltas = _in_pieces(block)
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def _blocks(self, message: Message) -> Iterator[Json]:
        """An agent that has not asked for thinking takes the first block for the reply."""
        calls = message.get("tool_calls") or ()
        wants_thought = self.thinking and self.thinking.get("type") != "disabled"
        if wants_thought and (thought := message.get("reasoning_content")):
            yield {"type": "thinking", "thinking": thought, "signature": "unsigned"}
        if (text := message.get("content") or "").strip() or not calls:
            yield {"type": "text", "text": text}
        for call in calls:
            use = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}
            yield use | {"input": json.loads(call["function"]["arguments"] or "{}")}


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """The fields that are empty when a block begins, and the deltas that fill them."""
    if block["type"] == "tool_use":
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        return {"input": {}}, [delta]
    keys = [key for key in block if key != "type"]
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]


def _estimated_tokens(messages: list[Any], tools: list[Json]) -> float:
    chars = sum(len(message_text(message)) for message in messages) + len(json.dumps(tools))
    template = _TOKENS_PER_PROMPT + _TOKENS_PER_MESSAGE * len(messages)
    return chars / _CHARS_PER_TOKEN + template + (_TOKENS_FOR_TOOL_USE if tools else 0)
