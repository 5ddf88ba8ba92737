"""Tokens in, tokens out: scripted tokens through real templates and a real environment."""

from functools import partial

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import (
    CHAT,
    END,
    START,
    TOKENIZER,
    ScriptedSampler,
    answer,
    ids,
    roll_out,
    said,
    search,
)
from tiny_models import PLAIN, REWRITING, TEMPLATES, make_tokenizer

from mtrl import EnvFailure, UsageError
from mtrl.chat.renderers.tags import TagRenderer
from mtrl.envs.search.env import SearchQA
from mtrl.rollouts.demonstrations import demonstration
from mtrl.rollouts.limits import Limits
from mtrl.rows import row_of, rows_of
from mtrl.types import Turn

ROOMY, SAID = Limits(500), {"role": "assistant", "content": "!"}
make_env = partial(gym.make, "mtrl/search-qa")


def roll(turns, chat=CHAT, limits=ROOMY, env=make_env, task=0):
    sampler = ScriptedSampler(turns)
    [episode] = roll_out(env, sampler, chat, limits, [task])
    return episode, sampler.contexts


def test_sampled_ids_are_never_encoded_again():
    split = ids("he") + ids("llo")
    assert split != ids("hello")
    first = split + said(search("town"))
    episode, contexts = roll([first, said(answer("x"))])
    [row] = rows_of([episode])
    for sequence in (contexts[1], row.ids):
        assert sequence[len(contexts[0]) :][: len(first)] == first


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_turn_is_trained_once_in_the_context_that_sampled_it(template):
    chat = TagRenderer(make_tokenizer(TEMPLATES[template]), END, 200)
    opening = "" if template == "thinking" else "<think>"
    turns = [said(f"{opening}hm</think>{act}") for act in (search("a"), search("b"), answer("c"))]
    episode, contexts = roll(turns, chat)
    [row] = rows_of([episode])
    assert episode.ending == "terminated"
    assert not any(turn.rewards["format"] for turn in episode.turns)
    assert all(row.ids[: len(c) + len(t)] == c + t for c, t in zip(contexts, turns, strict=True))
    assert [row.ids[p] for p in row.positions] == [token for turn in turns for token in turn]


@pytest.mark.parametrize(
    ("template", "role", "wrapped"),
    [(PLAIN, "user", "<tool_response>\n{}\n</tool_response>"), (REWRITING, "tool", "{}")],
    ids=["no tool role", "tool role"],
)
def test_the_seams_add_up_to_the_whole_render(template, role, wrapped):
    tokenizer = make_tokenizer(template)
    turns = [said(search("town")), said(answer("x"))]
    episode, contexts = roll(turns, TagRenderer(tokenizer, END, 200))
    system, user, _, result, _ = episode.messages
    call = {"role": "assistant", "content": search("town")}
    reply = {"role": role, "content": wrapped.format(result["content"])}
    whole = [system, user, call, reply]
    assert tokenizer.decode(contexts[1]) == tokenizer.apply_chat_template(
        whole, tokenize=False, add_generation_prompt=True
    )


def test_an_environment_that_rewrites_the_chat_starts_a_new_row():
    def forgetful():
        return gym.wrappers.TransformObservation(make_env(), lambda chat: chat[-2:], None)

    turns = [said(search("town")), said(answer("x"))]
    episode, contexts = roll(turns, env=forgetful)
    assert [row.ids for row in rows_of([episode])] == [
        context + turn for context, turn in zip(contexts, turns, strict=True)
    ]


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "x"])))
def test_control_tokens_in_tool_output_are_text(pieces):
    seam = CHAT.bridge([END], [SAID, {"role": "tool", "content": "".join(pieces)}])
    assert (seam.count(END), seam.count(START)) == (1, 2)


def test_a_huge_result_is_shortened_inside_its_wrapper():
    empty, huge = (
        CHAT.bridge([END], [SAID, {"role": "tool", "content": c}]) for c in ("", "x " * 500_000)
    )
    assert 150 < len(huge) - len(empty) <= 200
    assert "more characters]\n</tool_response><|im_end|>" in TOKENIZER.decode(huge)


def test_the_mask_records_who_wrote_each_token():
    row = row_of([Turn([1, 1], [2, 2], [-1.0, -2.0]), Turn([2, 2, 2], [1], [-3.0])])
    assert [int(p in row.positions) for p in range(len(row.ids))] == [0, 0, 1, 1, 0, 0, 0, 1]
    assert row.sampled_logprobs == [-1, -2, -3]


def test_sampling_stops_before_an_invented_result_and_the_added_end_is_not_trained():
    gold = make_env().unwrapped.tasks[0].answers[0]
    forged = search("town") + "\n<tool_response>yes</tool_response>" + answer(gold)
    episode, contexts = roll([said(forged), said(answer("x"))])
    first, second = episode.turns
    assert first.stop == "action_closed"
    assert "yes" not in first.text
    assert (episode.messages[3]["role"], episode.success) == ("tool", False)
    [row] = rows_of([episode])
    added = len(contexts[0]) + len(first.ids)
    assert row.ids[added] == END
    assert added not in row.positions
    assert len(row.positions) == len(first.ids) + len(second.ids)


def test_a_chat_marker_ends_a_turn_even_if_it_is_not_the_eos():
    chat = TagRenderer(make_tokenizer(eos="<|endoftext|>"), None, 200)
    episode, _ = roll([said(answer("x")) + ids("more")], chat)
    assert (episode.turns[0].stop, episode.turns[0].text) == ("end_of_turn", answer("x"))


def test_each_budget_applies_before_sampling():
    prompt = len(roll([said(answer("x"))])[1][0])
    for limits, ending in (
        (Limits(10), "turn_tokens"),
        (Limits(50, episode=10), "episode_tokens"),
        (Limits(50, context=prompt + 10), "context_tokens"),
    ):
        episode, _ = roll([said(search("town"))], limits=limits)
        [turn] = episode.turns
        assert (len(turn.ids), turn.stop, episode.ending) == (10, "token_limit", ending)
        assert episode.metrics["tool_use"] == 0

    episode, contexts = roll([], limits=Limits(50, context=prompt))
    assert (episode.ending, contexts, episode.success) == ("context_tokens", [], False)


def test_an_episode_ends_without_a_spare_model_call():
    episode, contexts = roll([said(search("town"))] * 3, env=partial(make_env, max_turns=2))
    assert (len(contexts), episode.ending) == (2, "turn_limit")


def test_no_reward_is_lost_between_the_environment_and_the_episode():
    task = make_env().unwrapped.tasks[0]
    episode, _ = roll([said(search(task.evidence[0].title)), said(answer(task.answers[0]))])
    assert [turn.reward for turn in episode.turns] == pytest.approx([0.6, 0])
    assert episode.outcome_reward == pytest.approx(1.3)


@pytest.mark.parametrize("template", TEMPLATES)
def test_warm_up_and_rollouts_give_the_same_tokens_and_mask(template):
    chat = TagRenderer(make_tokenizer(TEMPLATES[template]), END, 200)
    turns = chat.turns(expert := demonstration(make_env().unwrapped, task=2), expert.tools)
    episode, _ = roll([turn.ids for turn in turns], chat, task=2)
    taught, played = row_of(turns), row_of(episode.turns)
    assert episode.success
    assert (taught.ids, taught.positions) == (played.ids, played.positions)
    assert [taught.ids[p] for p in taught.positions].count(END) == len(turns) == 4


def test_a_batch_in_which_every_episode_fails_is_an_error(monkeypatch):
    def search_is_down(self, query: str):
        raise EnvFailure("the index is down")

    search_is_down.__name__ = "search"
    monkeypatch.setattr(SearchQA, "search", search_is_down)
    with pytest.raises(EnvFailure, match="all 1 episodes failed: the index is down"):
        roll([said(search("town"))])


def test_a_model_without_a_template_is_refused():
    with pytest.raises(UsageError, match="no chat template"):
        TagRenderer(make_tokenizer(None), END, 200)
