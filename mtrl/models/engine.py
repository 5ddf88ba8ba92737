"""What sampling and training need from a model. The tree and flat engines both provide it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from mtrl.rollouts.sampler import Context
from mtrl.types import Row

Batch = tuple[list[Row], Tensor, int]
Outputs = Iterator[Batch]
"""Micro-batches: their rows, an output for each trained token, and the tokens computed.

Call backward on each before taking the next. The gradient is whole only after the last.
"""


class Decoder(Protocol):
    """Holds a KV cache, so it is good for one set of weights only."""

    def next_logits(
        self, contexts: Sequence[Context], guesses: Sequence[list[int]]
    ) -> tuple[Tensor, list[list[int]]]:
        """Logits [positions, vocabulary], and each context's rows in them.

        Its first row follows the context. Any further rows follow each token of its guess.
        A context that must wait for room in the cache gets none; at least one does not wait.
        """


class Engine(Protocol):
    def decoder(self) -> Decoder: ...

    def single_passes(self, rows: Sequence[Row], max_tokens: int) -> list[list[Row]]:
        """The rows in lists that each go through the model in exactly one pass."""

    def score(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs:
        """The log-prob of each trained token."""

    def states(self, rows: Sequence[Row], max_tokens: int) -> Outputs:
        """The hidden state before each trained token."""


def scaled(logits: Tensor, temperature: float) -> Tensor:
    """The policy is the softmax of this, in at least float32. Sampler and trainer share it."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits if temperature == 1 else logits / temperature


def log_probabilities(logits: Tensor, temperature: float) -> Tensor:
    return scaled(logits, temperature).log_softmax(-1)
