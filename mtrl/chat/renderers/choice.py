"""Choosing a model's format, and checking it by a round trip before anything is trained."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from importlib.resources import files
from typing import Any

import yaml

from mtrl.chat.actions import answer_text, as_message, call_ids, parse_action, without_thinking
from mtrl.chat.renderers.base import Renderer, message_of
from mtrl.chat.renderers.native import NativeRenderer, NoToolFormat
from mtrl.chat.renderers.tags import TagRenderer, unwrapped
from mtrl.config.commands import ModelConfig
from mtrl.errors import UsageError, warn_once
from mtrl.types import Action, Message, ToolCall, Turn

_TYPES = {"text": "string", "count": "integer", "exact": "boolean", "items": "array"}
_PROPERTIES = {name: {"type": kind, "description": f"The {name}."} for name, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_FUNCTION = {"name": "look_up", "description": "Look a text up.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ASKED = message_of("user", "Where is it?")


def _calling(**arguments: Any) -> Message:
    action = Action("", calls=(ToolCall("look_up", arguments),))
    return as_message(action, call_ids(action, 0))


_CHAT = [
    _ASKED,
    message_of("assistant", "Let me see."),
    message_of("user", "Go on."),
    _calling(text="the old mill", count=2),
    message_of("tool", "It is in Keban."),
    message_of("assistant", answer_text("Keban")),
    message_of("user", "Thank you."),
]
_HARDER = [
    _calling(text="1984", exact=False, items=[1, "a"]),
    _calling(text='it\'s "so", (x=1)'),
    _calling(text="    if x:\n        y"),
    message_of("assistant", "So, f(x) is odd."),
]


def renderer_for(
    tokenizer: Any, eos_ids: int | Sequence[int] | None, config: ModelConfig
) -> Renderer:
    """A model that mtrl trained in tags gets its own template back, and keeps to tags."""
    asked = config.tool_format
    if original := unwrapped(tokenizer.chat_template):
        tokenizer.chat_template, tokenizer.response_template = original, None
        asked = "tags" if asked == "auto" else asked
    arguments = tokenizer, eos_ids, config.max_observation_tokens, config.chat_template_kwargs
    renderer: Renderer = (
        TagRenderer(*arguments) if asked == "tags" else _preferring_native(*arguments)
    )
    if asked == "native" and renderer.tool_format != asked:
        raise UsageError(
            f"tool_format: the template of {tokenizer.name_or_path} writes no tool calls; use tags"
        )
    _note_unread_kwargs(renderer.template, config)
    if problem := _round_trip_problem(renderer):
        notice = f"the chat template of {tokenizer.name_or_path} fails its round trip: {problem}"
        if asked != "tags":
            raise UsageError(
                f"{notice}. To train in mtrl's tags all the same, use --tool-format tags"
            )
        warn_once(f"Warning: in tags, {notice}. See what it is given with `mtrl render`.")
    return renderer


def _preferring_native(tokenizer: Any, *arguments: Any) -> Renderer:
    try:
        renderer = NativeRenderer(tokenizer, *arguments)
    except NoToolFormat:
        return TagRenderer(tokenizer, *arguments)
    except UsageError as error:
        raise UsageError(
            f"{error}; to use mtrl's tags in its place, give --tool-format tags"
        ) from None
    chats = [_CHAT, *([_ASKED, message] for message in _HARDER)]
    written = [(chat, renderer.turns(chat, _TOOLS)) for chat in chats]

    def score(response_template: dict[str, Any]) -> tuple[bool, int]:
        """Whether it reads the plain chat back, and how many chats it does in all."""
        renderer.read_with(response_template)
        is_read = [not any(_misread(renderer, chat, turns)) for chat, turns in written]
        return is_read[0], sum(is_read)

    renderer.read_with(max(_response_templates(tokenizer), key=score))
    return renderer


def _response_templates(tokenizer: Any) -> Iterator[dict[str, Any]]:
    """The model's own, mtrl's and TRL's.

    TRL hands its own out only for a chat template that is letter for letter one which it knows, and
    a fine-tuned model's seldom is.
    """
    from trl import chat_template_utils  # it takes seconds, and a model without calls needs none

    if template := getattr(tokenizer, "response_template", None):
        yield template
    ours = files(__package__).joinpath("response_templates.yaml").read_text(encoding="utf-8")
    for name, template in yaml.safe_load(ours).items():
        if not name.startswith("."):
            yield {"defaults": {"role": "assistant"}, **template}
    for template in vars(chat_template_utils).values():
        if isinstance(template, dict) and "tool_calls" in template.get("fields", ()):
            template = deepcopy(template)
            arguments = template["fields"]["tool_calls"].get("content_args", {})
            if arguments.get("value_parser") == {"name": "text"}:
                del arguments["value_parser"]  # it would strip the indentation of code
            yield template


def _round_trip_problem(renderer: Renderer) -> str | None:
    """A chat is written turn by turn, read back, and compared with the template's own text."""
    tools = _TOOLS if renderer.tool_format == "native" else ()  # in tags, the template gets none
    turns = renderer.turns(_CHAT, tools)
    if misread := next(_misread(renderer, _CHAT, turns), None):
        return f"mtrl cannot read back the turn {misread!r}"
    ids = [token for turn in turns for token in (*turn.prompt_ids, *turn.ids)]
    pieces = renderer.decode(ids + renderer.bridge(turns[-1].ids, _CHAT[-2:]))
    ours, theirs = (
        _normalised(renderer, text) for text in (pieces, renderer.whole_chat(_CHAT, tools))
    )
    for message in _CHAT:
        if _normalised(renderer, message["content"]) not in theirs:
            return f"it leaves out a message of the role {message['role']}"
    # A template may move the system prompt or the tools as a chat grows, so both begin after them.
    start = _normalised(renderer, _ASKED["content"])
    if ours.partition(start)[2] != theirs.partition(start)[2]:
        return "a chat that is written turn by turn differs from the whole chat as it writes it"
    return None


def _misread(renderer: Renderer, chat: list[Message], turns: Sequence[Turn]) -> Iterator[str]:
    said = (message for message in chat if message["role"] == "assistant")
    for message, turn in zip(said, turns, strict=True):
        if _meaning(renderer.parse(turn, _TOOLS)) != _meaning(message):
            yield renderer.decode(turn.ids)


def _meaning(said: str | Message) -> object:
    action = parse_action(said)
    calls = [(call.name, call.arguments) for call in action.calls]
    return calls or without_thinking(action.text).strip()


def _normalised(renderer: Renderer, text: str) -> str:
    """Without what templates rewrite in a chat's history: empty thoughts, and ends of turn."""
    thought = renderer.thought
    ends = (renderer.decode([token]) for token in renderer.end_ids)
    for marker in (thought.opening.strip(), thought.close_tag, *ends):
        text = text.replace(marker, "")
    return re.sub(r"\s", "", text)


def _note_unread_kwargs(template: str, config: ModelConfig) -> None:
    for name in config.chat_template_kwargs:
        if not re.search(rf"\b{name}\b", template):
            warn_once(
                f"Note: chat_template_kwargs.{name} has no effect: the template never reads it."
            )
