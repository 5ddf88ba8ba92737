"""mtrl's own tags, which any chat template can carry as plain text."""

import re
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from typing import Any

from mtrl.chat.actions import CALL, END_CALL, END_THINK, PLAIN_WORDING, TAGS, THINK, message_text
from mtrl.chat.renderers.base import (
    MARK,
    REMEMBERED,
    Renderer,
    add_message,
    any_of,
    as_user_text,
    defuse,
    jinja_literal,
    message_of,
)
from mtrl.chat.tool_prompts import CLOSING_LINES
from mtrl.types import Message, Tools, Turn

_Said = tuple[tuple[str, str], ...]  # each message's role and text
_WRAPPED = re.compile(r'\{# own template #\}\{\{ "" \}\}(.*)\{\{ "" \}\}\{# end of it #\}', re.S)


class TagRenderer(Renderer):
    """The environment's system prompt shows the tools, and so the template is given none."""

    tool_format = "tags"

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._opening = lru_cache(REMEMBERED)(self._encode_opening)
        self._after_a_turn = lru_cache(REMEMBERED)(self._encode_after_a_turn)
        self._controls_but_tags = any_of(self._control_tokens - set(TAGS))  # prompts show these

        user, reply = message_of("user", "?"), message_of("assistant", "!")
        self._has_system_role = self._shows([message_of("system", MARK), user])
        tool, other = ([user, reply, message_of(role, MARK)] for role in ("tool", "none"))
        # A template that prints any role's name has no tool role: the model never saw one.
        self._has_tool_role = self._shows(tool) and (
            not self._shows(other)
            or self._render(tool) != self._render(other).replace("none", "tool")
        )
        last = self._find_turn_end([user, message_of("assistant", MARK)], False)
        # Some templates close only the chat's last turn with the end of text.
        within = last and self._find_turn_end([user, message_of("assistant", MARK), user], True)
        self._turn_end = within or last
        self.end_ids.update(last[-1:], within[-1:])
        self.response_template = self._describe_a_turn()

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        return self._opening(_said(messages)).copy()

    def bridge(self, turn_ids: Sequence[int], added: Sequence[Message]) -> list[int]:
        ids = self._after_a_turn(_said(added[1:]))
        end = self._turn_end
        ended = end and turn_ids[-1] == end[-1] and ids[: len(end)] == end
        return ids[len(end) :] if ended else ids.copy()

    def parse(self, turn: Turn, tools: Tools = ()) -> str:
        return self.text(turn)

    def written(self, prompt_ids: Sequence[int], chat: Sequence[Message], index: int) -> list[int]:
        text = message_text(chat[index])
        if self.opens_thinking(prompt_ids):
            text = text.removeprefix(THINK) if END_THINK in text else END_THINK + text
        end = self._turn_end or [self._tokenizer.eos_token_id]
        return self.encode(defuse(self._controls_but_tags, text)) + end

    def whole_chat(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        return self._render(self._adapt(_said(messages)))

    def serving_template(self) -> str:
        values = {
            "MARK": MARK,
            "HAS_SYSTEM_ROLE": self._has_system_role,
            "HAS_TOOL_ROLE": self._has_tool_role,
            "CLOSING_LINES": CLOSING_LINES,
            "WORDINGS": list(PLAIN_WORDING.items()),
        }
        # Jinja drops the newline that ends a file, but not one within it.
        own = {"OWN_TEMPLATE": self._with_kwargs_as_defaults().removesuffix("\n")}
        own |= {name: jinja_literal(value) for name, value in values.items()}
        wrapper = files(__package__).joinpath("tags.jinja").read_text(encoding="utf-8")
        return re.sub(r"\$([A-Z_]+)", lambda name: own[name[1]], wrapper)

    def _encode_opening(self, said: _Said) -> list[int]:
        return self.encode(self._render(self._adapt(said)))

    def _encode_after_a_turn(self, said: _Said) -> list[int]:
        rendered = self._render(self._adapt((("user", "?"), ("assistant", MARK), *said)))
        return self.encode(rendered.partition(MARK)[2])

    def _find_turn_end(self, chat: list[Message], add_generation_prompt: bool) -> list[int]:
        """The control token with which the template closes a turn, and white space before it."""
        closing = self._render(chat, (), add_generation_prompt).partition(MARK)[2]
        control = self._controls.search(closing)
        if control is None or closing[: control.start()].strip():
            return []
        return self.encode(closing[: control.end()])

    def _describe_a_turn(self) -> dict[str, Any]:
        """A call that is cut off or misspelled stays in the content, and so fails no request."""
        closed = r"\}" + END_CALL
        call = {
            "open_pattern": CALL
            + r'\{"name": "(?P<name>[^"]+)", "arguments": '
            + f"(?=.*?{closed})",
            "close_pattern": closed,
            "repeats": True,
            "content": "json",
            "content_args": {"allow_non_json": True},
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        }
        ends = sorted(self.decode([token]) for token in self.end_ids)
        return {
            "defaults": {"role": "assistant"},
            "start_anchor_pattern": self.thought.start_of_a_turn,
            "fields": {
                "reasoning_content": {"open": THINK, "close": END_THINK},
                "tool_calls": call,
                "content": {"close": ends, "repeats": True, "join": ""},
            },
        }

    def _adapt(self, said: _Said) -> list[Message]:
        """Plain-text messages in roles that the template knows, their control tokens defused."""
        adapted: list[Message] = []
        for role, text in said:
            if role == "tool":
                text = self._result_text(text)
                if not self._has_tool_role:
                    role, text = "user", as_user_text(text)
            else:
                text = defuse(self._controls_but_tags, text)
                if role == "system" and not self._has_system_role:
                    role = "user"
            add_message(adapted, role, text)
        return adapted


def unwrapped(template: object) -> str | None:
    """The model's own template, if this is one that `serving_template` wrote around it."""
    found = _WRAPPED.search(template) if isinstance(template, str) else None
    return found[1] + "\n" if found else None


def _said(messages: Sequence[Message]) -> _Said:
    return tuple((message["role"], message_text(message)) for message in messages)
