"""Chat messages to token ids and back, append-only.

A template is rendered for the opening prompt, and after that only for the *bridge*: what stands
between one sampled turn and the next. Sampled ids are never rendered or encoded again, so a
template that rewrites earlier turns changes nothing.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, ClassVar, Literal

from mtrl.chat.actions import END_THINK, THINK
from mtrl.errors import UsageError
from mtrl.text import shorten
from mtrl.types import Message, Tools, Turn

MARK = "mtrl7f3a9c"
"""A placeholder for a message's text, to find what a template writes around it."""
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
REMEMBERED = 256  # a group shares its opening, and often its tool results
TAIL_TOKENS = 32  # enough for a tag, however it is spelled
_MAX_CHARS_PER_TOKEN = 32


@dataclass(frozen=True)
class ThoughtMarkers:
    """What a family writes before and after a thought."""

    opening: str = THINK
    closing: str = END_THINK

    @cached_property
    def open_tag(self) -> str:
        return re.sub(r"(?<=[>\]])[^>\]]+$", "", self.opening).strip()

    @cached_property
    def close_tag(self) -> str:
        return re.split(r"(?<=[>\]])", self.closing.strip())[0]

    @property
    def start_of_a_turn(self) -> str:
        """For a response template. Of the prompt, only a thought's start belongs to the turn."""
        opening = re.escape(self.opening.strip())
        return rf"(?={opening}\s*\Z)|(?<!{opening}\s*)\Z"

    def after_the_thought(self, text: str) -> str:
        """Empty while a thought that begins the text is still open."""
        thinks = text.lstrip().startswith(self.open_tag)
        return text.partition(self.close_tag)[2] if thinks else text

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.open_tag) > text.rfind(self.close_tag)


class Renderer(ABC):
    tool_format: ClassVar[Literal["native", "tags"]]
    thought = ThoughtMarkers()
    response_template: dict[str, Any]
    """How transformers parses this model's turns."""

    def __init__(
        self,
        tokenizer: Any,
        eos_ids: int | Sequence[int] | None,
        max_observation_tokens: int,
        template_kwargs: Mapping[str, Any] | None = None,
    ):
        if not tokenizer.chat_template:
            raise UsageError(
                f"the model {tokenizer.name_or_path!r} has no chat template; use an instruct model"
            )
        self.tokenizer, self._max_observation_tokens = tokenizer, max_observation_tokens
        self._template_kwargs = dict(template_kwargs or {})
        self._cached_decode = lru_cache(16 * REMEMBERED)(self._decode)
        self.template: str = tokenizer.get_chat_template()
        listed = [eos_ids] if isinstance(eos_ids, int) else eos_ids or []
        self.end_ids: set[int] = {*listed, tokenizer.eos_token_id} - {None}
        self.is_ordinary = cache(
            lambda token: token not in self.end_ids and not set(">]") & set(self.decode([token]))
        )
        """Whether a token can end neither a turn nor a tag."""
        self._control_tokens = {RESULT, END_RESULT} | {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content) > 1 and (token.special or token.content[0] in "<[")
        }
        self._controls = any_of(self._control_tokens)

    @abstractmethod
    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """A whole chat, up to where the assistant speaks."""

    @abstractmethod
    def bridge(self, turn_ids: Sequence[int], added: Sequence[Message]) -> list[int]:
        """What follows a turn: its end if it was not sampled, the replies, and the next header.

        `added` is the turn's own message, and then the replies.
        """

    @abstractmethod
    def parse(self, turn: Turn, tools: Tools = ()) -> str | Message:
        """A sampled turn as the action that an environment takes."""

    @abstractmethod
    def written(self, prompt_ids: Sequence[int], chat: Sequence[Message], index: int) -> list[int]:
        """The assistant's message at `index`, as the model would have sampled it."""

    @abstractmethod
    def whole_chat(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """As the template writes it all at once, to check the pieces against."""

    def serving_template(self) -> str:
        """A chat template with which any server gives the tokens that this renderer gives."""
        defaults = (
            f"{{%- set {name} = {name} if {name} is defined else {jinja_literal(value)} -%}}\n"
            for name, value in self._template_kwargs.items()
        )
        return "".join(defaults) + self.template

    def shown(self, messages: list[Message], tools: Tools) -> list[Message]:
        """An environment's chat in the words that the model is given."""
        return messages

    def turns(self, messages: Sequence[Message], tools: Tools = ()) -> list[Turn]:
        """A written chat, as the turns that a rollout would have recorded.

        A message with a `weight` of 0 carries no loss: it is part of the prompt, or a copied turn.
        """
        turns: list[Turn] = []
        latest = 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and (turns or message.get("weight") != 0):
                heard = messages[latest:index]
                prompt_ids = (
                    self.bridge(turns[-1].ids, heard) if turns else self.prompt(heard, tools)
                )
                ids = self.written(prompt_ids, messages, index)
                turns.append(Turn(prompt_ids, ids, copied=message.get("weight") == 0))
                latest = index
        return turns

    @cached_property
    def thinks(self) -> bool:
        """Whether the template expects a thought, as it is set."""
        prompt_ids = self.prompt([message_of("user", "?")])
        return self.thought.open_tag in self.template and not self._closes_thinking(prompt_ids)

    @cached_property
    def end_of_thinking(self) -> list[int]:
        return self.encode(self.thought.closing)

    def opens_thinking(self, prompt_ids: Sequence[int]) -> bool:
        """Some templates begin a thought after a user's message, but not after a tool's result."""
        return self._tail(prompt_ids).endswith(self.thought.opening.strip())

    def text(self, turn: Turn) -> str:
        """The turn's text without its end token. If the prompt opened a thought, it starts so."""
        spoken = turn.spoken
        if spoken and spoken[-1] in self.end_ids:
            spoken.pop()
        return self.thought.opening * self.opens_thinking(turn.prompt_ids) + self.decode(spoken)

    def decode(self, ids: Sequence[int]) -> str:
        """Short runs are remembered, since stop rules read the same ones again and again."""
        decode = self._cached_decode if len(ids) <= 2 * TAIL_TOKENS else self._decode
        return decode(tuple(ids))

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def _decode(self, ids: tuple[int, ...]) -> str:
        text: str = self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
        return text

    def _closes_thinking(self, prompt_ids: Sequence[int]) -> bool:
        return self._tail(prompt_ids).endswith(self.thought.close_tag)

    def _tail(self, ids: Sequence[int]) -> str:
        return self.decode(ids[-TAIL_TOKENS:]).rstrip()

    def _result_text(self, text: str) -> str:
        """A tool's result without control tokens, and shortened to its limit."""
        text, limit = defuse(self._controls, text), self._max_observation_tokens
        keep = limit * _MAX_CHARS_PER_TOKEN
        while keep and (tokens := len(self.encode(shorten(text, keep)))) > limit:
            keep = min(keep, len(text)) * limit // (tokens + 1)
        return shorten(text, keep)

    def _shows(self, messages: list[Message], tools: Tools = ()) -> bool:
        try:
            return MARK in self._render(messages, tools)
        except UsageError:
            return False

    def _render(
        self, messages: list[Message], tools: Tools = (), add_generation_prompt: bool = True
    ) -> str:
        try:
            rendered: str = self.tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self._template_kwargs,
            )
        except Exception as error:  # a template is a program, and fails as it likes
            roles = ", ".join(message["role"] for message in messages)
            raise UsageError(f"the chat template rejects the roles {roles}: {error}") from error
        return rendered


def message_of(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def add_message(chat: list[Message], role: str, text: str) -> None:
    """A user's messages in a row become one, since many templates insist on alternation."""
    if role == "user" and chat and chat[-1]["role"] == "user":
        chat[-1] = message_of(role, f"{chat[-1]['content']}\n\n{text}")
    else:
        chat.append(message_of(role, text))


def as_user_text(result: str) -> str:
    """A tool's result, for a model that knows no tool role."""
    return f"{RESULT}\n{result}\n{END_RESULT}"


def jinja_literal(value: Any) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def defuse(controls: re.Pattern[str], text: str) -> str:
    """Break each control token with a space, so that it encodes as ordinary text."""
    replaced = 1
    while replaced:  # one control token can hold another
        text, replaced = controls.subn(lambda match: f"{match[0][0]} {match[0][1:]}", text)
    return text
