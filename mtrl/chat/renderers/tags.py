"""mtrl's own tags, which any chat template can carry as plain text.

No model knows them beforehand, so the system prompt gets a *lesson* for each tool: its description
and a sample call.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from typing import Any

from mtrl.chat.actions import (
    BAD_CALL,
    BRIEF,
    CALL,
    CALL_FORM,
    END_CALL,
    END_THINK,
    TAGS,
    THINK,
    call_text,
    content_text,
    message_text,
)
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
from mtrl.types import Message, Tools, Turn

_Said = tuple[tuple[str, str], ...]  # each message's role and text
_WRAPPED = re.compile(r'\{# own template #\}\{\{ "" \}\}(.*)\{\{ "" \}\}\{# end of it #\}', re.S)
_CLOSING_LINES = ("When you know, reply ", "To end, reply ")
"""How the line of a system prompt begins that says how to answer. Lessons go before it."""
_ERRORS_IN_TAGS = {
    "Reply with a tool call or": f"Reply with one {CALL}...{END_CALL} or",
    BAD_CALL: CALL_FORM,
}
"""How an environment's errors begin, and the wording that also teaches the tags."""
_PLAIN_ERRORS = {tagged: plain for plain, tagged in _ERRORS_IN_TAGS.items()}
_SCHEMA_LINE = "\nSchema of its arguments: "
_OF_PLAIN_ARGUMENTS = {"type", "properties", "required", "additionalProperties", "title"}
_OF_A_PLAIN_ARGUMENT = {"type", "default", "title"}
_PLAIN_TYPES = ("string", "integer", "number", "boolean")


class TagRenderer(Renderer):
    """The lessons show the tools, and so the template is given none."""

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
        self.response_template = self._make_response_template()

    def shown(self, messages: list[Message], tools: Tools) -> list[Message]:
        return in_tags(messages, tools)

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        return self._opening(_said(messages, tools)).copy()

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
        end = self._turn_end or [self.tokenizer.eos_token_id]
        return self.encode(defuse(self._controls_but_tags, text)) + end

    def whole_chat(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        return self._render(self._adapt(_said(messages, tools)))

    def serving_template(self) -> str:
        values = {
            "MARK": MARK,
            "HAS_SYSTEM_ROLE": self._has_system_role,
            "HAS_TOOL_ROLE": self._has_tool_role,
            "CLOSING_LINES": _CLOSING_LINES,
            "WORDINGS": list(_ERRORS_IN_TAGS.items()),
        }
        # Jinja drops the newline that ends a file, but not one within it.
        texts = {"OWN_TEMPLATE": super().serving_template().removesuffix("\n")}
        texts |= {name: jinja_literal(value) for name, value in values.items()}
        wrapper = files(__package__).joinpath("tags.jinja").read_text(encoding="utf-8")
        return re.sub(r"\$([A-Z_]+)", lambda name: texts[name[1]], wrapper)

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

    def _make_response_template(self) -> dict[str, Any]:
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


def in_tags(chat: Sequence[Message], tools: Tools) -> list[Message]:
    """An environment's chat as a model that calls tools in tags is given it."""
    return with_lessons([_with_error_reworded(m, _ERRORS_IN_TAGS) for m in chat], tools)


def with_lessons(chat: list[Message], tools: Tools) -> list[Message]:
    """A lesson that the system prompt holds already is not added again."""
    system = [content_text(m.get("content")) for m in chat[:1] if m["role"] == "system"]
    missing = [tool for tool in tools if _brief_lesson(tool) not in "".join(system)]
    if not missing:
        return chat
    lines = system[0].split("\n") if system else []
    closings = (n for n, line in enumerate(lines) if line.startswith(_CLOSING_LINES))
    place = max(closings, default=len(lines))
    lines[place:place] = map(_lesson, missing)
    return [message_of("system", "\n".join(lines)), *chat[len(system) :]]


def without_lessons(chat: list[Message], tools: Tools) -> list[Message]:
    """A chat that was stored as a model saw it in tags, as its environment gave it."""
    plain = []
    for message in chat:
        if message["role"] == "system":
            text = "\n" + content_text(message.get("content"))
            for tool in tools:
                text = re.sub(_lesson_pattern(tool), "", text)
            plain += [message | {"content": text[1:]}] if text else []
        else:
            plain.append(_with_error_reworded(message, _PLAIN_ERRORS))
    return plain


def _said(messages: Sequence[Message], tools: Tools = ()) -> _Said:
    return tuple((message["role"], message_text(message)) for message in in_tags(messages, tools))


def _with_error_reworded(message: Message, wordings: dict[str, str]) -> Message:
    text = message.get("content")
    if not (message["role"] == "user" and isinstance(text, str) and text.startswith("Error: ")):
        return message
    for old, new in wordings.items():
        text = text.replace(f"Error: {old}", f"Error: {new}")
    return message | {"content": text}


def _lesson(tool: dict[str, Any]) -> str:
    """It ends with the tool's schema if the sample leaves something out. tags.jinja does alike."""
    parameters = tool["function"].get("parameters") or {}
    if tool.get(BRIEF) or _sample_says_all(parameters):
        return _brief_lesson(tool)
    return _brief_lesson(tool) + _SCHEMA_LINE + json.dumps(parameters, ensure_ascii=False)


def _brief_lesson(tool: dict[str, Any]) -> str:
    return f"{tool['function'].get('description', '')}\n{_sample_call(tool)}".lstrip()


def _lesson_pattern(tool: dict[str, Any]) -> str:
    """It also finds a brief lesson, which has only the first paragraph and may differ in types."""
    function = tool["function"]
    description = str(function.get("description", "")).lstrip()
    call = re.escape(call_text(function["name"], {}).partition("{}")[0])
    texts = filter(None, (description, description.partition("\n\n")[0]))
    lessons = [*(rf"{re.escape(text)}\n{call}.*" for text in texts), re.escape(_sample_call(tool))]
    return rf"\n(?:{'|'.join(lessons)})(?:{_SCHEMA_LINE}.*)?"


def _sample_call(tool: dict[str, Any]) -> str:
    properties = (tool["function"].get("parameters") or {}).get("properties", {})
    sample = {name: _placeholder(spec) for name, spec in properties.items()}
    return call_text(tool["function"]["name"], sample)


def _sample_says_all(parameters: dict[str, Any]) -> bool:
    required = parameters.get("required", ())
    return parameters.keys() <= _OF_PLAIN_ARGUMENTS and all(
        isinstance(spec, dict)
        and spec.keys() <= _OF_A_PLAIN_ARGUMENT
        and spec.get("type") in _PLAIN_TYPES
        and (name in required or "default" in spec)
        for name, spec in parameters.get("properties", {}).items()
    )


def _placeholder(spec: Any) -> Any:
    spec = spec if isinstance(spec, dict) else {}  # `true` is a schema too
    if "default" in spec:
        return spec["default"]
    if "enum" in spec:
        return "|".join(map(str, spec["enum"]))
    samples = {"integer": 0, "number": 0.0, "boolean": False, "array": [], "object": {}}
    return samples.get(str(spec.get("type")), "...")
