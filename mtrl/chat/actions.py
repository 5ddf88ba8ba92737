"""The action language: `<think>`, then `<tool_call>`s or a reply, which may hold an `<answer>`.

Everything here takes untrusted model output, runs in linear time and never raises.
"""

import json
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

from mtrl.text import encodable
from mtrl.types import Action, Message, Step, ToolCall, Tools

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
ANSWER, END_ANSWER = "<answer>", "</answer>"
TAGS = (THINK, END_THINK, CALL, END_CALL, ANSWER, END_ANSWER)

MAX_ACTION_CHARS = 1_000_000
MAX_CALLS_PER_TURN = 8

LEADING_THOUGHT = re.compile(rf"\s*{THINK}(.*?)(?:{END_THINK}\s*|\Z)", re.S)
_TAG = re.compile("|".join(TAGS))
_NEXT_CALL = re.compile(rf"\s*{CALL}")
_UP_TO_END_CALL = re.compile(
    rf'(?:[^"<]++|"(?:[^"\\]++|\\.)*+"|(?!{END_CALL})<)*+(?={END_CALL})', re.S
)
_CALL_MARKUP = re.compile(r"< ?/?tool_call>")  # with a space where a renderer has defused it
_CALLED_NAME = re.compile(r"""["']name["']: ?["']([\w.-]{1,128})["']""")
_ARGUMENTS = re.compile(r"""["'](?:arguments|parameters)["']:""")
_AS_A_FUNCTION = re.compile(r"\A([\w.-]++)\(.*\)\Z", re.S)
_CLOSERS = {THINK: END_THINK, CALL: END_CALL, ANSWER: END_ANSWER}
NO_ACTION = f"Reply with a tool call or one {ANSWER}...{END_ANSWER}."
BAD_CALL = "The tool call could not be read."
CALL_FORM = 'A tool call is a JSON object with a "name" and an "arguments" object.'
_UNCLOSED_CALL = f"{CALL} was not closed with {END_CALL}."
BRIEF = "brief"
"""A key beside a tool's `function`. It asks a renderer not to spell out the tool's schema."""
UNREADABLE_CALL: dict[str, Any] = {"function": None}
_REASONING_FIELDS = (
    *("reasoning_content", "reasoning", "reasoning_text", "thinking"),
    *("reasoning_details", "thinking_blocks"),
)


def parse_action(action: Any) -> Action:
    """Parse the assistant's text, or an assistant message that may hold `tool_calls`."""
    if isinstance(action, Mapping):
        return replace(_parse_message(action), cut_off=action.get("finish_reason") == "length")
    if not isinstance(action, str):
        return Action("", error=NO_ACTION)
    if len(action) > MAX_ACTION_CHARS:
        return Action("", error=f"A turn holds at most {MAX_ACTION_CHARS:,} characters.")
    return _parse_text(encodable(action))


def tries_to_call(reply: str, tools: Container[str]) -> bool:
    """Whether a reply with no readable call holds the remains of one."""
    names = _CALLED_NAME.findall(reply) if _ARGUMENTS.search(reply) else []
    names += _AS_A_FUNCTION.findall(reply)
    return bool(_CALL_MARKUP.search(reply)) or any(name in tools for name in names)


def closes_an_action(text: str) -> bool:
    return END_CALL in text or END_ANSWER in text


def has_overrun(text: str) -> bool:
    """Whether `text` holds a whole action and has gone on to something that is not a call.

    Sampling stops there, before the model can invent the tool's result.
    """
    opener, start, _ = _find_opener(text)
    if opener is None:
        return False
    bodies, end = _read_blocks(text, opener, start, is_whole=False)
    rest = text[end:].lstrip()
    if not bodies or not rest:
        return False
    return opener == ANSWER or not CALL.startswith(rest[: len(CALL)])


def is_thinking(text: str) -> bool:
    """Whether `text` ends inside a thought."""
    return _find_opener(text)[0] is None and text.rfind(THINK) > text.rfind(END_THINK)


def without_thinking(text: str) -> str:
    before, *thoughts = text.split(THINK)
    return before + "".join(thought.partition(END_THINK)[2] for thought in thoughts)


def call_text(name: str, arguments: Any) -> str:
    return CALL + json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) + END_CALL


def answer_text(answer: str) -> str:
    return ANSWER + answer + END_ANSWER


def standard_schemas(tools: Tools) -> list[dict[str, Any]]:
    """The tools without mtrl's own key, as chat templates and servers take them."""
    return [{key: value for key, value in tool.items() if key != BRIEF} for tool in tools]


def content_text(content: Any) -> str:
    """A message's content, which chat APIs give as text, as a list of parts or as null."""
    if isinstance(content, list):
        content = "".join(str(p.get("text", "")) for p in content if isinstance(p, Mapping))
    return encodable(content) if isinstance(content, str) else ""


def message_text(message: Message) -> str:
    """A message as text; an assistant's is spelled in the action language."""
    if message["role"] == "assistant":
        return parse_action(message).text
    return content_text(message.get("content"))


def message_key(message: Message) -> str:
    """What a message says, however a client has spelled it. Clients often drop the thinking."""
    if message["role"] != "assistant":
        return json.dumps([message["role"], content_text(message.get("content"))])
    action = parse_action(message)
    prose = without_thinking(action.preamble if action.calls else action.text).strip()
    return json.dumps([prose, [(c.name, c.arguments) for c in action.calls]], sort_keys=True)


def shared_length(chat: list[Any], other: list[Any]) -> int:
    """The length of two chats' common prefix. It is fast if one continues the other."""
    length = min(len(chat), len(other))
    if chat[:length] == other[:length]:
        return length
    return next(place for place in range(length) if chat[place] != other[place])


def call_ids(action: Action, turn: int) -> list[str]:
    """A call that was written as text has no id, and so gets one from its place."""
    return [call.id or f"call_{turn}_{n}" for n, call in enumerate(action.calls)]


def as_message(action: Action, ids: Iterable[str]) -> Message:
    """The action as a chat API would have returned it."""
    if not action.calls:
        return {"role": "assistant", "content": action.text}
    calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            },
        }
        for call, call_id in zip(action.calls, ids, strict=True)
    ]
    return {"role": "assistant", "content": action.preamble, "tool_calls": calls}


def messages_of(step: Step, turn: int) -> list[Message]:
    """The assistant's message, and those that answered it."""
    ids, error = call_ids(step.action, turn), step.action.error
    messages = [as_message(step.action, ids)]
    for call_id, result in zip(ids, step.results, strict=False):
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result.text})
    said = (f"Error: {error}" if error else None, step.reply)
    return messages + [{"role": "user", "content": text} for text in said if text is not None]


def _parse_text(text: str) -> Action:
    opener, start, tags_pair = _find_opener(text)
    if opener is None:
        return Action(text, tidy=tags_pair and bool(without_thinking(text).strip()))
    bodies, end = _read_blocks(text, opener, start)
    if not bodies:
        return Action(text) if opener == ANSWER else Action(text, error=_UNCLOSED_CALL)
    if opener == ANSWER:
        answer = bodies[0].strip()
        is_one_answer = bool(answer) and not _TAG.search(answer + text[end:])
        return Action(text, answer=answer, tidy=tags_pair and is_one_answer)
    tidy = tags_pair and not text[end:].strip()
    return _with_calls(text, text[:start], [_read_call(_load(body)) for body in bodies], tidy)


def _parse_message(message: Mapping[str, Any]) -> Action:
    content = content_text(message.get("content"))
    if reasoning := _reasoning_of(message):
        content = THINK + reasoning.replace(END_THINK, "< /think>") + END_THINK + content
    entries = message.get("tool_calls")
    if not entries:
        return parse_action(content)
    if not isinstance(entries, list | tuple):
        return Action(content, error=BAD_CALL)
    calls = [_read_api_call(entry) for entry in entries]
    text = content + "".join(call_text(call.name, call.arguments) for call in calls if call)
    return _with_calls(text, content, calls, _find_opener(content)[2])


def _reasoning_of(message: Mapping[str, Any]) -> str:
    """Each API has its own field for it, or puts it among the parts of the content."""
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    thoughts = [part for part in parts if isinstance(part, Mapping) and "thinking" in part]
    for reasoning in (*map(message.get, _REASONING_FIELDS), thoughts):
        if isinstance(reasoning, list):
            blocks = (block for block in reasoning if isinstance(block, Mapping))
            texts = (b.get("thinking") or b.get("text") or b.get("summary") for b in blocks)
            reasoning = "".join(map(content_text, texts))
        if text := content_text(reasoning):
            return text
    return ""


def _with_calls(text: str, preamble: str, calls: list[ToolCall | None], tidy: bool) -> Action:
    if None in calls:
        return Action(text, error=BAD_CALL)
    if len(calls) > MAX_CALLS_PER_TURN:
        return Action(text, error=f"A turn holds at most {MAX_CALLS_PER_TURN} tool calls.")
    return Action(text, preamble, tuple(filter(None, calls)), tidy=tidy)


def _find_opener(text: str) -> tuple[str | None, int, bool]:
    """The first call or answer tag outside thinking, its offset, and whether earlier tags pair."""
    thinking, paired = False, True
    for match in _TAG.finditer(text):
        tag = match.group()
        if thinking:
            thinking = tag != END_THINK
            paired = paired and tag != THINK
        elif tag == THINK:
            thinking = True
        elif tag in _CLOSERS:
            return tag, match.start(), paired
        else:
            paired = False
    return None, len(text), paired and not thinking


def _read_blocks(
    text: str, opener: str, start: int, is_whole: bool = True
) -> tuple[list[str], int]:
    """The bodies of one answer, or of calls in a row, and the offset after the last.

    A closing tag within a JSON string ends no call, unless the turn ends with that string open.
    """
    closer, bodies, minds_strings = _CLOSERS[opener], list[str](), opener == CALL
    end, body_start = start, start + len(opener)
    while (body_end := text.find(closer, body_start)) >= 0:
        if minds_strings and _ends_in_a_string(text[body_start:body_end]):
            if body := _UP_TO_END_CALL.match(text, body_start):
                body_end = body.end()
            elif is_whole:
                minds_strings = False
            else:
                break
        bodies.append(text[body_start:body_end])
        end = body_end + len(closer)
        if opener != CALL or not (following := _NEXT_CALL.match(text, end)):
            break
        body_start = following.end()
    return bodies, end


def _ends_in_a_string(text: str) -> bool:
    """Whether it is good JSON so far, and stops within a string."""
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        return str(error).startswith("Unterminated string")
    return False


def _load(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _read_api_call(entry: Any) -> ToolCall | None:
    if not isinstance(entry, Mapping):
        return None
    call = _read_call(entry.get("function", entry))
    return replace(call, id=entry["id"]) if call and isinstance(entry.get("id"), str) else call


def _read_call(call: Any) -> ToolCall | None:
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments")
    if arguments is None or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
        arguments = {}
    elif isinstance(arguments, str):  # chat APIs send the arguments as JSON text
        arguments = _load(arguments)
    try:  # a copy that holds only what can be stored and tokenised
        arguments = _load(encodable(json.dumps(arguments, ensure_ascii=False)))
    except (TypeError, ValueError, RecursionError):
        return None
    return ToolCall(encodable(call["name"]), arguments) if isinstance(arguments, dict) else None
