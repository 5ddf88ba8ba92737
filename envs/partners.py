"""Models that play beside the policy and never learn: a game's partners, and simulated users."""

import os
from collections.abc import Callable
from functools import cache, partial
from threading import Lock
from typing import Any

from mtrl.chat.actions import message_text, without_thinking
from mtrl.chat.renderers.tags import in_tags
from mtrl.config.base import import_callable
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.errors import EnvFailure, named
from mtrl.files.records import is_url
from mtrl.runtime.background import awaited
from mtrl.runtime.servers import MISCONFIGURED, PARTNER_KEY, Refusal, Server, key_for, served_model
from mtrl.types import Message, Tools, copied

MAX_TOKENS, _THINKING_TOKENS = 256, 4096
_TIMEOUT_SECONDS = 300
_LOCAL = "mtrl.models.inference:LocalPartner"  # by name, since it brings torch
_END = "[END]"
_MANNERS = (
    "You are the user in this chat, and the other side is an assistant. Write only your next "
    f"message. When you have what you came for, or clearly will not get it, write {_END}"
)
_GREETING = "Hello. How can I help?"

_loading = Lock()

Partner = Callable[..., str]
"""From a chat and its `tools` to the next turn."""


class SimulatedUser:
    """The other side of one episode's conversation. Make it in `on_reset`.

    `model` is a hub name, a model's folder, or `URL#model` of a chat API. It may also be a script:
    a function from the chat, as the user sees it, to the next message, or to None to leave.
    `opening` is a first message that it has already sent, such as the task's question.
    """

    def __init__(
        self,
        env: ChatEnv,
        model: str | os.PathLike[str] | Callable[..., Any],
        goal: str = "",
        *,
        opening: str = "",
    ):
        self._env, self._model = env, model
        self._chat: list[Message] = [{"role": "system", "content": f"{goal}\n{_MANNERS}".lstrip()}]
        if opening:  # some chat templates insist that the other side speaks first
            self._chat.append({"role": "user", "content": _GREETING})
            self._chat.append({"role": "assistant", "content": opening})

    def reply(self, text: str = _GREETING) -> str | None:
        """Its next message, or None if it ends the conversation. With no text, it opens one."""
        self._chat.append({"role": "user", "content": text})
        said: str | None = self._env.remember(self._ask)
        if said is None or _END in said:
            return None
        self._chat.append({"role": "assistant", "content": said})
        return said

    def _ask(self) -> str | None:
        """Its failures are not the policy's, even when a tool does the asking."""
        model, chat = self._model, copied(self._chat)
        ask = model if callable(model) else partial(partner(os.fspath(model)), tools=())
        try:
            said = awaited(ask(chat))
        except (Exception, SystemExit) as error:
            if isinstance(error, Refusal) and error.status in MISCONFIGURED:
                raise
            cause = error if isinstance(error, EnvFailure | Refusal) else named(error)
            raise EnvFailure(f"the simulated user failed: {cause}") from error
        if said is not None and not (said := without_thinking(str(said)).strip()):
            raise EnvFailure("the simulated user failed: it said nothing")
        return said


def partner(source: str) -> Partner:
    """A model that plays a role inside an environment, greedily, and never learns."""
    with _loading:  # episodes ask from many threads at once, and would each load a copy
        return _partner(source)


@cache
def _partner(source: str) -> Partner:
    if not is_url(source):
        return import_callable(_LOCAL)(source, MAX_TOKENS)  # type: ignore[no-any-return]
    address, model = served_model(source, "partner")
    key = os.environ.get(PARTNER_KEY) or key_for(address)
    server = Server("the partner", address, _TIMEOUT_SECONDS, key)
    return partial(_ask, server, model)


def _ask(server: Server, model: str, chat: list[Message], tools: Tools) -> str:
    """It is asked in tags, so the server needs no support for tools."""
    messages = [
        {"role": "user" if m["role"] == "tool" else m["role"], "content": message_text(m)}
        for m in in_tags(chat, tools)
    ]
    body: dict[str, Any] = {"model": model, "temperature": 0, "max_tokens": MAX_TOKENS}
    return server.complete(_text_of, thinking_tokens=_THINKING_TOKENS, messages=messages, **body)


def _text_of(reply: Any) -> str:
    return message_text({**reply["choices"][0]["message"], "role": "assistant"})
