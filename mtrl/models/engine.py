"""What sampling and training need from a model. The tree and flat engines both provide it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from mtrl.rollouts.sampler import Context
from mtrl.types import Row


class Decoder(Protocol):
    """Holds a KV cache, so it is good for one set of weights only."""

    def next_logits(
        self, contexts: Sequence[Context], guesses: Sequence[list[int]]
    ) -> tuple[Tensor, list[list[int]]]:
        """Logits [positions, vocabulary], and each context's rows in them.

        Its first row follows the context. Any further rows follow each token of its guess.
        """


class Engine(Protocol):
    def decoder(self) -> Decoder: ...

    def score(
        self, rows: Sequence[Row], temperature: float, max_tokens: int
    ) -> Iterator[tuple[list[Row], Tensor, int]]:
        """Yield micro-batches: their rows, the trained tokens' log-probs, and tokens computed."""

    def states(
        self, rows: Sequence[Row], max_tokens: int
    ) -> Iterator[tuple[list[Row], Tensor, int]]:
        """The same, with the hidden state before each trained token in place of its log-prob."""


def log_probabilities(logits: Tensor, temperature: float) -> Tensor:
    """The policy's distribution, in at least float32. Sampler and trainer share this line."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)
