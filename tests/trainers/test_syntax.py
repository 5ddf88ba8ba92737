"""A wrong call is blamed for its arguments, and not for its syntax."""

import pytest
import torch
from families import FAMILIES, renderer_of
from scripted import CHAT, said, search
from tiny_models import load
from training import algorithm_for, episode_of, gradient_of

from mtrl.chat.actions import call_text, message_text
from mtrl.chat.renderers.base import message_of
from mtrl.trainers.credit.syntax import syntax_tokens, with_syntax_spared
from mtrl.types import Episode, Turn

TOOL = {"name": "query", "description": "Ask.", "parameters": {"type": "object", "properties": {}}}


def written(renderer, text):
    tools = [{"type": "function", "function": TOOL}]
    [turn] = renderer.turns([message_of("user", "Go."), message_of("assistant", text)], tools)
    turn.text = text
    return turn


def blamed(renderer, turn):
    syntax = syntax_tokens(turn, renderer.decode)
    return renderer.decode([token for n, token in enumerate(turn.ids) if n not in syntax])


@pytest.mark.parametrize("name", FAMILIES)
def test_in_every_format_the_name_and_the_values_keep_their_blame(name):
    renderer, sql = renderer_of(name), "SELECT count(*) FROM pets WHERE age > -3;"
    turn = written(renderer, call_text("query", {"statement": sql, "limit": 70}))
    assert message_text(renderer.parse(turn)).count(sql) == 1
    kept = blamed(renderer, turn)
    assert all(text in kept for text in ("query", sql, "70"))
    assert "statement" not in kept and "limit" not in kept
    assert len(turn.ids) - 1 in syntax_tokens(turn, renderer.decode)


@pytest.mark.parametrize("text", ["The answer is 3.", '<tool_call>{"name": "query"</tool_call>'])
def test_a_reply_and_a_malformed_call_are_blamed_whole(text):
    assert syntax_tokens(Turn([1], said(text), text=text), CHAT.decode) == set()


def test_a_value_that_cannot_be_found_keeps_its_blame():
    turn = Turn([1], said(search("é")), text=search("é"))
    assert syntax_tokens(turn, CHAT.decode) == set()


@pytest.mark.parametrize(("malformed", "reward_for_syntax"), [(False, 0), (True, 1)])
def test_syntax_is_rewarded_only_where_it_made_a_difference(malformed, reward_for_syntax):
    turns = [Turn([1], said(search("town")), text=search("town"), advantage=a) for a in (1, -1, -1)]
    turns[2].malformed = malformed
    spared = with_syntax_spared([Episode("t", 0, turns=[turn]) for turn in turns], CHAT.decode)
    ends = [(e.turns[0].token_advantages or [e.turns[0].advantage])[-1] for e in spared]
    assert ends == [reward_for_syntax, 0, -reward_for_syntax]
    assert all(turn.token_advantages is None for turn in turns)


def test_an_update_does_not_depend_on_how_a_wrong_call_was_closed(tiny):
    def gradient(ending):
        policy = load(tiny)
        texts = search("town"), search("person").removesuffix("}</tool_call>") + ending
        group = [
            episode_of(policy, said(text), right) for text, right in zip(texts, (1, 0), strict=True)
        ]
        for episode, text in zip(group, texts, strict=True):
            episode.turns[0].text = text
        own = gradient_of(algorithm_for(policy, max_grad_norm=1e9), group)
        return own / own.norm()

    assert torch.allclose(gradient("} </tool_call>"), gradient("}  </tool_call>"), atol=1e-6)
