"""A quest's road: one scene for each turn. Signs give words, and gates ask for them much later."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from mtrl.types import Task

_QUESTS = 1250
_LEAST_DELAY = 0.2  # of the road, between a sign and its gate
_TEXTS = {
    "road": "The road goes on.",
    "sign": "A sign near {near} says that the word of {name} is {word}.",
    "gate": "Near {near}, the gate of {name} asks for its word.",
    "door": "Near {near}, the last door wants the word of {name} as your answer.",
}


@dataclass(frozen=True, slots=True)
class Scene:
    """A gate or the last door stands for two turns: one to look the word up, and one to say it."""

    kind: Literal["road", "sign", "gate", "door"]
    name: str = ""
    word: str = ""
    landmark: str = ""

    def __str__(self) -> str:
        return _TEXTS[self.kind].format(name=self.name, word=self.word, near=self.landmark)


@lru_cache(maxsize=4)
def quests(world_seed: int) -> tuple[Task, ...]:
    """The answer is the word of the first sign."""
    tasks = []
    for number in range(_QUESTS):
        names = _names(random.Random(f"{world_seed} {number}"))
        goal, _, word = next(names), next(names), next(names)
        tasks.append(Task(str(number), f"You set out for {goal}. {Scene('road')}", (word,)))
    return tuple(tasks)


@lru_cache(maxsize=256)
def road(world_seed: int, quest: str, length: int) -> tuple[Scene, ...]:
    rng = random.Random(f"{world_seed} {quest}")
    names, count = _names(rng), (length - 1) // 3
    next(names)
    facts = [(next(names), next(names)) for _ in range(count)]
    placed = [(rng.random(), [Scene("road")]) for _ in range((length - 1) % 3)]
    for number, fact in enumerate(facts):
        shown = rng.uniform(0, 1 - _LEAST_DELAY) if number else -1
        asked = rng.uniform(shown + _LEAST_DELAY, 1) if number else 2
        placed.append((shown, [Scene("sign", *fact, next(names))]))
        placed.append((asked, [Scene("gate" if number else "door", *fact, next(names))] * 2))
    placed.sort(key=lambda entry: entry[0])
    return (Scene("road"), *(scene for _, scenes in placed for scene in scenes))


def _names(rng: random.Random) -> Iterator[str]:
    """None comes twice."""
    used = set()
    while True:
        name = "".join(
            map(rng.choice, ("BDFGKLMNPRSTVZ", "aeiou", "bdklmnrstv", "aeiou", "klmnrs"))
        )
        if name not in used:
            used.add(name)
            yield name
