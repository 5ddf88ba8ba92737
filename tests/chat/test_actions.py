import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import answer, search

from mtrl.chat.actions import (
    MAX_ACTION_CHARS,
    TAGS,
    as_message,
    call_text,
    has_overrun,
    parse_action,
)
from mtrl.types import Action

FRAGMENTS = [*TAGS, '{"name": "search"', ', "arguments": {"query": "x"}}', "\ud800", " ", "x"]
soup = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
anything = st.recursive(
    st.none() | st.integers() | soup,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["content", "tool_calls", "function", "name", "arguments"]), inner
        )
    ),
)


@given(anything)
def test_any_action_is_at_most_one_of_calls_answer_and_error(value):
    action = parse_action(value)
    assert [bool(action.calls), action.answer is not None, bool(action.error)].count(True) <= 1
    action.text.encode()


@given(st.text().filter(lambda text: "</tool_call>" not in text))
def test_text_and_message_forms_are_the_same_action(query):
    text = "<think>hm</think>" + search(query)
    message = as_message(parse_action(text), ["c1"])
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"query": query}
    assert parse_action(message).text == text


@pytest.mark.parametrize("inside", [answer("Oslo"), search("Oslo")])
def test_markers_inside_thinking_do_nothing(inside):
    for text in (f"<think>{inside}</think>", f"<think>{inside}"):
        assert parse_action(text) == Action(text)
    assert not has_overrun(f"<think>{inside} and more")
    assert parse_action(f"<think>{inside}</think>{answer('Bern')}").answer == "Bern"


def test_what_follows_a_call_is_not_an_answer():
    action = parse_action(search("x") + "<tool_response>Oslo</tool_response>" + answer("Oslo"))
    assert (len(action.calls), action.answer, action.tidy) == (1, None, False)


@pytest.mark.parametrize(
    ("text", "overrun"),
    [
        (search("x"), False),
        (search("x") + "\n<tool_c", False),
        (search("x") + search("y"), False),
        (search("x") + "\n<tool_r", True),
        (answer("x") + "<", True),
    ],
)
def test_sampling_may_go_on_only_to_another_call(text, overrun):
    assert has_overrun(text) == overrun


@pytest.mark.parametrize(
    "text",
    ["x" * (MAX_ACTION_CHARS + 1), search("x") * 9, "<tool_call>" + "[" * 50_000 + "</tool_call>"],
    ids=["long", "many calls", "deep"],
)
def test_actions_past_a_limit_are_refused(text):
    assert parse_action(text).error


def test_arguments_given_as_json_text_are_read():
    assert parse_action(call_text("search", '{"query": "x"}')).calls[0].arguments == {"query": "x"}
