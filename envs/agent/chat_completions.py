"""OpenAI's Chat Completions API: its requests, replies and streams."""

import secrets
import time
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from mtrl.chat.reading import read_message, with_results_in_order
from mtrl.envs.agent.exchange import Exchange, ModelReply, Request
from mtrl.errors import warn_once
from mtrl.text import encodable
from mtrl.types import Message

Json = dict[str, Any]
_CHANGE_NOTHING = {
    *("model", "stream", "stream_options", "user", "metadata", "store", "include", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
}
_NEUTRAL: Json = {
    **{"n": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "logprobs": False},
    "truncation": "disabled",
}


class Body(BaseModel):
    """What both APIs share."""

    model_config = ConfigDict(extra="allow")
    id_prefix: ClassVar[str]

    model: str = ""
    stream: bool | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None

    def parameters(self) -> Json:
        """What shapes the reply, in Chat Completions' form. None stands for one not sent."""
        return {"tool_choice": self.tool_choice, "parallel_tool_calls": self.parallel_tool_calls}

    def request(self, exchange: Exchange) -> Request:
        raise NotImplementedError

    def reply(self, request: Request, answer: ModelReply) -> Json:
        raise NotImplementedError

    def events(self, request: Request, answer: ModelReply) -> Iterator[Json | str]:
        """A turn is sampled whole, and so each of its parts is one piece of the stream."""
        raise NotImplementedError

    def _request(
        self, exchange: Exchange, messages: list[Message], tools: list[Json], **limits: Any
    ) -> Request:
        for name, value in (self.model_extra or {}).items():
            if name not in _CHANGE_NOTHING and value not in (None, {}, [], _NEUTRAL.get(name)):
                note_unhonoured(f"parameter {name}")
        functions = [tool for tool in tools if tool.get("type", "function") == "function"]
        if len(functions) < len(tools):
            note_unhonoured("tools that are not functions")
        schemas = [_Function.model_validate(f.get("function", f)).schema_ for f in functions]
        plain = with_results_in_order(chain(*exchange.read_messages.of(messages, _read)))
        sent = {name: value for name, value in self.parameters().items() if value is not None}
        name = self.id_prefix + secrets.token_hex(12)
        return Request(name, plain, schemas, parameters=sent, **limits)


class ChatBody(Body):
    id_prefix = "chatcmpl-"

    messages: list[Any] = Field(min_length=1)
    tools: list[Json] | None = None
    stop: str | Annotated[list[str], Field(max_length=64)] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream_options: Json | None = None
    response_format: Json | None = None

    def parameters(self) -> Json:
        return super().parameters() | {"response_format": self.response_format}

    def request(self, exchange: Exchange) -> Request:
        stop = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))
        most = self.max_completion_tokens or self.max_tokens
        return self._request(exchange, self.messages, self.tools or [], stop=stop, max_tokens=most)

    def reply(self, request: Request, answer: ModelReply) -> Json:
        choice = {"index": 0, "message": answer.message, "finish_reason": answer.finish_reason}
        return self._about(request, "chat.completion", [choice]) | {"usage": _usage(answer)}

    def events(self, request: Request, answer: ModelReply) -> Iterator[Json | str]:
        said = {key: value for key, value in answer.message.items() if key != "tool_calls"}
        calls = enumerate(answer.message.get("tool_calls", ()))
        for delta in (said, *({"tool_calls": [{"index": n, **call}]} for n, call in calls), {}):
            reason = None if delta else answer.finish_reason
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            yield self._about(request, "chat.completion.chunk", [choice])
        if (self.stream_options or {}).get("include_usage"):
            yield self._about(request, "chat.completion.chunk", []) | {"usage": _usage(answer)}
        yield "[DONE]"

    def _about(self, request: Request, kind: str, choices: list[Json]) -> Json:
        about = {"id": request.id, "object": kind, "created": int(time.time())}
        return about | {"model": self.model, "choices": choices}


def note_unhonoured(what: str) -> None:
    reason = ", because the run's own setting holds" * (what == "parameter temperature")
    warn_once(f"Warning: mtrl cannot honour the agent's {what}{reason}.")


def _read(given: Json) -> list[Message]:
    messages = read_message(
        given, lambda _: note_unhonoured("images, and other parts that are not text")
    )
    is_silent = messages[-1]["role"] == "assistant" and given.get("content") is None
    return [*messages[:-1], messages[-1] | ({"content": None} if is_silent else {})]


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


def _usage(answer: ModelReply) -> Json:
    read, written = answer.prompt_tokens, answer.completion_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
