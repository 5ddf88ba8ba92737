"""A model's own format for tools, calls, thoughts and ends of turn.

Nothing here knows a family. How to write one is found by rendering small chats with its template,
and transformers reads its turns.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from mtrl.chat import actions
from mtrl.chat.actions import ANSWER, CALL, END_ANSWER, END_CALL, END_THINK, THINK, parse_action
from mtrl.chat.renderers.base import (
    MARK,
    REMEMBERED,
    Renderer,
    ThoughtMarkers,
    add_message,
    any_of,
    as_user_text,
    defuse,
    jinja_literal,
    message_of,
)
from mtrl.chat.renderers.tags import without_lessons
from mtrl.errors import EnvFailure, UsageError, warn_once
from mtrl.types import Message, Tools, Turn

_THOUGHT = "mtrl5e1d2b"
_TEXT = {"text": {"type": "string", "description": "Any text."}}
_FUNCTION = {"name": "tool_name", "parameters": {"type": "object", "properties": _TEXT}}
_TOOLS = [{"type": "function", "function": _FUNCTION | {"description": "It does nothing."}}]
_ASKED, _RESULT = message_of("user", "?"), message_of("tool", "!")
_CALL_TAGS = any_of({CALL, END_CALL})
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")
_LAST_TAG = re.compile(r"[<\[][^<\[]*\Z")
_SHOWS_THE_TOOLS = """\
{%%- if tools -%%}
    {%%- set listed = namespace(text="You may call these tools:") -%%}
    {%%- for tool in tools -%%}
        {%%- set listed.text = listed.text + "\\n" + tool.function | tojson -%%}
    {%%- endfor -%%}
    {%%- set has_system = messages[0].role == "system" -%%}
    {%%- set given = messages[0].content + "\\n\\n" if has_system else "" -%%}
    {%%- set system = given + listed.text + "\\nWrite a call like this:\\n" + %s -%%}
    {%%- set rest = messages[1:] if has_system else messages -%%}
    {%%- set messages = [{"role": "system", "content": system}] + rest -%%}
{%%- endif -%%}
"""


class NoToolFormat(UsageError):
    """The template writes no tool calls."""


class _End(NamedTuple):
    """The control token that ends one kind of turn."""

    mid_chat: str
    last: str


class NativeRenderer(Renderer):
    tool_format = "native"

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self.template = self.tokenizer.get_chat_template(tools=_TOOLS)
        self._opening = lru_cache(REMEMBERED)(self._encode_opening)
        self._after_a_turn = lru_cache(REMEMBERED)(self._encode_after_a_turn)
        self._in_prose = any_of(self._control_tokens - {THINK, END_THINK, ANSWER, END_ANSWER})
        self._has_system_role = self._shows([message_of("system", MARK), _ASKED], _TOOLS)

        self._arguments_as_text, self._calls_in_parallel = False, True
        self._takes_prose_beside_a_thought = self._takes_a_user_after_a_result = True
        if not self._writes([_ASKED, _calling(MARK), _RESULT]):
            self._arguments_as_text = True
            if not self._writes([_ASKED, _calling(MARK), _RESULT]):
                raise NoToolFormat("the model's chat template writes no tool calls")
        self._calls_in_parallel = self._writes([_ASKED, _calling("a", MARK), _RESULT, _RESULT])
        both = _calling(MARK) | {"content": "Well.", "reasoning_content": "Hm."}
        self._takes_prose_beside_a_thought = self._writes([_ASKED, both, _RESULT])
        self._takes_a_user_after_a_result = self._writes(
            [_ASKED, _calling("a"), _RESULT, message_of("user", MARK)]
        )
        self._closes_its_turns = bool(self._after_the_mark([_ASKED, _saying(MARK)], False).strip())
        # The key says whether the turn holds calls.
        self._ends = {False: self._find_end(_saying(MARK), _ASKED)}
        self._ends[True] = self._find_end(_calling(MARK), _RESULT)
        self._written_thought = self._find_thought_markers()
        self.thought = self._written_thought or ThoughtMarkers()
        ends = {text for end in self._ends.values() for text in end} - {self.thought.close_tag}
        self.end_ids.update(self.encode(text)[-1] for text in ends)
        described = [{"type": "function", "function": _FUNCTION | {"description": MARK}}]
        if not self._shows([_ASKED], described):
            self._show_the_tools()

    def read_with(self, response_template: dict[str, Any]) -> None:
        """Thoughts are found by their markers, so that one which is cut off is still a thought."""
        fields = dict(response_template["fields"])
        thought = fields.get("reasoning_content") or fields.get("thinking") or {}
        self.thought = self._written_thought or ThoughtMarkers()
        if not self._written_thought and isinstance(thought.get("open"), str):
            closing = thought.get("close") or re.sub(r"\\s\*|\\", "", thought["close_pattern"])
            self.thought = ThoughtMarkers(thought["open"], closing)
        # The template may be another family's, which begins and ends its turns in other ways.
        if "content" in fields:
            ends = sorted({self.decode([token]) for token in self.end_ids} & self._control_tokens)
            fields["content"] = _also_closed_by(ends, fields["content"])
        self.response_template = {
            "defaults": response_template.get("defaults", {}),
            "start_anchor_pattern": self.thought.start_of_a_turn,
            "fields": fields,
        }
        kept = {name: field for name, field in fields.items() if field is not thought}
        self._without_thoughts = self.response_template | {"fields": kept}

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        return self._opening(json.dumps([messages, actions.standard_schemas(tools)])).copy()

    def bridge(self, turn_ids: Sequence[int], added: Sequence[Message]) -> list[int]:
        names = [call.name for call in parse_action(added[0]).calls]
        ids = self._after_a_turn(json.dumps([names, added[1:]]))
        end = self._ends[bool(names)]
        return ([] if self.decode(turn_ids[-1:]) in end else self.encode(end.mid_chat)) + ids

    def parse(self, turn: Turn, tools: Tools = ()) -> Message:
        thought, text = self._split_off_the_thought(self.text(turn))
        has_ended = turn.ids[-1] in self.end_ids
        end = self.decode(turn.ids[-1:]) if has_ended else ""
        if has_ended and not any(end in ends for ends in self._ends.values()):
            end = self._ends[False].last
        try:
            parsed = self.tokenizer.parse_response(
                text + end, self._without_thoughts, prefix="", tools=list(tools)
            )
            content, calls = parsed.get("content") or "", _listed(parsed.get("tool_calls"))
            # The parser would close a call that was cut off, with whatever arguments it had.
            if (calls and not has_ended) or (len(calls) > 1 and not self._calls_in_parallel):
                raise ValueError
        except Exception:  # the text is the model's, and a parser fails on it as it likes
            content, calls = text, [actions.UNREADABLE_CALL]
        content = defuse(_CALL_TAGS, str(content).removesuffix(end))  # tags are not its format
        extras = {"reasoning_content": thought, "tool_calls": calls}
        return _saying(content) | {key: value for key, value in extras.items() if value}

    def turns(self, messages: Sequence[Message], tools: Tools = ()) -> list[Turn]:
        messages = without_lessons(list(messages), tools)
        return super().turns(list(self._split_parallel_calls(messages)), tools)

    def written(self, prompt_ids: Sequence[int], chat: Sequence[Message], index: int) -> list[int]:
        thought, message = self._thought_and_rest(chat[index])
        follows_results = index > 0 and chat[index - 1]["role"] == "tool"
        header, write = self._writer(follows_results)
        text = write(_with_thought(message, thought))
        is_open = self.opens_thinking(prompt_ids)
        if text.startswith(header) and thought in text and not self.thought.is_open_in(text):
            text = text[len(header) :]
        else:  # the header opens or closes a thought, where the template's own history does not
            header, write = self._writer(follows_results=False)
            bare = write(message)
            text = self._split_off_the_thought(bare[len(_shared_start(header, bare)) :])[1]
            text = text.lstrip().removeprefix(self.thought.close_tag).lstrip() if is_open else text
            if self._closes_thinking(prompt_ids) and thought:
                warn_once(
                    "Warning: thinking is switched off, so demonstrations lose their thoughts."
                )
            elif is_open or thought:
                text = self.thought.opening * (not is_open) + thought + self.thought.closing + text
        end = self._ends["tool_calls" in message]
        text = text.rpartition(end.last)[0] if self._closes_its_turns else text
        goes_on = index + 1 < len(chat) and end.mid_chat != self.thought.close_tag
        return self.encode(text + (end.mid_chat if goes_on else end.last))

    def whole_chat(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        return self._render(self._adapt(messages), actions.standard_schemas(tools))

    def _encode_opening(self, key: str) -> list[int]:
        messages, tools = json.loads(key)
        try:
            return self.encode(self._render(self._adapt(messages), self._defused(tools)))
        except UsageError as error:
            if any(message["role"] == "assistant" for message in messages):
                raise EnvFailure(str(error)) from error  # what one model wrote must not end a run
            raise

    def _encode_after_a_turn(self, key: str) -> list[int]:
        names, replies = json.loads(key)
        said = _calling(*["?"] * (len(names) - 1), MARK) if names else _saying(MARK)
        for call, name in zip(said.get("tool_calls", ()), names, strict=True):
            call["function"]["name"] = name.replace(MARK, "")  # some templates label results
        after = self._after_the_mark([_ASKED, said, *replies])
        return self.encode(after.partition(self._ends[bool(names)].mid_chat)[2])

    def _adapt(self, messages: Sequence[Message]) -> list[Message]:
        """Messages as templates take them, their control tokens defused."""
        adapted: list[Message] = []
        unanswered: list[dict[str, Any]] = []
        for message in self._split_parallel_calls(messages):
            role, text = message["role"], actions.content_text(message.get("content"))
            if role == "assistant":
                thought, said = self._thought_and_rest(message)
                adapted.append(_with_thought(said, thought))
                unanswered = list(said.get("tool_calls", ()))
            elif role == "tool" and unanswered:
                call = unanswered.pop(0)
                about = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                adapted.append(message_of(role, self._result_text(text)) | about)
            elif role == "tool":
                add_message(adapted, "user", as_user_text(self._result_text(text)))
            elif (
                adapted and adapted[-1]["role"] == "tool" and not self._takes_a_user_after_a_result
            ):
                adapted[-1]["content"] += "\n\n" + defuse(self._controls, text)
            else:
                role = "user" if role == "system" and not self._has_system_role else role
                add_message(adapted, role, defuse(self._in_prose, text))
        return adapted

    def _thought_and_rest(self, message: Message) -> tuple[str, Message]:
        """An assistant's message as its thought, and a message with the rest."""
        action = parse_action(message)
        text = action.preamble if action.calls else action.text
        found = actions.LEADING_THOUGHT.match(text)
        thought = defuse(self._controls, found[1].strip()) if found else ""
        prose = defuse(self._in_prose, text[found.end() if found else 0 :].strip())
        if not action.calls:
            return thought, _saying(prose or "...")  # some templates refuse an empty message
        if thought and not self._takes_prose_beside_a_thought:
            thought, prose = f"{thought}\n{prose}".strip(), ""
        calls = []
        for number, call in enumerate(action.calls):
            name, arguments = self._defused([call.name, call.arguments])
            if self._arguments_as_text:
                arguments = json.dumps(arguments, ensure_ascii=False)
            function = {"name": name, "arguments": arguments}
            # Some templates insist on ids of nine letters or digits.
            calls.append({"id": f"call{number:05}", "type": "function", "function": function})
        return thought, _saying(prose) | {"tool_calls": calls}

    def _split_parallel_calls(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Where a turn holds one call at most, several become turns of their own."""
        waiting: list[Message] = []
        for message in messages:
            is_split = message["role"] == "assistant" and not self._calls_in_parallel
            if is_split and len((action := parse_action(message)).calls) > 1:
                whole = message | actions.as_message(action, actions.call_ids(action, 0))
                whole.pop("reasoning_content", None)  # it is in the content now
                first, *others = (whole | {"tool_calls": [call]} for call in whole["tool_calls"])
                message, waiting = first, [other | {"content": ""} for other in others]
            yield message
            if message["role"] == "tool" and waiting:
                yield waiting.pop(0)

    def _defused(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {self._defused(key): self._defused(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self._defused, data))
        return defuse(self._controls, data) if isinstance(data, str) else data

    def _split_off_the_thought(self, text: str) -> tuple[str, str]:
        opening, closing = self.thought.opening.strip(), self.thought.close_tag
        if not text.lstrip().startswith(opening):
            return "", text
        thought, _, rest = text.lstrip().removeprefix(opening).partition(closing)
        return thought.strip(), rest.lstrip("\n")

    def _writer(self, follows_results: bool) -> tuple[str, Callable[[Message], str]]:
        """The header of a turn, and a function that renders a last turn with its header."""
        marked = [message_of("user", MARK)]
        chat = [_ASKED, _calling("?"), message_of("tool", MARK)] if follows_results else marked

        def write(message: Message) -> str:
            return self._render([*self._adapt(chat), message], _TOOLS, False).partition(MARK)[2]

        return self._after_the_mark(chat), write

    def _after_the_mark(self, chat: Sequence[Message], add_generation_prompt: bool = True) -> str:
        return self._render(self._adapt(chat), _TOOLS, add_generation_prompt).partition(MARK)[2]

    def _writes(self, chat: list[Message]) -> bool:
        return self._shows(self._adapt(chat), _TOOLS)

    def _find_end(self, said: Message, reply: Message) -> _End:
        """Where a template leaves a turn open, the model ends it with the next role's header."""
        last = self._after_the_mark([_ASKED, said], False).rstrip()
        closing = list(self._controls.finditer(last)) if self._closes_its_turns else []
        known = (token for token in closing if self.encode(token[0])[-1] in self.end_ids)
        final = next(known, closing[-1] if closing else None)
        within = len(last[: final.start()].rstrip() if final else last)
        mid_chat = self._controls.search(self._after_the_mark([_ASKED, said, reply]), within)
        if (
            mid_chat is None
            or len(self.encode(mid_chat[0])) > 1
            or (self._closes_its_turns and not final)
        ):
            raise UsageError("the chat template ends no turn with a control token")
        return _End(mid_chat[0], (final or mid_chat)[0])

    def _find_thought_markers(self) -> ThoughtMarkers | None:
        """The closing is what follows a thought before both a call and an answer."""
        header, write = self._writer(follows_results=False)
        said = (self._thought_and_rest(message)[1] for message in (_saying("a"), _calling("b")))
        texts = [write(_with_thought(message, _THOUGHT)) for message in said]
        if not (parts := [text.split(_THOUGHT) for text in texts if _THOUGHT in text]):
            return None
        before, afters = parts[0][0], [after for _, after in parts]
        opening = before[len(_shared_start(header, before)) :]
        if not opening.strip() and (prefilled := _LAST_TAG.search(before)):
            opening = prefilled[0]
        first_tag = re.split(r"(?<=[>\]])", afters[0])[0]
        closing = _shared_start(*afters) if len(afters) > 1 else first_tag
        return ThoughtMarkers(opening, closing)

    def _show_the_tools(self) -> None:
        """For a template that writes calls, but leaves the list of tools to the system prompt."""
        header, write = self._writer(follows_results=False)
        text = write(self._thought_and_rest(_calling("..."))[1])
        call = text[len(_shared_start(header, text)) :].rpartition(self._ends[True].last)[0]
        self.template = _SHOWS_THE_TOOLS % jinja_literal(call) + self.template


def _saying(content: str) -> Message:
    return message_of("assistant", content)


def _with_thought(message: Message, thought: str) -> Message:
    return message | {"reasoning_content": thought, "thinking": thought} if thought else message


def _calling(*texts: str) -> Message:
    calls = [{"function": {"name": _FUNCTION["name"], "arguments": {"text": t}}} for t in texts]
    return _saying("") | {"tool_calls": calls}


def _also_closed_by(ends: list[str], field: dict[str, Any]) -> dict[str, Any]:
    if pattern := field.get("close_pattern"):
        missing = [re.escape(end) for end in ends if re.escape(end) not in pattern]
        return field | {"close_pattern": "|".join([pattern, *missing])}
    closers = [field["close"]] if isinstance(field.get("close"), str) else field.get("close", [])
    return field | {"close": list(dict.fromkeys([*closers, *ends]))}


def _listed(calls: Any) -> list[Any]:
    """A block that holds several calls is parsed as a list."""
    if not isinstance(calls, list):
        return [calls] if calls else []
    return [call for block in calls for call in _listed(block)]


def _shared_start(*texts: str) -> str:
    """Their common prefix, which never ends within a tag."""
    return _UNFINISHED_TAG.sub("", commonprefix(texts))  # noqa: RUF071 (they are no paths)
