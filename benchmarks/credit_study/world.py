"""Three-hop search-qa under a policy that is known, so that every value can be computed.

At each turn the policy may search for, or answer with, any name in the last message. It takes the
expert's action with probability `SKILL`, and otherwise any of them. Once it has left the expert's
path it has nothing to go by.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import log
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from benchmarks.scripted_inference import Request
from mtrl.chat.actions import answer_text, call_text
from mtrl.envs import ChatEnv, Task
from mtrl.models.policy import Policy
from mtrl.sampling.sampler import Draw

SKILL = 0.6
TARGETS = ("all rewards", "outcome")

State = tuple[str, ...]
"""The actions so far."""


def chances(task: Task, message: str) -> dict[str, float]:
    chain = [*(page.title for page in task.evidence), task.answers[0]]
    if message == task.question:
        names, expert = chain[:1], _search(chain[0])
    else:
        title, names = message.partition(":")[0], re.findall(r"(\w+)\.", message)[1:]
        following = dict(
            zip(chain, [*map(_search, chain[1:-1]), answer_text(chain[-1])], strict=False)
        )
        expert = following.get(title, "")
    actions = [act(name) for name in dict.fromkeys(names) for act in (_search, answer_text)]
    skill = SKILL if expert else 0
    return {action: (1 - skill) / len(actions) + skill * (action == expert) for action in actions}


def _search(name: str) -> str:
    return call_text("search", {"query": name})


class KnownPolicy:
    """That policy, in tiny's tokens."""

    def __init__(self, policy: Policy, tasks: Sequence[Task]):
        self._tokenizer, self._tasks = policy.tokenizer, {task.question: task for task in tasks}
        self._streams: WeakKeyDictionary[Any, np.random.Generator] = WeakKeyDictionary()

    def __call__(self, requests: list[Request]) -> list[list[Draw]]:
        drawn = []
        for prompt, params in requests:
            _, question, *rest = filter(
                None, re.split(r"<\|\w+\|>", self._tokenizer.decode(prompt))
            )
            choices = chances(self._tasks[question], rest[-1] if rest else question)
            rng = self._streams.setdefault(params.cache_key, params.rng())
            action = str(rng.choice(list(choices), p=list(choices.values())))
            ids = [*self._tokenizer.encode(action), self._tokenizer.eos_token_id]
            drawn.append([(token, log(choices[action]) / len(ids)) for token in ids])
        return drawn


@dataclass
class Truth:
    """For every state of one task: its probability, the policy there, and each true advantage."""

    reach: dict[State, float] = field(default_factory=dict)
    policy: dict[State, dict[str, float]] = field(default_factory=dict)
    advantages: dict[State, dict[str, np.ndarray]] = field(default_factory=dict)
    """One for each of `TARGETS`."""

    @classmethod
    def of(cls, env: ChatEnv, task: int) -> "Truth":
        truth = cls()
        messages, _ = env.reset(options={"task": task})
        truth._value(env, (), messages[-1]["content"], reach=1)
        return truth

    def _value(self, env: ChatEnv, state: State, message: str, reach: float) -> np.ndarray:
        policy, snapshot, q = chances(env.transcript.task, message), env.snapshot(), {}
        for action, chance in policy.items():
            env.restore(snapshot)
            messages, reward, terminated, truncated, info = env.step(action)
            outcome = sum(
                v for n, v in info["rewards"].items() if env.rubric.parts[n].per == "outcome"
            )
            q[action] = np.array([reward, outcome])
            if not (terminated or truncated):
                q[action] += self._value(
                    env, (*state, action), messages[-1]["content"], reach * chance
                )
        value: np.ndarray = np.sum(
            [chance * q[action] for action, chance in policy.items()], axis=0
        )
        self.reach[state], self.policy[state] = reach, policy
        self.advantages[state] = {action: q[action] - value for action in policy}
        return value
