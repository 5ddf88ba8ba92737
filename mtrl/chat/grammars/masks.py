"""The tokens that a grammar allows at each place of a turn. Sampler and trainer share this."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from mtrl.chat.grammars.demands import BadSchema
from mtrl.chat.renderers.base import Renderer
from mtrl.types import Mask, Turn


@lru_cache(8)
def vocabulary_of(renderer: Renderer) -> LLTokenizer:
    from llguidance.hf import from_tokenizer  # which imports transformers

    return from_tokenizer(renderer.tokenizer)


@lru_cache(64)
def _compiled(grammar: str, renderer: Renderer) -> LLMatcher:
    matcher = LLMatcher(vocabulary_of(renderer), grammar, log_level=0)
    if matcher.is_error():
        problem = matcher.get_error().partition("\n")[0]
        raise BadSchema(f"the schema cannot be enforced in this model's format: {problem}")
    return matcher


@lru_cache(4096)
def _shared(bits: bytes) -> Mask:
    """Most places of most turns have one of a few masks, which are then held only once."""
    words = np.frombuffer(bits, np.uint32)
    if (
        len(places := np.flatnonzero(words)) == 1
        and (word := int(words[places[0]])).bit_count() == 1
    ):
        return int(places[0]) * 32 + word.bit_length() - 1
    return bits


class Matcher:
    """Follows one turn. Should the turn ever leave its grammar, the rest of it is free."""

    def __init__(self, grammar: str, renderer: Renderer, spoken: Sequence[int] = ()):
        self._matcher, self._end_ids = _compiled(grammar, renderer).deep_copy(), renderer.end_ids
        self._mask: list[Mask] = []  # empty until it is computed, since None is a mask too
        for token in spoken:
            self.take(token)

    @property
    def mask(self) -> Mask:
        """For the next token."""
        if not self._mask:
            bits = self._matcher.compute_bitmask()
            self._mask = [None if self._matcher.is_error() else _shared(bits)]
        return self._mask[0]

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = []

    def masks_along(self, guess: Sequence[int]) -> list[Mask]:
        """The next token's mask, and one after each token of the guess while that is allowed."""
        masks = [self.mask]
        for token in guess:
            if masks[-1] is None or token in self._end_ids or not allows(masks[-1], token):
                break
            self.take(token)
            masks.append(self.mask)
        if len(masks) > 1:
            self._matcher.rollback(len(masks) - 1)
            self._mask = masks[:1]
        return masks


def allows(mask: Mask, token: int) -> bool:
    if isinstance(mask, bytes):
        return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
    return mask in (None, token)


def masks_of(turn: Turn, renderer: Renderer) -> list[Mask]:
    """One for each of its `ids`, as when they were sampled."""
    if not turn.grammar:
        return [None] * len(turn.ids)
    matcher, masks = Matcher(turn.grammar, renderer), []
    for token in turn.spoken:
        # A server may have allowed what this mask does not, and no loss may be infinite.
        masks.append(matcher.mask if allows(matcher.mask, token) else None)
        matcher.take(token)
    return [masks[position] for position in turn.positions(0)]
