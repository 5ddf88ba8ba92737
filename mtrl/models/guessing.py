"""Guessing the next tokens from n-grams. A wrong guess costs time and nothing else."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from mtrl.models.tree import shared_length

_ORDERS = (6, 4, 2, 1)
_MAX_GUESS = 18
_CONFIDENCE = 0.85
_MIN_COUNT_OF_ONE_TOKEN = 8


class Guesser:
    """Learns from what a batch has sampled, starting from its prompts' shared opening."""

    def __init__(self, prompts: Sequence[list[int]]):
        self._followers: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        first, last = min(prompts), max(prompts)
        self.learn([], first[: shared_length(first, last)])

    def learn(self, before: list[int], tokens: list[int]) -> None:
        recent = before[-_ORDERS[0] :]
        for token in tokens:
            for order in _ORDERS:
                if order <= len(recent):
                    self._followers[tuple(recent[-order:])][token] += 1
            recent.append(token)

    def guess(self, ids: list[int]) -> list[int]:
        recent, guessed = ids[-_ORDERS[0] :], list[int]()
        while len(guessed) < _MAX_GUESS and (token := self._next(recent + guessed)) is not None:
            guessed.append(token)
        return guessed

    def _next(self, recent: list[int]) -> int | None:
        for order in _ORDERS:
            if followers := self._followers.get(tuple(recent[-order:])):
                [(token, count)] = followers.most_common(1)
                enough = order > 1 or count >= _MIN_COUNT_OF_ONE_TOKEN
                return token if enough and count >= _CONFIDENCE * followers.total() else None
        return None
