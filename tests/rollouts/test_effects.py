"""A call that acts on the outside world happens once, through resumes and branches."""

from functools import partial

import gymnasium as gym
import openai
import pytest
from chat_servers import completion, scripted_server
from sums_env import refusal

import mtrl
from mtrl.chat.actions import call_text
from mtrl.envs import ChatEnv
from mtrl.envs.factories import Factory

ROWS = [{"question": f"Write to customer {n}.", "answer": "done"} for n in range(4)]
SEND = call_text("send", {"text": "Hello"})
outbox = []


@pytest.fixture(autouse=True)
def empty_outbox(quick_agent_runs):
    outbox.clear()


def send(text: str) -> str:
    outbox.append(text)
    return "Sent."


class Office(ChatEnv):
    def on_reset(self):
        self.notes = []

    def tools(self):
        return [send]


class Desk(Office):
    """Its tool both keeps state and acts."""

    def tools(self):
        return [self.send]

    def send(self, text: str) -> str:
        self.notes.append(text)
        return send(text)

    def solved(self):
        return self.notes == ["Hello"]


def mailer(task, session):
    with openai.OpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        chat = [{"role": "user", "content": task.question}]
        client.chat.completions.create(model=session.model, messages=chat)
        chat += [{"role": "assistant", "content": send("Hello")}, {"role": "user", "content": "On"}]
        client.chat.completions.create(model=session.model, messages=chat)
    return 1.0


@pytest.mark.parametrize(
    ("env", "options", "letters"),
    [(Office, {}, 4), (Desk, {}, 5), ("mtrl/agent", {"agent": mailer}, 5)],
)
def test_a_resume_sends_a_letter_only_for_a_new_turn_of_the_model(env, options, letters):
    """One episode of four breaks off. Where its state cannot be rebuilt, it starts over."""
    first_turns, is_down = [], True

    def reply(body):
        if all(message["role"] != "assistant" for message in body["messages"]):
            first_turns.append(body)
            return completion(SEND)
        is_lost = is_down and "customer 3" in str(body["messages"])
        return refusal(400, "no quota") if is_lost else completion("done")

    with scripted_server(reply) as server:
        keys = {"data": ROWS, "split": "all", "options": options, "out": "eval", "progress": False}
        evaluate = partial(mtrl.evaluate, env, model="m", base_url=server.url, resume=True, **keys)
        assert evaluate()["success"] == 0.75
        is_down = False
        assert [evaluate()["success"] for _ in range(2)] == [1, 1]
    assert len(outbox) == len(first_turns) == letters


def branch_of(make):
    trunk, branch = make(), make()
    trunk.reset(seed=0)
    trunk.step(SEND)
    branch.get_wrapper_attr("restore")(trunk.get_wrapper_attr("snapshot")())
    return branch


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gym.wrappers.TimeLimit(env, 9)])
def test_a_branch_takes_the_recorded_result(wrap):
    branch = branch_of(Factory(lambda: wrap(Office()), {"data": ROWS}))
    chat, *_, info = branch.step("done")
    assert (outbox, chat[-2]["content"], info["success"]) == (["Hello"], "Sent.", True)


def test_branching_is_refused_where_a_tool_that_may_act_would_run_again(tiny):
    with pytest.raises(mtrl.UsageError, match="the tool send would run again"):
        branch_of(lambda: Desk(data=ROWS))
    assert outbox == ["Hello"]
    for env, options in ((Desk, {}), ("mtrl/agent", {"agent": mailer})):
        with pytest.raises(mtrl.UsageError, match="replayable"):
            mtrl.train(env, data=ROWS, options=options, model=tiny, branching=True)
    assert branch_of(lambda: Desk(data=ROWS, replayable=True)).step("done")[4]["success"]


def test_a_tool_that_holds_the_episodes_state_is_never_taken_for_a_plain_one():
    class Cart(ChatEnv):
        def on_reset(self):
            self.items = []

        def episode_tools(self):
            items = self.items

            def send(text: str) -> None:
                items.append(text)

            return [send]

    with pytest.raises(mtrl.UsageError, match="repeatable_tools"):
        branch_of(lambda: Cart(data=ROWS))
    Cart.repeatable_tools = ("send",)
    assert branch_of(lambda: Cart(data=ROWS)).items == ["Hello"]
