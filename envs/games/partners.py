"""A model that plays a role inside an environment, greedily, and never learns."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from mtrl.actions import message_text
from mtrl.errors import UsageError
from mtrl.files.records import is_url
from mtrl.servers import Server, chat_address
from mtrl.settings import import_callable
from mtrl.types import Message

SCRIPTED = "scripted"
MAX_TOKENS = 256
_TIMEOUT_SECONDS = 300
_LOCAL = "mtrl.models.local_partner:LocalPartner"  # by name, since it brings torch

Partner = Callable[[list[Message]], str]


@cache
def partner(source: str) -> Partner:
    if not is_url(source):
        return import_callable(_LOCAL)(source, MAX_TOKENS)  # type: ignore[no-any-return]
    url, _, model = source.partition("#")
    address = chat_address(url, "partner")
    if not model:
        raise UsageError("give a served partner as http://localhost:8000/v1#model")
    server = Server("the partner", address, _TIMEOUT_SECONDS, os.environ.get("OPENAI_API_KEY"))
    return partial(_ask, server, model)


def _ask(server: Server, model: str, chat: list[Message]) -> str:
    """Calls and results go as text, so the server needs no support for tools."""
    messages = [
        {"role": "user" if m["role"] == "tool" else m["role"], "content": message_text(m)}
        for m in chat
    ]
    return server.chat(
        _text_of, model=model, messages=messages, temperature=0, max_tokens=MAX_TOKENS
    )


def _text_of(reply: Any) -> str:
    return message_text({**reply["choices"][0]["message"], "role": "assistant"})
