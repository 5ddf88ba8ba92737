"""One server on loopback for all the chat APIs, on which each episode has an address and a key.

A request waits in a coroutine for its turn to be sampled, so any number of agents can wait at once.
"""

import asyncio
import hashlib
import json
import re
import secrets
import socket
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from threading import Lock
from typing import Any

import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from mtrl.chat.apis import MALFORMED
from mtrl.chat.reading import BadMessage
from mtrl.config.base import describe
from mtrl.envs.agent.anthropic_messages import MessagesBody
from mtrl.envs.agent.chat_completions import Body, ChatBody, answer_in
from mtrl.envs.agent.exchange import Exchange, ModelReply, Refused, Request
from mtrl.envs.agent.responses import ResponsesBody
from mtrl.envs.agent.upstream import Relayed, Upstream
from mtrl.runtime.background import in_background
from mtrl.text import encodable

MAX_REQUEST_BYTES = 16_000_000
_APIS: dict[str, type[Body]] = {
    "chat/completions": ChatBody,
    "responses": ResponsesBody,
    "messages": MessagesBody,
}
_OTHER_ROUTES = ("messages/count_tokens", "embeddings", "models", "rewards")
_SURROGATE = re.compile(rb"\\u[dD]|\xed|\0")
_starting = Lock()


class _ModelName(BaseModel):
    model: str = ""


class _Reward(BaseModel, extra="forbid"):
    reward: float
    completion: str | None = None


@dataclass
class _Call:
    requests: list[Request]
    http: HttpRequest
    was_delivered: bool = False


@dataclass
class _OpenEpisode:
    exchange: Exchange
    calls: dict[str, _Call] = field(default_factory=dict)
    """The latest call with each request body, by its hash."""


class Endpoint:
    def __init__(self) -> None:
        self._episodes: dict[str, _OpenEpisode] = {}
        self._numbers = count(1)
        # Named as TCP, or asyncio leaves Nagle's algorithm on, which holds each reply for 40 ms.
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        listener.listen(2048)
        self._root = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.shared_url = f"{self._root}/shared/v1"
        """For a client of many episodes, which gives each one's key as the model's name."""
        route = Route("/{episode}/v1/{route:path}", self._serve, methods=["GET", "POST", "DELETE"])
        quiet: Any = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        config = uvicorn.Config(Starlette(routes=[route]), timeout_keep_alive=3600, **quiet)
        in_background(asyncio.run, uvicorn.Server(config).serve([listener]))

    def open(self, exchange: Exchange) -> str:
        """Start to serve an episode, and return its base URL."""
        self._episodes[name := str(next(self._numbers))] = _OpenEpisode(exchange)
        return f"{self._root}/{name}/v1"

    def close(self, url: str) -> None:
        self._episodes.pop(url.split("/")[-2], None)

    async def _serve(self, http: HttpRequest) -> Response:
        route, episode = http.path_params["route"].strip("/"), None
        try:
            if http.path_params["episode"] == "shared":
                body = await _body_of(http)
                key = str(json.loads(body)["model"])
                episode = self._episode_with(key, *list(self._episodes.values()))
            else:
                bearer = http.headers.get("authorization", "").removeprefix("Bearer ")
                key = http.headers.get("x-api-key") or bearer
                episode = self._episode_with(key, self._episodes.get(http.path_params["episode"]))
                body = await _body_of(http)
            return _closing_if_async(http, await _answer(episode, http, route, body))
        except ClientDisconnect:
            return Response(status_code=400)
        except Refused as error:
            refusal = error
        except BadMessage as error:
            refusal = Refused(f"messages: {error}")
        except ValidationError as error:
            refusal = Refused(describe(error)[:500])
        except MALFORMED as error:
            refusal = Refused(f"The request cannot be used: {error!r:.200}")
        if episode and refusal.code == "unsupported":
            episode.exchange.unsupported = str(refusal)
        said = {"message": str(refusal), "type": "invalid_request_error", "code": refusal.code}
        return _closing_if_async(http, _json({"type": "error", "error": said}, refusal.status))

    def _episode_with(self, key: str, *episodes: _OpenEpisode | None) -> _OpenEpisode:
        for episode in filter(None, episodes):
            if secrets.compare_digest(encodable(key).encode(), episode.exchange.key.encode()):
                return episode
        raise Refused("That is not the key of this episode, or it is over.", "invalid_api_key", 401)


def endpoint() -> Endpoint:
    """It starts when first needed, and lasts as long as the process."""
    with _starting:
        return _the_endpoint()


_the_endpoint = lru_cache(Endpoint)


async def _body_of(http: HttpRequest) -> bytes:
    too_large = Refused(f"A request holds at most {MAX_REQUEST_BYTES:,} bytes.", "too_large", 413)
    if int(http.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
    return bytes(body)


async def _answer(episode: _OpenEpisode, http: HttpRequest, route: str, content: bytes) -> Response:
    if route == "models":
        policy = {"id": "policy", "object": "model", "created": 0, "owned_by": "mtrl"}
        return _json({"object": "list", "data": [policy]})
    if route == "rewards":
        given = _Reward.model_validate_json(content)
        episode.exchange.reward(given.reward, given.completion)
        return _json({})
    if route not in (*_APIS, *_OTHER_ROUTES):
        known = ", ".join([*_APIS, *_OTHER_ROUTES])
        raise Refused(f"There is no route {route!r:.80}, only {known}.", "unsupported", 404)

    plain = json.loads(content)
    if _SURROGATE.search(content):  # JSON can spell lone ones, which no tokenizer takes
        plain = json.loads(encodable(json.dumps(plain, ensure_ascii=False)))
    exchange, digest = episode.exchange, hashlib.sha256(route.encode() + content).hexdigest()
    if route == "messages/count_tokens":
        return _json({"input_tokens": MessagesBody.model_validate(plain).count_tokens(exchange)})
    is_shared = http.path_params["episode"] == "shared"
    model = "" if is_shared else _ModelName.model_validate(plain).model
    if upstream := exchange.upstream_for(model, route in _APIS):
        if route == "messages":
            return await _translated(MessagesBody.model_validate(plain), exchange, upstream, digest)
        return _as_it_came(await upstream.relay(route, content, digest))

    body = _APIS[route].model_validate(plain)
    if (call := episode.calls.get(digest)) and await _is_a_retry(http, call):
        call.http = http
    else:
        call = episode.calls[digest] = _Call(body.requests(exchange), http)
        exchange.ask(call.requests)
    answers = [await asyncio.wrap_future(request.answer) for request in call.requests]
    call.was_delivered = call.was_delivered or not await http.is_disconnected()
    return _reply(body, call.requests[0].id, answers)


async def _translated(body: Body, exchange: Exchange, upstream: Upstream, digest: str) -> Response:
    """The upstream server speaks only OpenAI's APIs."""
    content = body.as_chat(exchange).model_dump_json(exclude_none=True).encode()
    relayed = await upstream.relay("chat/completions", content, digest)
    if relayed.status >= 300:
        return _as_it_came(relayed)
    try:
        return _reply(body, body.id_prefix + digest[:24], [answer_in(json.loads(relayed.text))])
    except MALFORMED as error:
        raise Refused(f"The upstream reply is malformed: {error!r:.200}", "unsupported") from None


def _as_it_came(relayed: Relayed) -> Response:
    return Response(relayed.text, relayed.status, media_type=relayed.media_type)


def _reply(body: Body, name: str, answers: list[ModelReply]) -> Response:
    if not body.stream:
        return _json(body.reply(name, answers))
    events = map(_event, body.events(name, answers))
    return Response("".join(events), media_type="text/event-stream")


async def _is_a_retry(http: HttpRequest, earlier: _Call) -> bool:
    """An agent may also ask the same thing twice, to get two samples."""
    says_so = http.headers.get("x-stainless-retry-count", "0") != "0"  # as openai's clients do
    return says_so or (not earlier.was_delivered and await earlier.http.is_disconnected())


def _closing_if_async(http: HttpRequest, response: Response) -> Response:
    """An `AsyncOpenAI` that is left open trips over idle connections once its loop has ended."""
    if http.headers.get("x-stainless-async", "false") != "false":
        response.headers["Connection"] = "close"
    return response


def _event(data: dict[str, Any] | str) -> str:
    if isinstance(data, str):
        return f"data: {data}\n\n"
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
