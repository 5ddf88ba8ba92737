"""A model behind an OpenAI-compatible server, which acts through its own tool calls."""

import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from mtrl.actions import message_text
from mtrl.background import in_background
from mtrl.config import EvalConfig
from mtrl.errors import EnvFailure, SetupError
from mtrl.files.journal import Journal
from mtrl.launcher import Ranks
from mtrl.rollouts.actors import Actor, Chat, Inference, Reply
from mtrl.rollouts.limits import Limits, Room, Spent
from mtrl.rollouts.scheduler import Pending
from mtrl.servers import MISCONFIGURED, Refusal, Server, chat_address
from mtrl.text import shorten
from mtrl.types import Message, Turn

RETRIES = 4
_PATIENCE_SECONDS = 600
_FAILURES_IN_A_ROW = 16
_COUNTED_LIMITS = ("max_episode_tokens", "max_context_tokens", "max_episode_cost", "length_cost")
_CHARS_PER_TOKEN = 4  # the server's tokenizer is not at hand


class ChatAPI(Inference, Actor):
    """Its turns have no token ids, and so are for scoring only."""

    is_remote = always_threads = True

    def __init__(self, config: EvalConfig, role: str, ranks: Ranks):
        address = chat_address(config.base_url or "", "base_url")
        key = os.environ.get(config.key_variable)
        self._server = Server("the server", address, _PATIENCE_SECONDS, key)
        self._config, self._limits, self._role = config, Limits.of(config), role
        self.ranks = ranks
        self._failures: list[str] = []
        self._limit_key = "max_tokens"
        self.cost = 0.0
        """Of every reply so far, those from journals included."""

    def actors(self, temperature: float) -> AbstractContextManager[Mapping[str, Actor]]:
        return nullcontext({self._role: self})

    def prompt(self, chat: Chat, messages: list[Message]) -> Turn:
        return Turn([], new_context=chat.replies_in(messages) is None)

    async def write(self, chat: Chat, turn: Turn, room: Room, journal: Journal | None) -> Reply:
        if (reply := journal.recall("reply") if journal else None) is None:
            asked = in_background(self._ask, self._request(chat), room.left)
            reply = await Pending(asked, outside="server")
            if journal:
                journal.write("reply", reply)
        read, written = reply.get("read", 0), reply.get("written", 0)
        self.cost += self._limits.cost_of(Spent(sampled=written, read=read))
        for name, count in (("tokens", written), ("tokens_read", read)):
            chat.episode.metrics[name] = chat.episode.metrics.get(name, 0) + count
        # Only the server can count a prompt, so a turn that overran the context is dropped now.
        if not reply or read + written > (self._limits.context or np.inf):
            return Reply(None, read, written)
        chat.context_tokens, turn.text = read, message_text(reply["message"])
        turn.stop = "token_limit" if reply["cut_short"] else "end_of_turn"
        return Reply(reply["message"], read, written)

    def close(self) -> None:
        self._server.close()

    def _request(self, chat: Chat) -> dict[str, Any]:
        most = self._config.max_observation_tokens * _CHARS_PER_TOKEN
        messages = [
            m | {"content": shorten(message_text(m), most)} if m["role"] == "tool" else m
            for m in chat.messages
        ]
        seeds = np.random.default_rng(chat.seed).integers(2**31, size=len(chat.episode.turns) + 1)
        request = {"model": self._config.model, "messages": messages, "seed": int(seeds[-1])}
        return request | ({"tools": chat.tools} if chat.tools else {})

    def _ask(self, request: dict[str, Any], max_tokens: int) -> dict[str, Any]:
        """The reply is empty if the chat is too long for the server."""
        config, key = self._config, self._limit_key
        if config.max_cost is not None and self.cost >= config.max_cost:
            raise EnvFailure(f"the evaluation has spent its max_cost of {config.max_cost:g}")
        if len(self._failures) >= _FAILURES_IN_A_ROW:
            raise EnvFailure(self._failures[-1])
        # A server that refuses max_tokens has a reasoning model, which takes no temperature either.
        temperature = {"temperature": config.temperature} if key == "max_tokens" else {}
        try:
            reply = self._server.chat(_read, RETRIES, **request, **{key: max_tokens}, **temperature)
        except Refusal as refusal:
            if refusal.status in MISCONFIGURED:
                raise SetupError(str(refusal)) from None
            if "context" in str(refusal).rpartition("/chat/completions")[2]:
                return {}
            if key == "max_tokens" and "max_completion_tokens" in str(refusal):
                self._limit_key = "max_completion_tokens"
                return self._ask(request, max_tokens)
            raise EnvFailure(str(refusal)) from None
        except EnvFailure as failure:
            self._failures.append(str(failure))
            raise
        self._failures.clear()
        if not reply["read"] and config.max_cost is not None:
            raise SetupError(f"{self._server.name} reports no usage, so max_cost cannot be kept")
        if not reply["read"] and any(getattr(config, key) for key in _COUNTED_LIMITS):
            _note_missing_usage(self._server.name)
        return reply


@cache
def _note_missing_usage(server: str) -> None:
    logging.getLogger("mtrl").warning(
        "Note: %s reports no usage, so limits and costs that count tokens have no effect.", server
    )


def _read(reply: Any) -> dict[str, Any]:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    return {
        "message": {**choice["message"], "role": "assistant"},
        "cut_short": choice.get("finish_reason") == "length",
        "read": int(usage.get("prompt_tokens") or 0),
        "written": int(usage.get("completion_tokens") or 0),
    }
