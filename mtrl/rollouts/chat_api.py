"""A model behind an OpenAI-compatible server, which acts through its tool calls or in tags."""

import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from mtrl.chat.actions import THINK, message_text, parse_action, standard_schemas, without_thinking
from mtrl.chat.apis import CUT_SHORT
from mtrl.chat.renderers import tags
from mtrl.chat.renderers.base import add_message, as_user_text
from mtrl.config.commands import EvalConfig
from mtrl.errors import EnvFailure, SetupError, UsageError, warn_once
from mtrl.files.journal import Journal
from mtrl.files.ledger import Ledger
from mtrl.rollouts.actors import Actor, Inference, Reply
from mtrl.rollouts.environments import is_fixed
from mtrl.rollouts.limits import EpisodeUsage, Limits, TokenBudget
from mtrl.rollouts.role_chat import Chat
from mtrl.runtime.background import in_background
from mtrl.runtime.launcher import Ranks
from mtrl.runtime.servers import BAD_REQUEST, MISCONFIGURED, Refusal, Server, chat_address, key_for
from mtrl.sampling.scheduler import Pending
from mtrl.text import shorten
from mtrl.types import Message, Tools, Turn

RETRIES = 4
_TIMEOUT_SECONDS = 600
_FAILURES_IN_A_ROW = 16
_COUNTED_LIMITS = ("max_episode_tokens", "max_context_tokens", "max_episode_cost", "length_cost")
_TOO_LONG = re.compile(
    r"context_length_exceeded|maximum context length|exceeds the context window"  # OpenAI, vLLM
    r"|longer than the (maximum model|model's context) length"  # vLLM, SGLang
    r"|exceed_context_size_error|exceeds the available context"  # llama.cpp
    r"|(prompt|input) is too long|exceed context limit"  # Anthropic, Bedrock
    r"|input token count.{0,30}exceeds|`inputs` (tokens \+|must have less)"  # Gemini, TGI
)
_ASKS_TOO_MUCH = re.compile(
    r"max_(new_|completion_)?tokens\W* (is too large|must be (<=|less)|exceed|\d+ >)"
    r"|\d (in|tokens for) the completion|\d output tokens|range of max_tokens"
)
_TAKES_NO_TOOLS = re.compile(
    r"enable-auto-tool-choice|tool-call-parser|tools param requires"  # vLLM, llama.cpp
    r"|(not|n't|no endpoints found that) support\w*\W+(\w+\W+){0,2}(tool|function.call)"
    r"|(tools?|tool.(use|call\w*)|function.call\w*)\W+(\w+\W+){0,3}not (supported|enabled|allowed)"
    r"|(unsupported|unrecogni[sz]ed|unknown|unexpected)\W+(\w+\W+){0,4}tools\b"
    r"|\btools\W+(\w+\W+){0,2}extra (inputs|fields)",
    re.I,
)
_BAD_NAME = re.compile(r"name.*(pattern|match|invalid)|invalid.*name", re.I | re.S)
_LIMITS, _NEED_TOOLS = ("stop", "max_tokens"), ("tool_choice", "parallel_tool_calls")
_LEAST_TOKENS = 16
_CHARS_PER_TOKEN = 4  # the server's tokenizer is not at hand
_CHARS_OF_THE_NOTE = 32  # which says that a result was shortened


class ChatAPI(Inference, Actor):
    """It plays every role. Its turns have no token ids, and so are for scoring only."""

    is_remote = always_threads = is_a_chat_api = True

    def __init__(self, config: EvalConfig, role: str, ranks: Ranks):
        for name, model in config.models.items():
            if not is_fixed(model):
                raise UsageError(f"models: beside base_url, {name} cannot have a local model")
        address = chat_address(config.base_url or "", "base_url")
        key = key_for(address, config.key_variable)
        self._server = Server("the server", address, _TIMEOUT_SECONDS, key)
        self._config, self._limits, self._role = config, Limits.of(config), role
        self.ranks = ranks
        self._failures: list[str] = []
        self._in_tags, self.ledger = config.tool_format == "tags", Ledger()
        self._sends_stops, self._respells_names = True, False

    def actors(self) -> AbstractContextManager[Mapping[str, Actor]]:
        return nullcontext({self._role: self})

    def prompt(self, chat: Chat, messages: list[Message]) -> Turn:
        return Turn([], new_context=chat.parent_in(messages) is None)

    def shown(self, messages: list[Message], tools: Tools) -> list[Message]:
        return tags.in_tags(messages, tools) if self._in_tags else messages

    async def write(
        self, chat: Chat, turn: Turn, room: TokenBudget, journal: Journal | None
    ) -> Reply:
        if (reply := journal.recall("reply") if journal else None) is None:
            asked = in_background(self._ask, self._request(chat), room.left)
            reply = await Pending(asked, outside="server")
            if journal:
                journal.write("reply", reply)
        read, written = reply.get("read", 0), reply.get("written", 0)
        for name, count in (("tokens", written), ("tokens_read", read)):
            chat.episode.metrics[name] = chat.episode.metrics.get(name, 0) + count
        # Only the server can count a prompt, so a turn that overran the context is dropped now.
        if not reply or read + written > (self._limits.context or np.inf):
            return Reply(None, read, written)
        chat.context_tokens, turn.text = read, message_text(reply["message"])
        chat.sent_back[_identity(reply["message"])] = reply["message"]
        turn.stop = "token_limit" if reply["cut_short"] else "end_of_turn"
        return Reply(reply["message"], read, written)

    def close(self) -> None:
        self._server.close()

    def _request(self, chat: Chat) -> dict[str, Any]:
        most = self._config.max_observation_tokens * _CHARS_PER_TOKEN
        messages = [
            m | {"content": shorten(message_text(m), most - _CHARS_OF_THE_NOTE)}
            if m["role"] == "tool" and len(message_text(m)) > most
            else m
            for m in chat.messages
        ]
        seeds = np.random.default_rng(chat.seed).integers(2**31, size=len(chat.episode.turns) + 1)
        return {
            "messages": messages,
            "tools": chat.tools,
            "seed": int(seeds[-1]),
            "temperature": chat.temperature,
            "as_sent": chat.as_sent.of(messages, partial(_for_the_server, chat.sent_back)),
            "stop": (chat.request or {}).get("stop"),
            "parameters": {k: v for k, v in (chat.request or {}).items() if k not in _LIMITS},
        }

    def _body(self, request: dict[str, Any], in_tags: bool) -> dict[str, Any]:
        config, tools = self._config, request["tools"]
        messages: list[Message] = []
        chat = [both[in_tags] for both in request["as_sent"]]
        for message in tags.in_tags(chat, tools) if in_tags else chat:
            if in_tags and message["role"] in ("tool", "user"):
                _add_as_user_message(messages, message)
            else:
                messages.append(_with_all_its_parts(message))
        optional = {
            "tools": not in_tags and standard_schemas(tools),
            "chat_template_kwargs": config.chat_template_kwargs,
            "stop": self._sends_stops and request["stop"],
        }
        body = {"model": config.model, "messages": messages, "seed": request["seed"]}
        body |= {name: value for name, value in optional.items() if value}
        left_out = () if "tools" in body else _NEED_TOOLS
        return body | {k: v for k, v in request["parameters"].items() if k not in left_out}

    def _ask(self, request: dict[str, Any], max_tokens: int) -> dict[str, Any]:
        """The reply is empty if the chat is too long for the server."""
        config = self._config
        if config.max_cost is not None and self.ledger.cost >= config.max_cost:
            raise EnvFailure(f"the evaluation has spent its max_cost of {config.max_cost:g}")
        if len(self._failures) >= _FAILURES_IN_A_ROW:
            raise EnvFailure(self._failures[-1])
        body = self._body(request, self._in_tags)
        body |= {"max_tokens": max_tokens, "temperature": request["temperature"]}
        spellings = _spellings(body) if self._respells_names else {}
        try:
            reply = self._server.complete(_read, RETRIES, **_renamed(body, spellings))
        except (Refusal, EnvFailure) as failure:
            if "tools" in body and _TAKES_NO_TOOLS.search(str(failure)):
                self._fall_back_to_tags(failure)
                return self._ask(request, max_tokens)
            if isinstance(failure, Refusal):
                if not spellings and _spellings(body) and _BAD_NAME.search(failure.said):
                    self._respells_names = True
                    return self._ask(request, max_tokens)
                return self._after_refusal(failure, request, max_tokens)
            self._failures.append(str(failure))
            raise
        self._failures.clear()
        self.ledger.add(
            cost=self._limits.cost_of(EpisodeUsage(sampled=reply["written"], read=reply["read"]))
        )
        if "stop" in body and not reply["cut_short"] and _only_thinks(reply["message"]):
            self._sends_stops = False  # the server has matched one in the thought
            return self._ask(request, max_tokens)
        names = {spelling: name for name, spelling in spellings.items()}
        reply["message"] = _renamed(reply["message"], names)
        if not reply["read"] and config.max_cost is not None:
            raise SetupError(f"{self._server.name} reports no usage, so max_cost cannot be kept")
        if not reply["read"] and any(getattr(config, key) for key in _COUNTED_LIMITS):
            effect = "so limits and costs that count tokens have no effect"
            warn_once(f"Warning: {self._server.name} reports no usage, {effect}.")
        return reply

    def _fall_back_to_tags(self, failure: Exception) -> None:
        if self._config.tool_format == "native":
            raise SetupError(f"{failure}. It takes no tools, so use --tool-format tags") from None
        warn_once(
            f"Warning: {self._server.name} takes no tools, so the model is asked in mtrl's tags."
        )
        self._in_tags = True

    def _after_refusal(
        self, refusal: Refusal, request: dict[str, Any], max_tokens: int
    ) -> dict[str, Any]:
        """Only a chat that has outgrown the context is the model's doing."""
        if refusal.status in MISCONFIGURED:
            raise SetupError(str(refusal)) from None
        said = refusal.said.lower() if refusal.status in BAD_REQUEST else ""
        is_too_long = bool(_TOO_LONG.search(said))
        if _ASKS_TOO_MUCH.search(said) and max_tokens > _LEAST_TOKENS:
            warn_once(
                f"Warning: {self._server.name} refuses so long a turn, so it is asked for less."
            )
            return self._ask(request, max(_LEAST_TOKENS, max_tokens // 2))
        if is_too_long and (len(request["messages"]) > 2 or not _ASKS_TOO_MUCH.search(said)):
            return {}
        raise EnvFailure(str(refusal)) from None


def _with_all_its_parts(message: Message) -> Message:
    """An agent's message as it was sent, with the images that mtrl keeps beside its text."""
    rest = {key: value for key, value in message.items() if key != "content_parts"}
    return rest | {"content": message["content_parts"]} if "content_parts" in message else message


def _add_as_user_message(messages: list[Message], message: Message) -> None:
    text, parts = message_text(message), message.get("content_parts")
    text = as_user_text(text) if message["role"] == "tool" else text
    if parts or (messages and isinstance(messages[-1].get("content"), list)):
        messages.append({"role": "user", "content": parts or text})
    else:
        add_message(messages, "user", text)


def _spellings(body: Mapping[str, Any]) -> dict[str, str]:
    """Hosted APIs take only these characters in a tool's name, where MCP also allows dots."""
    names = (tool["function"]["name"] for tool in body.get("tools", ()))
    spelled = {name: re.sub(r"[^\w-]", "__", name, flags=re.A)[-64:] for name in names}
    return {name: spelling for name, spelling in spelled.items() if spelling != name}


def _renamed(data: Any, names: Mapping[str, str]) -> Any:
    if names and isinstance(data, list):
        return [_renamed(item, names) for item in data]
    if not (names and isinstance(data, dict)):
        return data
    if isinstance(function := data.get("function"), dict) and str(function.get("name")) in names:
        return data | {"function": function | {"name": names[function["name"]]}}
    return {key: _renamed(value, names) for key, value in data.items()}


def _only_thinks(message: Message) -> bool:
    text = message_text(message)
    return THINK in text and not without_thinking(text).strip()


def _for_the_server(originals: Mapping[str, Message], message: Message) -> tuple[Message, Message]:
    """The message for a server that takes tools, and for one that is asked in tags."""
    if message["role"] != "assistant":
        return message, message
    native = _as_the_server_wrote(message, originals, in_tags=False)
    return native, _as_the_server_wrote(message, originals, in_tags=True)


def _identity(message: Message, with_ids: bool = True) -> str:
    """It is the same for a server's message and for an environment's copy of it."""
    action = parse_action(message)
    calls = [(call.name, call.arguments, (with_ids and call.id) or "") for call in action.calls]
    return json.dumps([action.preamble if calls else action.text, calls])


def _as_the_server_wrote(
    message: Message, originals: Mapping[str, Message], in_tags: bool
) -> Message:
    """Some servers need their reasoning or its signature back, in fields of their own."""
    calls = message.get("tool_calls") or []
    sent = (
        originals.get(_identity(message))
        or originals.get(_identity(message, with_ids=False))
        or message
    )
    theirs = sent.get("tool_calls") or []
    if not theirs and (in_tags or not calls):
        return sent
    if in_tags or not calls:  # a call that was malformed has no result, which servers insist on
        text = message_text(message)
        rest = {key: value for key, value in sent.items() if key != "tool_calls"}
        return rest | {"content": text if sent is message else without_thinking(text)}
    if len(theirs) != len(calls):  # they were spelled in its content
        return message
    with_ids = [call | {"id": ours["id"]} for call, ours in zip(theirs, calls, strict=True)]
    return sent | {"tool_calls": with_ids}


def _read(reply: Any) -> dict[str, Any]:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    return {
        "message": {**choice["message"], "role": "assistant"},
        "cut_short": choice.get("finish_reason") in CUT_SHORT,
        "read": int(usage.get("prompt_tokens") or 0),
        "written": int(usage.get("completion_tokens") or 0),
    }
