"""OpenAI's Chat Completions API. A request through any other API is first turned into this one."""

import secrets
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from mtrl.chat.apis import Json, function_tools
from mtrl.chat.grammars.demands import BadSchema, demands_of
from mtrl.chat.reading import read_message, with_results_in_order
from mtrl.envs.agent.exchange import Exchange, ModelReply, Refused, Request
from mtrl.errors import warn_once
from mtrl.types import Message

_SHAPE_THE_REPLY = {"response_format", "tool_choice", "parallel_tool_calls"}
_CHANGE_NOTHING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
_ADD_TO_THE_REPLY = {"logprobs", "top_logprobs", "functions", "function_call", "audio"}
_NEUTRAL: Json = {"top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Body(BaseModel):
    """A request as an agent sent it, which knows the form of its reply."""

    model_config = ConfigDict(extra="allow")
    id_prefix: ClassVar[str]

    model: str = ""
    stream: bool | None = None

    def as_chat(self, exchange: Exchange) -> "ChatBody":
        raise NotImplementedError

    def reply(self, name: str, answers: Sequence[ModelReply]) -> Json:
        """`name` is its id. There is an answer for each choice."""
        raise NotImplementedError

    def events(self, name: str, answers: Sequence[ModelReply]) -> Iterator[Json | str]:
        """A turn is sampled whole, and so each of its parts is one piece of the stream."""
        raise NotImplementedError

    def requests(self, exchange: Exchange) -> list[Request]:
        """One for each choice that it asks for."""
        body, name = self.as_chat(exchange), self.id_prefix + secrets.token_hex(12)
        read = exchange.read_messages.of(body.messages, partial(_read, exchange.is_served))
        messages, tools = with_results_in_order(chain(*read)), function_tools(body.tools)
        stop = list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or ()))
        most, parameters = body.max_completion_tokens or body.max_tokens, body.honoured(exchange)
        if not exchange.is_served:  # a server judges for itself what it can enforce
            try:
                demands_of(parameters, tools)
            except BadSchema as error:
                raise Refused(f"{error}.", "unsupported") from None
        requests = [
            Request(name, messages, tools, stop, most, dict(parameters)) for _ in range(body.n or 1)
        ]
        if "seed" in parameters:  # with one seed, a server would write the same for each choice
            for number, request in enumerate(requests):
                request.parameters["seed"] += number
        return requests


class ChatBody(Body):
    id_prefix = "chatcmpl-"

    messages: list[Any] = Field(min_length=1)
    tools: list[Json] | None = None
    stop: str | Annotated[list[str], Field(max_length=64)] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=128)
    stream_options: Json | None = None
    response_format: Json | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None

    def as_chat(self, exchange: Exchange) -> "ChatBody":
        return self

    def honoured(self, exchange: Exchange) -> Json:
        """The parameters that go on to the policy, beside its limits."""
        parameters = self.model_dump(include=_SHAPE_THE_REPLY, exclude_none=True)
        for name, value in (self.model_extra or {}).items():
            if value in (None, {}, []) or (name in _ADD_TO_THE_REPLY and not value):
                continue
            if exchange.is_served and name not in (*_ADD_TO_THE_REPLY, "temperature"):
                parameters[name] = value
            elif name not in _CHANGE_NOTHING and value != _NEUTRAL.get(name):
                note_unhonoured(f"parameter {name}")
            if name in _ADD_TO_THE_REPLY:
                exchange.unsupported = f"mtrl cannot honour its parameter {name}."
        return parameters

    def reply(self, name: str, answers: Sequence[ModelReply]) -> Json:
        choices = [
            {"index": index, "message": answer.message, "finish_reason": answer.finish_reason}
            for index, answer in enumerate(answers)
        ]
        return self._about(name, "chat.completion", choices) | {"usage": _usage(answers)}

    def events(self, name: str, answers: Sequence[ModelReply]) -> Iterator[Json | str]:
        for index, answer in enumerate(answers):
            said = {key: value for key, value in answer.message.items() if key != "tool_calls"}
            calls = enumerate(answer.message.get("tool_calls", ()))
            for delta in (said, *({"tool_calls": [{"index": n, **call}]} for n, call in calls), {}):
                reason = None if delta else answer.finish_reason
                choice = {"index": index, "delta": delta, "finish_reason": reason}
                yield self._about(name, "chat.completion.chunk", [choice])
        if (self.stream_options or {}).get("include_usage"):
            yield self._about(name, "chat.completion.chunk", []) | {"usage": _usage(answers)}
        yield "[DONE]"

    def _about(self, name: str, kind: str, choices: list[Json]) -> Json:
        about = {"id": name, "object": kind, "created": int(time.time())}
        return about | {"model": self.model, "choices": choices}


def note_unhonoured(what: str) -> None:
    is_the_runs = what in ("parameter temperature", "parameter budget_tokens")
    reason = ", because the run's own setting holds" * is_the_runs
    warn_once(f"Warning: mtrl cannot honour the agent's {what}{reason}.")


def answer_in(completion: Json) -> ModelReply:
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    has_calls = bool(choice["message"].get("tool_calls"))
    reason: Any = "tool_calls" if has_calls else choice.get("finish_reason")
    tokens = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    return ModelReply(choice["message"], reason or "stop", *tokens)


def _read(is_served: bool, given: Json) -> list[Message]:
    """`content` is the text. If there is more, such as an image, `content_parts` has it all."""
    others: list[str] = []
    *results, message = read_message(given, others.append)
    if message["role"] == "assistant":
        message |= {"content": None} if given.get("content") is None else {}
    elif others and is_served:
        message["content_parts"] = given["content"]
    elif others:
        raise Refused(
            f"A message has a part of the type {others[0]!r:.40}, but a local policy reads only "
            "text. Images, audio and files need a model that is evaluated at a base_url.",
            "unsupported",
        )
    return [*results, message]


def _usage(answers: Sequence[ModelReply]) -> Json:
    read, written = answers[0].prompt_tokens, sum(answer.completion_tokens for answer in answers)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
