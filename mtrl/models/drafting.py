"""Speculative decoding: guessing a context's next tokens, so that one pass can draw several."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from mtrl.models.tree.nodes import shared_length

_ORDERS = (6, 4, 2, 1)
_MAX_GUESS = 18
_TOKENS_PER_PASS = 12  # on a CPU, a pass with no tokens costs as much as computing so many
_Evidence = tuple[int, int, int]
"""For a guess: the length of its n-gram, how often that was seen, and how often it led there."""


class NGramDrafter:
    """Guesses from what the batch has sampled, and from its prompts' opening.

    A wrong guess wastes a token's work, and a right one saves its share of a pass. So it counts
    how often each kind of guess comes true, and is bolder the fewer contexts share a pass.
    """

    def __init__(self, prompts: Sequence[list[int]]):
        self._followers: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        self._right, self._tried = Counter[_Evidence](), Counter[_Evidence]()
        self._open: list[tuple[list[int], list[tuple[int, _Evidence]]]] = []
        first, last = min(prompts), max(prompts)
        self._count([], first[: shared_length(first, last)])

    def guess(self, contexts: Sequence[list[int]]) -> list[list[int]]:
        least, guesses = len(contexts) / (len(contexts) + _TOKENS_PER_PASS), []
        self._open = []
        for ids in contexts:
            recent, guessed, tried, chance = ids[-_ORDERS[0] :], list[int](), [], 1.0
            while len(guessed) < _MAX_GUESS and (found := self._next(recent + guessed)):
                tried.append(found)
                chance *= (self._right[found[1]] + 1) / (self._tried[found[1]] + 2)
                if chance < least:
                    break
                guessed.append(found[0])
            guesses.append(guessed)
            self._open.append((recent, tried))
        return guesses

    def learn(self, drawn: Sequence[list[int]]) -> None:
        """The tokens that followed each context of the latest `guess`."""
        for (recent, tried), tokens in zip(self._open, drawn, strict=True):
            for (guess, evidence), token in zip(tried, tokens, strict=False):
                self._tried[evidence] += 1
                self._right[evidence] += guess == token
            self._count(recent, tokens)

    def _count(self, recent: list[int], tokens: list[int]) -> None:
        for token in tokens:
            for order in _ORDERS:
                if order <= len(recent):
                    self._followers[tuple(recent[-order:])][token] += 1
            recent.append(token)

    def _next(self, recent: list[int]) -> tuple[int, _Evidence] | None:
        for order in _ORDERS:
            if followers := self._followers.get(tuple(recent[-order:])):
                [(token, count)], total = followers.most_common(1), followers.total()
                return token, (order, min(total.bit_length(), 4), 4 * count // total)
        return None
