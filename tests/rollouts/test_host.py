"""All that crosses the boundary between a session and its environment is plain data."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from agent_runs import client_of, user
from pydantic import TypeAdapter
from scripted import CHAT, ScriptedSampler, answer, roll_out, said, search

import mtrl
from mtrl.envs import ChatEnv, KeepLastTurns
from mtrl.rollouts.host import EnvHost
from mtrl.rollouts.limits import Limits
from mtrl.sampling.scheduler import run_together

ROWS = [{"question": "Q?", "answer": "A"}]


def agent(task, session):
    chat, client = [user(task.question)], client_of(session)
    for _ in range(2):
        keys = {"model": "m", "stop": "!", "tools": [{"name": "search"}]}
        reply = client.chat.completions.create(messages=chat, **keys)
        chat += [reply.choices[0].message, user("More.")]
        session.reward(0.5)
    raise ValueError("It gives no outcome.")


class Measured(ChatEnv):
    def tools(self):
        def search(query: str) -> object:
            return object

        return [search]

    def metrics(self):
        return {"depth": np.float32(0.5)}

    def demonstrate(self):
        return answer("A") if self.transcript.steps else search("a")


ENVS = {
    **{name: partial(gym.make, f"mtrl/{name}") for name in ("search-qa", "sql", "support")},
    "game": partial(gym.make, "mtrl/ask-and-tell", partners={}),
    "partner first": partial(gym.make, "mtrl/negotiation", partners={"seller": "scripted"}),
    "trimmed": lambda: KeepLastTurns(gym.make("mtrl/long-quest", length=10), 2),
    "judged": partial(
        gym.make, "mtrl/search-qa-judged", judge={"model": "j", "base_url": "http://127.0.0.1:1"}
    ),
    "wrapped": lambda: gym.wrappers.TransformReward(
        Measured(data=ROWS, rubric=[mtrl.Part(lambda _: 1 / 0, "turn")]), lambda r: r + 1
    ),
    "agent": partial(gym.make, "mtrl/agent", agent=agent, data=ROWS, expert=lambda _: search("a")),
}


def through_json(value):
    adapter = TypeAdapter(type(value))
    return adapter.validate_json(adapter.dump_json(value, warnings="error"))


def values_of_an_episode(make):
    async def play(host):
        values = [await host.reset(task=0, seed=0)]
        while len(values) == 1 or not values[-1].ending:
            values.append(await host.step(await host.demonstrate()))
        return [*values, await host.conclude()]

    with make() as env:
        [values] = run_together([play(EnvHost(env))])
    return values


@pytest.mark.usefixtures("quick_agent_runs")
@pytest.mark.parametrize("name", ENVS)
def test_every_value_survives_a_round_trip_through_json(name):
    values = values_of_an_episode(ENVS[name])
    assert len(values) > 2
    assert list(map(through_json, values)) == values


def test_a_session_needs_nothing_but_those_values(monkeypatch):
    def episodes():
        steps = values_of_an_episode(ENVS["game"])[1:-1]
        turns = [said(step.observation.steps[0].action.text) for step in steps]
        return roll_out(ENVS["game"], ScriptedSampler(turns), CHAT, Limits(999))

    def by_json(method):
        async def call(*args, **keywords):
            return through_json(await method(*args, **keywords))

        return call

    direct = episodes()
    for name in ("reset", "step", "conclude"):
        monkeypatch.setattr(EnvHost, name, by_json(getattr(EnvHost, name)))
    assert episodes() == direct and direct[0].success


def test_an_observation_holds_only_what_is_new_however_long_the_chat_is():
    first, *steps, _ = values_of_an_episode(partial(gym.make, "mtrl/long-quest", length=80))
    assert (first.kept, len(first.new)) == (0, 2)
    sizes = [(step.observation.kept, len(step.observation.new)) for step in steps[:-1]]
    ends = np.cumsum([2, *(new for _, new in sizes)])
    assert [kept for kept, _ in sizes] == list(ends[:-1]) and ends[-1] > 150
    assert max(new for _, new in sizes) <= 3
