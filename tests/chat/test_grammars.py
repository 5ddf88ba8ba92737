"""Whatever a grammar lets through, in any family's format, is read back as what was demanded."""

import json
import random

import jsonschema
import numpy as np
import pytest
from families import FAMILIES, renderer_of

from mtrl.chat.actions import parse_action
from mtrl.chat.grammars.demands import MAX_SCHEMA_CHARS, BadSchema, demands_of
from mtrl.chat.grammars.lark import after_the_thought, grammar_for
from mtrl.chat.grammars.masks import Matcher, allows
from mtrl.chat.renderers.base import message_of
from mtrl.types import Turn

WORD = {"type": "string", "pattern": "^[a-z]+$", "maxLength": 4}
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
ORDER = {
    "type": "object",
    "properties": {
        "note": WORD,
        "size": {"$ref": "#/$defs/size"},
        "count": {"anyOf": [SMALL, {"type": "null"}]},
        "gift": {"type": "boolean"},
        "shelves": {"type": "array", "items": SMALL, "maxItems": 2},
    },
    "required": ["size", "gift"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["small", "large"]}},
}
SCHEMAS = {"order": ORDER, "wait": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "It acts.", "parameters": s}}
    for n, s in SCHEMAS.items()
]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "order"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "o", "schema": ORDER, "strict": True}}
ASKED = message_of("user", "?")
EVERY_FORMAT = [*FAMILIES, "smollm2", "phi3"]


def grammar_of(renderer, request, tools=TOOLS):
    prompt_ids = renderer.prompt([ASKED], tools)
    is_open = renderer.opens_thinking(prompt_ids)
    return grammar_for(demands_of(request, tools), renderer, is_open, False), prompt_ids


def random_turn(renderer, request, seed):
    grammar, prompt_ids = grammar_of(renderer, request)
    matcher, turn, rng = Matcher(grammar, renderer), Turn(prompt_ids), random.Random(seed)
    closing = renderer.encode(renderer.thought.close_tag)
    while not turn.ids or turn.ids[-1] not in renderer.end_ids:
        assert len(turn.ids) < 3000
        allowed = [mask] if isinstance(mask := matcher.mask, int) else None
        if not allowed:
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
        is_free = len(allowed) > 150 and closing[0] in allowed
        for token in closing if is_free and rng.random() < 0.3 else [rng.choice(allowed)]:
            turn.ids.append(token)
            matcher.take(token)
    return parse_action(renderer.parse(turn, TOOLS))


def accepts(renderer, request, tools, message):
    grammar, prompt_ids = grammar_of(renderer, request, tools)
    matcher = Matcher(grammar, renderer)
    for token in renderer.written(prompt_ids, [ASKED, message], 1):
        if matcher.mask is None or not allows(matcher.mask, token):
            return False
        if token in renderer.end_ids:
            break
        matcher.take(token)
    return True


def calling(name, arguments, content=""):
    calls = [{"function": {"name": name, "arguments": arguments}}]
    return message_of("assistant", content) | {"tool_calls": calls}


@pytest.mark.parametrize("family", EVERY_FORMAT)
def test_random_tokens_make_the_calls_and_the_json_that_were_demanded(family):
    renderer, names = renderer_of(family), set()
    for seed in range(6):
        action = random_turn(renderer, {"tool_choice": "required"}, seed)
        assert action.calls, action
        for call in action.calls:
            jsonschema.validate(call.arguments, SCHEMAS[call.name])
            names.add(call.name)
        [call] = random_turn(renderer, {"tool_choice": NAMED}, seed).calls
        assert call.name == "order"
        action = random_turn(renderer, {"tool_choice": "none", "response_format": FORMAT}, seed)
        jsonschema.validate(json.loads(action.text.rpartition("</think>")[2]), ORDER)
    assert names == {"order", "wait"}


@pytest.mark.parametrize("family", EVERY_FORMAT)
def test_a_model_may_write_what_its_template_writes_and_no_wrong_call(family):
    renderer = renderer_of(family)
    thought = "<think>Let me see.</think>" * renderer.thinks
    good, prose = {"size": "large", "gift": True}, message_of("assistant", f"{thought}It is <b>7.")
    if family in ("gemma4", "inkling"):  # they sort the keys, and a grammar keeps their order
        good = {"size": "large"}
        tools = json.loads(json.dumps(STRICT).replace('["size", "gift"]', '["size"]'))
    else:
        tools = STRICT
    assert accepts(renderer, {}, tools, prose)
    assert accepts(renderer, {}, tools, calling("order", good, thought))
    assert accepts(renderer, {}, tools, calling("wait", {}))
    assert not accepts(renderer, {}, tools, calling("order", good | {"size": "huge"}))
    assert not accepts(renderer, {}, tools, calling("order", {}))
    assert not accepts(renderer, {}, tools, calling("other", {}))
    assert not accepts(renderer, {"tool_choice": "none"}, tools, calling("wait", {}))
    assert not accepts(renderer, {"tool_choice": "required"}, tools, prose)


ONLY_A = {"type": "string", "enum": ["a"]}
LIST_OF_A = {"type": "array", "items": {"$ref": "#/$defs/a"}}


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        ({"$ref": "#/properties/other/anyOf/0"}, "a", "b"),
        ({"$ref": "#/$defs/a~1%3Cb%3E"}, "a", "b"),
        ({"allOf": [{"$ref": "#/$defs/a"}]}, "a", "b"),
        ({"allOf": [{"type": "integer"}, {"maximum": 5}]}, 5, 6),
        (LIST_OF_A, ["a"], ["b"]),
        (LIST_OF_A | {"items": {"$ref": "#/properties/other"}}, ["a"], ["b"]),
        ({"$ref": "#"}, {"other": "a"}, {"other": "b"}),
        (None, "a", "b"),
    ],
)
def test_arguments_in_xml_follow_references_to_any_part_of_the_schema(spec, good, bad):
    schema = {"properties": {"other": {"anyOf": [ONLY_A, {"type": "null"}]}, "x": spec}}
    schema = schema if spec else {"$ref": "#/$defs/top"}
    definitions = {"a": ONLY_A, "a/<b>": ONLY_A, "top": {"properties": {"x": ONLY_A}}}
    schema |= {"$id": "urn:f", "$defs": definitions}
    function = {"name": "f", "description": "It acts.", "parameters": schema, "strict": True}
    renderer, tools = renderer_of("qwen3_coder"), [{"type": "function", "function": function}]
    assert accepts(renderer, {}, tools, calling("f", {"x": good}))
    assert not accepts(renderer, {}, tools, calling("f", {"x": bad}))


def test_a_server_can_go_on_after_a_thought_that_was_closed_for_it():
    renderer = renderer_of("qwen3")
    grammar, _ = grammar_of(renderer, {"tool_choice": NAMED})
    thought = renderer.encode("<think>\nHm") + renderer.end_of_thinking
    whole, rest = Matcher(grammar, renderer, thought), Matcher(after_the_thought(grammar), renderer)
    assert whole.mask == rest.mask == renderer.encode("<tool_call>")[0]


def test_a_request_that_demands_nothing_gets_no_grammar():
    assert demands_of({"tool_choice": "auto", "response_format": {"type": "text"}}, TOOLS) is None
    assert demands_of({"tool_choice": "none", "parallel_tool_calls": False}, []) is None


def format_of(schema, strict=True):
    return {"response_format": FORMAT | {"json_schema": {"schema": schema, "strict": strict}}}


@pytest.mark.parametrize(
    ("request_", "tools", "cause"),
    [
        (format_of({"type": "numeral"}), [], "response_format: .* compiled.*numeral"),
        (format_of({"type": "array", "uniqueItems": True}), [], "uniqueItems"),
        (format_of({"$ref": "#/$defs/none"}), [], "cannot be compiled"),
        (format_of({"const": "x" * MAX_SCHEMA_CHARS}), [], "more than 100,000 characters"),
        ({"response_format": {"type": "json_schema"}}, [], "response_format must be"),
        ({"tool_choice": NAMED}, TOOLS[1:], "names 'order'"),
        ({"tool_choice": "required"}, [], "no tools"),
        ({"tool_choice": {"type": "web_search"}}, TOOLS, "tool_choice must be"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(request_, tools, cause):
    with pytest.raises(BadSchema, match=cause):
        demands_of(request_, tools)


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be():
    request = format_of({"type": "array", "items": SMALL, "uniqueItems": True}, strict=False)
    renderer = renderer_of("qwen2_5")
    assert accepts(renderer, request, [], message_of("assistant", "[1, 1]"))
    assert not accepts(renderer, request, [], message_of("assistant", "[100]"))
