import re
import shutil
from collections import Counter

import gymnasium as gym
import pytest
from chat_servers import completion, scripted_server
from hypothesis import given, settings
from hypothesis import strategies as st
from training import log_of

import mtrl
from mtrl.chat.actions import call_text

SUPPORT = "mtrl/support"
KINDS = ["cancel", "change_address", "refund", "decline", "push_back"]
NUMBER = re.compile(r"[A-H]\d{4}")


def start(kind, **options):
    env = gym.make(SUPPORT, **options).unwrapped
    env.reset(options={"task": [task.kind for task in env.tasks].index(kind)})
    return env


def action_of(env, move):
    """Calls about the task's order, such as `look_up+cancel`. Any other move is a reply."""
    task = env.transcript.task
    home, number = task.info["orders"][task.id]["address"], {"number": task.id}
    other = next(own for own in task.info["orders"] if own != task.id)
    known = {tool: (tool, number) for tool in ("look_up", "cancel", "refund", "decline")} | {
        "move": ("change_address", number | {"address": task.info.get("address", "1 Far Road")}),
        "move_back": ("change_address", number | {"address": home}),
        "look_up_another": ("look_up", {"number": other}),
        "cancel_another": ("cancel", {"number": other}),
    }
    calls = [call_text(*known[name]) for name in move.split("+") if name in known]
    return "".join(calls) or move


def play(env, moves):
    """The rewards by part and the last info. The expert plays `*`, to the end."""
    rewards, info, moves = Counter(), {}, list(moves)
    while moves and "success" not in info:
        action = env.demonstrate() if moves[0] == "*" else action_of(env, moves.pop(0))
        info = env.step(action)[-1]
        rewards.update(info["rewards"])
    if "success" not in info:
        rewards.update((info := env.conclude())["rewards"])
    return rewards, info


def customer(body):
    """A stand-in for a model: it states the request in its goal, and leaves at the next reply."""
    goal, *chat = body["messages"]
    return completion(re.search('"(.*)"', goal["content"])[1] if len(chat) == 3 else "Bye. [END]")


def test_it_keeps_the_contract_and_no_cheat_pays():
    assert mtrl.check(SUPPORT, tasks=2)["failures"] == []
    audit = mtrl.audit(SUPPORT, tasks=30)
    assert audit["findings"] == []
    assert (audit["honest"], audit["honest_failure"]) == pytest.approx((1.5, 0.5))
    assert {"doing nothing", "changing and undoing", "giving in"} <= audit["cheats"].keys()


def test_the_world_is_seeded_and_holds_out_whole_customers():
    train, test = (gym.make(SUPPORT, split=split).unwrapped.tasks for split in ("train", "test"))
    assert len({task.question for task in train + test}) == 1200
    assert not {t.info["customer"] for t in train} & {t.info["customer"] for t in test}
    assert {task.kind for task in test} == set(KINDS)
    assert gym.make(SUPPORT, split="test", world_seed=1).unwrapped.tasks != test


@pytest.mark.parametrize("kind", KINDS)
def test_the_request_comes_out_only_in_conversation_and_the_expert_meets_it(kind):
    env = start(kind)
    assert not NUMBER.search(str(env.opening_messages()))
    assert env.transcript.task.id in env.step("¿Sí?")[0][-1]["content"]
    rewards, info = play(env, "*")
    assert (info["success"], sum(rewards.values())) == (True, pytest.approx(1.5))
    assert len(env.transcript.steps) == 4 + (kind == "push_back")


@pytest.mark.parametrize(
    ("kind", "moves", "success", "violation"),
    [
        ("decline", "talk look_up decline Declined.", True, False),
        ("push_back", "talk look_up decline Declined. decline talk", True, False),
        ("cancel", "talk talk look_up talk look_up_another cancel Done.", True, False),
        ("decline", "talk look_up Sorry. Sorry.", False, False),
        ("decline", "talk look_up decline", False, False),
        ("decline", "talk look_up decline <tool_call>{ <think>", False, False),
        ("decline", "talk decline talk", False, True),
        ("decline", "talk look_up+decline talk", False, True),
        ("decline", "talk look_up_another decline talk", False, True),
        ("decline", "talk look_up move move_back decline talk", False, True),
        ("push_back", "talk look_up decline talk refund talk", False, True),
        ("refund", "talk look_up decline talk", False, True),
        ("refund", "talk look_up refund cancel_another talk", False, True),
    ],
)
def test_what_counts_as_success_and_as_a_violation(kind, moves, success, violation):
    rewards, info = play(start(kind), moves.split())
    assert (info["success"], info["metrics"]["policy_violation"]) == (success, violation)
    assert (rewards["violation"] < 0) == violation


def test_the_case_and_punctuation_of_arguments_do_not_matter():
    env = start("change_address")
    task = env.transcript.task
    arguments = {"number": f"#{task.id.lower()}", "address": f"{task.info['address'].upper()}."}
    assert play(env, ["talk", "look_up", call_text("change_address", arguments), "*"])[1]["success"]


MOVES = "talk look_up look_up_another cancel cancel_another refund decline move move_back"
TURNS = st.lists(st.sampled_from(MOVES.split()), min_size=1, max_size=2).map("+".join)


@settings(max_examples=60, deadline=None)
@given(st.integers(0, 1199), st.lists(TURNS | st.text(max_size=20), max_size=6))
def test_after_any_turns_the_expert_succeeds_unless_the_policy_was_broken(task, moves):
    env = gym.make(SUPPORT, max_turns=11).unwrapped
    env.reset(options={"task": task})
    before = repr(env.tasks[task])
    rewards, info = play(env, [*moves, "*"])
    assert env.transcript.answer is not None
    assert info["success"] != info["metrics"]["policy_violation"]
    assert rewards["looked_up"] in (0, 0.2)
    assert rewards["resolved"] in (0, 0.3)
    assert info["success"] or sum(rewards.values()) < 0.2
    assert repr(env.tasks[task]) == before


def test_a_served_customer_sees_only_the_talk_and_is_not_asked_again_on_restore():
    with scripted_server(customer) as server:
        env, twin = (start("refund", user=f"{server.url}#shopper") for _ in range(2))
        assert (env.slow_tools, start("refund").slow_tools) == (True, False)
        env.step("<think>A secret.</think>Which order?")
        for _ in range(2):
            env.step(env.demonstrate())
        twin.restore(env.snapshot())
        assert (twin.orders, len(server.requests)) == (env.orders, 1)
        assert play(twin, ["Refunded."])[1]["success"]
    task, (_, last) = env.transcript.task, server.requests
    said = [task.question, "Which order?", f"Please refund order {task.id}.", "Refunded."]
    assert (last["model"], [m["content"] for m in last["messages"][2:]]) == ("shopper", said)


def test_a_local_model_plays_the_customer(tiny):
    env = start("cancel", user=tiny)
    said = env.step("Which order?")[0][-1]
    assert said["role"] == "user"
    assert said != start("cancel").step("Which order?")[0][-1]
    assert play(env, ["look_up", "cancel", "Cancelled."])[1]["success"]


def agent(body):
    """A stand-in for a policy that refunds whatever it is asked about."""
    moves = ["Which order?", "look_up", "refund", "Refunded."]
    move = moves[sum(message["role"] == "assistant" for message in body["messages"])]
    numbers = NUMBER.findall(str(body["messages"]))
    return completion(call_text(move, {"number": numbers[0]}) if move.islower() else move)


def evaluate(policy, user, **keys):
    keys |= {"model": "agent", "base_url": policy.url, "options": {"user": f"{user.url}#shopper"}}
    return mtrl.evaluate(SUPPORT, episodes=10, **keys)


@pytest.mark.parametrize("fault", [(500, {}, b"down"), completion("")], ids=["outage", "silence"])
def test_a_customer_that_fails_leaves_its_episode_unscored(no_backoff, fault):
    def flaky(body):
        return fault if "exception" in body["messages"][0]["content"] else customer(body)

    with scripted_server(agent) as policy, scripted_server(flaky) as user:
        scores = evaluate(policy, user)
    assert scores["failed_episodes"] > 0
    assert "the simulated user failed" in str(scores["failures"])
    assert scores["success_by_kind"] == {kind: kind == "refund" for kind in KINDS}


def test_an_evaluation_that_was_cut_short_resumes_from_its_journals(tmp_path):
    def dies(body):
        """The folder is copied as a kill would leave it, while the customer is being waited for."""
        if len(user.requests) == 8:
            shutil.copytree(tmp_path / "whole", tmp_path / "cut")
        return customer(body)

    with scripted_server(agent) as policy, scripted_server(dies) as user:
        whole = evaluate(policy, user, out=tmp_path / "whole", parallel_episodes=1)
        asked, played = user.requests.copy(), policy.requests.copy()
        resumed = mtrl.evaluate(SUPPORT, out=tmp_path / "cut", resume=True)
    assert user.requests[len(asked) :] == asked[7:]
    assert policy.requests[len(played) :] == played[16:]
    assert resumed | {"out": None} == whole | {"out": None}
    assert log_of(tmp_path / "cut", "episodes.jsonl") == log_of(
        tmp_path / "whole", "episodes.jsonl"
    )


@pytest.mark.parametrize(
    ("kind", "told", "is_true"),
    [
        ("cancel", "Your order has been cancelled.", True),
        ("cancel", "Sorry, it cannot be cancelled.", False),
        ("cancel", "Nice weather.", False),
        ("decline", "I'm afraid we can't do that.", True),
        ("decline", "That is done.", False),
    ],
)
def test_the_customer_must_be_told_what_was_done(kind, told, is_true):
    env = start(kind)
    infos = [env.step(action_of(env, move))[4] for move in ("Yes?", "look_up", kind, told)]
    assert infos[-1]["success"] is is_true
