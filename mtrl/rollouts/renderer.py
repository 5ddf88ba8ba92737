"""Chat messages to token ids, append-only.

A template is rendered for the opening prompt, and after that only for the *bridge*: what stands
between one sampled turn and the next. Sampled ids are never rendered or encoded again, so a
template that rewrites earlier turns changes nothing.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from mtrl.actions import END_THINK, TAGS, THINK, message_text
from mtrl.errors import UsageError
from mtrl.text import shorten
from mtrl.types import Message, Turn

_MARK = "mtrl7f3a9c"
_RESULT, _END_RESULT = "<tool_response>", "</tool_response>"
_MAX_CHARS_PER_TOKEN = 32
_REMEMBERED = 256

_Said = tuple[tuple[str, str], ...]  # each message's role and text


class Renderer:
    def __init__(
        self, tokenizer: Any, eos_ids: int | Sequence[int] | None, max_observation_tokens: int
    ):
        if not tokenizer.chat_template:
            raise UsageError(
                f"the model {tokenizer.name_or_path!r} has no chat template; use an instruct model"
            )
        self._tokenizer = tokenizer
        self._max_observation_tokens = max_observation_tokens
        # A group shares its opening, and often its tool results.
        self._opening = lru_cache(_REMEMBERED)(self._encode_opening)
        self._after_a_turn = lru_cache(_REMEMBERED)(self._encode_after_a_turn)
        self.is_ordinary = cache(lambda t: t not in self.end_ids and ">" not in self.decode([t]))
        """Whether a token can end neither a turn nor a tag."""
        controls = {_RESULT, _END_RESULT} | {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content) > 1 and (token.special or token.content[0] in "<[")
        }
        self._controls = _any_of(controls)
        self._controls_but_tags = _any_of(controls - set(TAGS))  # prompts must show these tags

        user, reply = _message("user", "?"), _message("assistant", "!")
        self._has_system_role = self._shows([_message("system", _MARK), user])
        tool, other = ([user, reply, _message(role, _MARK)] for role in ("tool", "none"))
        # A template that prints any role's name has no tool role: the model never saw one.
        self._has_tool_role = self._shows(tool) and (
            not self._shows(other)
            or self._render(tool) != self._render(other).replace("none", "tool")
        )
        self.opens_thinking = self._render([user]).rstrip().endswith(THINK)
        self.end_of_thinking = self._encode(END_THINK)

        self._turn_end = self._find_turn_end([user])
        listed = [eos_ids] if isinstance(eos_ids, int) else eos_ids or []
        self.end_ids = {*listed, tokenizer.eos_token_id, *self._turn_end[-1:]} - {None}

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """A whole chat, up to where the assistant speaks."""
        return self._opening(_said(messages)).copy()

    def bridge(self, turn_ids: Sequence[int], replies: Sequence[Message]) -> list[int]:
        """What follows a turn: its end if it was not sampled, the replies, and the next header."""
        ids = self._after_a_turn(_said(replies))
        end = self._turn_end
        ended = end and turn_ids[-1] == end[-1] and ids[: len(end)] == end
        return ids[len(end) :] if ended else ids.copy()

    def text(self, turn_ids: Sequence[int]) -> str:
        """A turn as the environment reads it."""
        if turn_ids and turn_ids[-1] in self.end_ids:
            turn_ids = turn_ids[:-1]
        return THINK * self.opens_thinking + self.decode(turn_ids)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    def turns(self, messages: Sequence[Message]) -> list[Turn]:
        """A written chat, as the turns that a rollout would have recorded.

        A message with a `weight` of 0 carries no loss: it is part of the prompt, or a copied turn.
        """
        turns: list[Turn] = []
        start = 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and (turns or message.get("weight") != 0):
                heard = messages[start:index]
                prompt_ids = self.bridge(turns[-1].ids, heard) if turns else self.prompt(heard)
                ids = self._turn_ids(message_text(message))
                turns.append(Turn(prompt_ids, ids, copied=message.get("weight") == 0))
                start = index + 1
        return turns

    def _encode_opening(self, said: _Said) -> list[int]:
        return self._encode(self._render(self._adapt(said)))

    def _encode_after_a_turn(self, said: _Said) -> list[int]:
        rendered = self._render(self._adapt((("user", "?"), ("assistant", _MARK), *said)))
        return self._encode(rendered.partition(_MARK)[2])

    def _turn_ids(self, text: str) -> list[int]:
        if self.opens_thinking:
            text = text.removeprefix(THINK) if END_THINK in text else END_THINK + text
        end = self._turn_end or [self._tokenizer.eos_token_id]
        return self._encode(_defuse(self._controls_but_tags, text)) + end

    def _find_turn_end(self, opening: list[Message]) -> list[int]:
        """The control token with which the template closes a turn, and white space before it."""
        chat = [*opening, _message("assistant", _MARK)]
        closing = self._render(chat, add_generation_prompt=False).partition(_MARK)[2]
        control = self._controls.search(closing)
        if control is None or closing[: control.start()].strip():
            return []
        return self._encode(closing[: control.end()])

    def _adapt(self, said: _Said) -> list[Message]:
        """Plain-text messages in roles that the template knows, their control tokens defused."""
        adapted: list[Message] = []
        for role, text in said:
            if role == "tool":
                text = self._fit(_defuse(self._controls, text))
                if not self._has_tool_role:
                    role, text = "user", f"{_RESULT}\n{text}\n{_END_RESULT}"
            else:
                text = _defuse(self._controls_but_tags, text)
                if role == "system" and not self._has_system_role:
                    role = "user"
            if role == "user" and adapted and adapted[-1]["role"] == "user":
                adapted[-1]["content"] += "\n\n" + text  # many templates insist on alternation
            else:
                adapted.append(_message(role, text))
        return adapted

    def _fit(self, text: str) -> str:
        """Shorten a tool result to its token limit. Its wrapper is added afterwards."""
        limit = self._max_observation_tokens
        keep = limit * _MAX_CHARS_PER_TOKEN
        while keep and (tokens := len(self._encode(shorten(text, keep)))) > limit:
            keep = min(keep, len(text)) * limit // (tokens + 1)
        return shorten(text, keep)

    def _shows(self, messages: list[Message]) -> bool:
        try:
            return _MARK in self._render(messages)
        except UsageError:
            return False

    def _render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program, and fails as it likes
            roles = ", ".join(message["role"] for message in messages)
            raise UsageError(f"the chat template rejects the roles {roles}: {error}") from error
        return rendered

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids


def _said(messages: Sequence[Message]) -> _Said:
    return tuple((message["role"], message_text(message)) for message in messages)


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _defuse(controls: re.Pattern[str], text: str) -> str:
    """Break each control token with a space, so that it encodes as ordinary text."""
    replaced = 1
    while replaced:  # one control token can hold another
        text, replaced = controls.subn(lambda match: f"{match[0][0]} {match[0][1:]}", text)
    return text
