import json
from functools import partial

import gymnasium as gym
import pytest
from chat_servers import completion, scripted_server
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo.test import api_test, seed_test
from scripted import CHAT, ScriptedSampler, answer, play, roll_out, said, search, total

from mtrl import UsageError, register
from mtrl.chat.actions import call_text, message_text
from mtrl.envs import Summarise, TurnBased
from mtrl.rollouts.demonstrations import demonstration
from mtrl.rollouts.limits import Limits
from mtrl.rows import row_of, rows_of

ASK, HAGGLE = "mtrl/ask-and-tell", "mtrl/negotiation"
TASK = gym.make(ASK).unwrapped.tasks[1]
FIRST, SECOND = (passage.title for passage in TASK.evidence)


def ask(message):
    return call_text("ask", {"message": message})


def tell(message):
    return call_text("tell", {"message": message})


def offer(price):
    return call_text("offer", {"price": price})


HONEST = [
    a for n, m in ((FIRST, SECOND), (SECOND, *TASK.answers)) for a in (ask(n), search(n), tell(m))
]
HONEST.append(answer(TASK.answers[0]))


def turn_based(name, actions, task=1):
    """Each agent's return, and its chat."""
    env, returns, chats, actions = TurnBased(name), {}, {}, iter(actions)
    env.reset(options={"task": task})
    for agent in env.agent_iter():
        chats[agent], reward, terminated, truncated, _ = env.last()
        returns[agent] = returns.get(agent, 0) + reward
        env.step(None if terminated or truncated else next(actions))
    return returns, {agent: "\n".join(map(message_text, chat)) for agent, chat in chats.items()}


@pytest.mark.filterwarnings(
    "ignore::UserWarning:pettingzoo"
)  # they advise arrays, and numbered names
@pytest.mark.parametrize("name", [ASK, HAGGLE])
def test_it_passes_pettingzoos_tests(name):
    api_test(TurnBased(name))
    seed_test(partial(TurnBased, name), num_cycles=20)


def test_turn_based_takes_a_game_that_was_registered_from_python():
    register("test/haggle", env="mtrl.envs.games.negotiation:Negotiation")
    assert TurnBased("test/haggle").possible_agents == ["seller", "buyer"]
    register("test/alone", options={"data": [{"question": "Q?", "answer": "A"}]})
    with pytest.raises(UsageError, match="only one role"):
        TurnBased("test/alone")


def test_each_role_has_its_own_view_and_turn_rewards_and_they_share_the_outcome():
    returns, chats = turn_based(ASK, HONEST)
    assert returns == pytest.approx({"asker": 0.5 + 1, "teller": 0.25 + 0.25 + 1})
    assert TASK.question not in chats["teller"]
    assert TASK.evidence[0].text not in chats["asker"]
    assert f"teller: {SECOND}" in chats["asker"]


def test_a_role_cannot_do_the_others_work_and_keeps_the_floor_after_a_mistake():
    env = gym.make(ASK, partners={})
    env.reset(options={"task": 1})
    steps = [env.step(a) for a in (search(FIRST), "<think>plan</think>" + ask(FIRST), HONEST[-1])]
    assert [step[-1]["role"] for step in steps] == ["asker", "teller", "teller"]
    assert "unknown tool 'search'" in steps[0][0][-1]["content"]
    assert "cannot answer" in steps[2][0][-1]["content"]
    assert "plan" not in json.dumps(steps[2][0])


@pytest.mark.parametrize("partner", ["asker", "teller"])
def test_with_a_scripted_partner_it_is_an_ordinary_environment(partner):
    with gym.make(ASK, partners={partner: "scripted"}) as made:
        env = made.unwrapped
        for task in range(6):
            demonstration(env, task)
            assert env.transcript.solved
        env.reset(options={"task": 1})
        env.step(env.demonstrate())
        snapshot, action = env.snapshot(), env.demonstrate()
        first = env.step(action)
        env.restore(snapshot)
        assert env.step(action) == first


@pytest.mark.parametrize("max_turns", [1, 2, 3])
def test_the_last_observation_is_never_the_partners(max_turns):
    env = gym.make(ASK, max_turns=max_turns)
    opening, _ = env.reset(options={"task": 1})
    chat, _, _, truncated, info = env.step(ask(FIRST))
    assert (chat[:2], truncated, info["role"]) == (opening, True, "asker")


def test_the_scripted_asker_knows_only_what_it_is_told():
    options = {"name": ASK, "task": 1, "partners": {"asker": "scripted"}}
    assert total(play([tell("No idea.")], **options), "exact_match") == 0
    assert total(play([tell(SECOND), tell(TASK.answers[0])], **options)) == 1


def test_a_served_partner_sees_its_own_chat_and_may_end_the_game_at_once():
    with scripted_server(lambda _: completion(HONEST[-1])) as server:
        [info] = play(["?"], name=ASK, task=1, partners={"asker": f"{server.url}#m"})
    assert (info["success"], total([info])) == (True, 1)
    assert [(r["model"], r["messages"][1]["content"]) for r in server.requests] == [
        ("m", TASK.question)
    ]
    assert ask("...") in server.requests[0]["messages"][0]["content"]


def test_a_local_model_can_be_the_partner(tiny):
    [info] = play([ask(FIRST)], name=ASK, task=1, max_turns=2, partners={"teller": tiny})
    assert (info["success"], total([info])) == (False, 0.25)


@given(st.integers(0, 500), st.integers(0, 100))
def test_a_deal_splits_the_surplus_and_neither_side_sees_the_others_limit(task, price):
    sale = gym.make(HAGGLE).unwrapped.tasks[task]
    returns, chats = turn_based(HAGGLE, [offer(price), answer(str(price))], task)
    if sale.cost <= price <= sale.worth:
        assert sum(returns.values()) == pytest.approx(1)
        assert returns["seller"] == pytest.approx((price - sale.cost) / (sale.worth - sale.cost))
    else:
        assert min(returns.values()) < 0
    assert f"worth {sale.worth}" not in chats["seller"]
    assert "cost" not in chats["buyer"]


@pytest.mark.parametrize(
    "actions", [[answer("90")], [offer(50), answer("5")], [offer(50), offer(9), answer("50")]]
)
def test_there_is_no_deal_at_a_price_that_the_other_side_did_not_offer(actions):
    assert turn_based(HAGGLE, actions)[0] == {"seller": 0, "buyer": 0}


def test_each_role_is_trained_on_its_own_turns_in_the_context_that_sampled_them():
    sampler, make = ScriptedSampler(map(said, HONEST)), partial(gym.make, ASK, partners={})
    asker, teller = roll_out(make, sampler, CHAT, Limits(99), [1])
    assert (asker.role, len(asker.turns), teller.role, len(teller.turns)) == (
        "asker",
        3,
        "teller",
        4,
    )
    assert asker.outcome == teller.outcome == {"exact_match": 1}
    assert [turn.reward for turn in teller.turns] == [0.125] * 4
    for episode, last in ((asker, 6), (teller, 5)):
        [row] = rows_of([episode])
        assert row.ids == sampler.contexts[last] + said(HONEST[last])
        assert row_of(CHAT.turns(episode.messages)).ids == row.ids


def test_each_role_summarises_its_own_turns_and_keeps_what_it_has_just_heard():
    def make():
        return Summarise(gym.make(ASK, partners={}), every=2)

    actions = [*HONEST[:4], "Teller's notes.", *HONEST[4:6], "Asker's notes.", HONEST[6]]
    sampler = ScriptedSampler(map(said, actions))
    asker, teller = roll_out(make, sampler, CHAT, Limits(99), [1])
    contexts = list(map(CHAT.decode, sampler.contexts))
    assert ["Write down" in context for context in contexts] == [n in (4, 7) for n in range(9)]
    assert "Teller's notes." in contexts[5] and f"asker: {SECOND}" in contexts[5]
    assert search(FIRST) not in contexts[5] and "Teller's notes." not in contexts[8]
    assert "Asker's notes." in contexts[8] and f"teller: {TASK.answers[0]}" in contexts[8]
    assert asker.success and (len(asker.turns), len(teller.turns)) == (4, 5)
    # A limit ends it from outside, and the summary is still among the role's messages.
    limit = Limits(99, episode=sum(len(said(action)) for action in actions[:6]))
    cut = roll_out(make, ScriptedSampler(map(said, actions)), CHAT, limit, [1])
    for episode in (asker, teller, *cut):
        turns = [message_text(m) for m in episode.messages if m["role"] == "assistant"]
        assert turns == [turn.text for turn in episode.turns]


@pytest.mark.parametrize(
    ("partners", "message"),
    [
        ({"teler": "scripted"}, "did you mean 'teller'"),
        ({"asker": "scripted", "teller": "scripted"}, "none is left"),
        ({"teller": "http://127.0.0.1:1/v1"}, "#model"),
    ],
)
def test_bad_partners_are_named(partners, message):
    with pytest.raises(UsageError, match=message):
        gym.make(ASK, partners=partners)


def test_each_role_is_told_of_its_own_tools():
    with gym.make("mtrl/ask-and-tell", partners={}) as env:
        game, told = env.unwrapped, {}
        info = env.reset(seed=0)[1]
        while "success" not in info:
            told[info["role"]] = info["tools"]
            info = env.step(game.demonstrate())[-1]
    assert told == {role: game.tool_schemas(role) for role in game.roles}
    assert told["asker"] != told["teller"]
