"""The workloads that are no bundle of mtrl's: many turns, one turn, and scripted replies."""

from functools import cache
from itertools import product
from typing import Any, cast

import gymnasium as gym
import numpy as np

from mtrl.envs import ChatEnv, ChatOptions, Task
from mtrl.envs.search.env import SearchQA
from mtrl.rewards import Transcript
from mtrl.types import Message

_Step = tuple[list[Message], float, bool, bool, dict[str, Any]]


class Quiz(gym.Wrapper[Any, Any, Any, Any]):
    """One question after another in a single chat, for exactly `turns` turns."""

    def __init__(self, env: ChatEnv, turns: int):
        super().__init__(env)
        self._turns, self._task_count = turns, len(env.tasks)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], dict[str, Any]]:
        chat, info = self.env.reset(seed=seed, options=options)
        self._earlier, self._task, self._played = chat[:1], info["task"], 0
        return chat, info

    def step(self, action: Any) -> _Step:
        chat, reward, terminated, truncated, info = self.env.step(action)
        chat = self._earlier + chat[1:]
        self._played += 1
        if self._played == self._turns:
            if not (terminated or truncated):
                ending = cast(ChatEnv, self.env).conclude()
                info |= ending | {"rewards": info["rewards"] | ending["rewards"]}
            return chat, sum(info["rewards"].values()), True, False, info
        if terminated or truncated:
            self._earlier, self._task = chat, (self._task + 1) % self._task_count
            chat = chat + self.env.reset(options={"task": self._task})[0][1:]
            info = {"rewards": {"question": float(reward)}, "invalid": info["invalid"]}
        return chat, float(reward), False, False, info


def quiz(turns: int, **options: Any) -> Quiz:
    return Quiz(SearchQA(**options), turns)


class Story(ChatEnv):
    def load_tasks(self) -> list[Task]:
        heroes = ["a fox", "a pilot", "a baker", "a robot", "a queen", "a sailor", "an owl"]
        places = ["a storm", "a city", "a forest", "a desert", "a library", "a market", "a cave"]
        return [
            Task(str(n), f"Tell a long story about {hero} in {place}.", ("",))
            for n, (hero, place) in enumerate(product(heroes, places))
        ]

    def write_system_prompt(self, instructions: str) -> str:
        return "You tell stories."


class Filler(ChatEnv):
    """Its messages are random words, each of which is one token of a random model's."""

    class Options(ChatOptions):
        vocabulary: int = 150_000
        opening_words: int = 400
        words: int = 150

    options: Options

    def load_tasks(self) -> list[Task]:
        sizes = self.options.words, self.options.vocabulary
        return [Task(str(n), _words(n + 1, *sizes), ("",)) for n in range(400)]

    def write_system_prompt(self, instructions: str) -> str:
        return _words(0, self.options.opening_words, self.options.vocabulary)

    def solved(self) -> bool:
        return False  # or both sides would be timed on searching random words for an answer


@cache
def _words(seed: int, count: int, vocabulary: int) -> str:
    numbers = np.random.default_rng(seed).integers(8, vocabulary, size=count)
    return " ".join(f"w{number}" for number in numbers.tolist())


class _TakesAnyTurn(Quiz):
    def step(self, action: Any) -> _Step:
        *result, info = super().step(action)
        return cast(_Step, (*result, info | {"invalid": False}))


def scripted(turns: int, **options: Any) -> Quiz:
    """Whatever the model writes, and however it is cut off, the next message follows."""
    return _TakesAnyTurn(Filler(**options), turns)


def variety(transcript: Transcript) -> float:
    """It differs between any two stories, so that no episode goes untrained."""
    text = "".join(step.action.text for step in transcript.steps)
    return len(set(text.split())) / 100 + len(text) / 10_000
