"""A generated encyclopedia, and questions that follow one to three of its links.

Every name is made up, so no model knows an answer. The world has two halves with no link between
them: training questions come from one and held-out questions from the other.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from mtrl.text import STOP_WORDS
from mtrl.types import Passage, Task

_TRAIN_TASKS, _TEST_TASKS = 3000, 600
_HOPS = (1, 2, 3)


@dataclass(frozen=True)
class _Link:
    target: str
    sentence: str
    noun_phrase: str
    question: str


_LINKS = {
    "person": (
        _Link("town", "Born in {}.", "the birthplace of {}", "Where was {} born?"),
        _Link("company", "Works for {}.", "the employer of {}", "Which company employs {}?"),
        _Link("person", "Taught by {}.", "the teacher of {}", "Who taught {}?"),
    ),
    "company": (
        _Link("person", "Founded by {}.", "the founder of {}", "Who founded {}?"),
        _Link("town", "Based in {}.", "the home town of {}", "Where is {} based?"),
        _Link("company", "Owned by {}.", "the owner of {}", "Which company owns {}?"),
    ),
    "town": (
        _Link("person", "Its mayor is {}.", "the mayor of {}", "Who is the mayor of {}?"),
        _Link("company", "Its bank is {}.", "the bank of {}", "What is the bank of {}?"),
        _Link("town", "Twinned with {}.", "the twin town of {}", "Which town is twinned with {}?"),
    ),
}
_ONSETS = "b br d dr f g gr h k l m n p r s st t tr v z"
_CODAS = "l m n r s th nd rk x"

_Half = dict[str, tuple[str, dict[_Link, str]]]  # name -> its kind, and where its links lead


@dataclass(frozen=True)
class Encyclopedia:
    pages: tuple[Passage, ...]
    train: tuple[Task, ...]
    test: tuple[Task, ...]


@lru_cache(maxsize=4)
def generate(seed: int) -> Encyclopedia:
    rng = random.Random(seed)
    names = _names(rng)
    train, test = (_half(rng, names, tasks // 6) for tasks in (_TRAIN_TASKS, _TEST_TASKS))
    pages = {name: _page(rng, name, *entry) for name, entry in (train | test).items()}
    return Encyclopedia(
        tuple(pages.values()),
        _tasks(rng, train, pages, "train", _TRAIN_TASKS),
        _tasks(rng, test, pages, "test", _TEST_TASKS),
    )


def _names(rng: random.Random) -> Iterator[str]:
    """Names that differ even to a stemmer, so that a search for one finds its page."""
    onsets, codas = _ONSETS.split(), _CODAS.split()
    stems = set(STOP_WORDS)
    while True:
        stem = "".join(rng.choice(onsets) + rng.choice("aeiou") for _ in range(2))
        if stem not in stems:
            stems.add(stem)
            yield (stem + rng.choice(codas)).capitalize()


def _half(rng: random.Random, names: Iterator[str], per_kind: int) -> _Half:
    members = {kind: [next(names) for _ in range(per_kind)] for kind in _LINKS}

    def other(kind: str, name: str) -> str:
        first, second = rng.sample(members[kind], 2)
        return second if first == name else first

    return {
        name: (kind, {link: other(link.target, name) for link in links})
        for kind, links in _LINKS.items()
        for name in members[kind]
    }


def _page(rng: random.Random, name: str, kind: str, links: dict[_Link, str]) -> Passage:
    facts = [link.sentence.format(target) for link, target in links.items()]
    rng.shuffle(facts)
    return Passage(name, " ".join([f"A {kind}.", *facts]))


def _tasks(
    rng: random.Random, half: _Half, pages: dict[str, Passage], prefix: str, count: int
) -> tuple[Task, ...]:
    names = list(half)
    tasks: dict[str, Task] = {}
    while len(tasks) < count:
        hops = _HOPS[len(tasks) % len(_HOPS)]
        chain = [rng.choice(names)]
        phrase = chain[0]
        for hop in range(1, hops + 1):
            link, target = rng.choice(list(half[chain[-1]][1].items()))
            phrase = (link.question if hop == hops else link.noun_phrase).format(phrase)
            chain.append(target)
        *read, answer = chain
        shortcut = any(answer in half[name][1].values() for name in read[:-1])
        if phrase not in tasks and len(set(chain)) == len(chain) and not shortcut:
            evidence, kind = tuple(pages[name] for name in read), f"{hops}-hop"
            tasks[phrase] = Task(f"{prefix}-{len(tasks)}", phrase, (answer,), evidence, kind)
    return tuple(tasks.values())
