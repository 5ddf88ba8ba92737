"""Made-up words for generated tasks."""

import random
from collections.abc import Iterator


def words(rng: random.Random, *alphabets: str) -> Iterator[str]:
    """Each has one letter from each alphabet. None comes twice."""
    used = set()
    while True:
        if (word := "".join(map(rng.choice, alphabets))) not in used:
            used.add(word)
            yield word


def names(rng: random.Random) -> Iterator[str]:
    return words(rng, "BDFGKLMNPRSTVZ", "aeiou", "bdklmnrstv", "aeiou", "klmnrs")
