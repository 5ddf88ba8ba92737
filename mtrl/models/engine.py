"""What sampling and training need from a model. The flat engine here and the tree provide it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtrl.rows import Row
from mtrl.types import Mask

Batch = tuple[list[Row], Tensor, int]
Outputs = Iterator[Batch]
"""Micro-batches: their rows, an output for each trained token, and the tokens computed.

Call backward on each before taking the next. The gradient is whole only after the last.
"""
CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # not every family has the first
_BITS = [1 << n for n in range(8)]
_FORBIDDEN = -1e30  # not -inf, since a running softmax may meet a slice with nothing allowed


@dataclass(eq=False)
class Context:
    """The tokens that an episode has seen. `ids` only grows; a rewritten past is a new context."""

    ids: list[int]
    rng: np.random.Generator
    temperature: float = 1.0
    in_use: bool = True
    """Once this is false, a decoder may drop the context from its cache."""
    _uniforms: list[float] = field(default_factory=list)

    def uniform(self, position: int) -> float:
        """The random number that picks the token at `position`, whenever it is asked for."""
        while len(self._uniforms) <= position:
            self._uniforms += self.rng.random(256).tolist()
        return self._uniforms[position]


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


def log_probabilities(logits: Tensor, temperature: float, allowed: Tensor | None = None) -> Tensor:
    return masked(scaled(logits, temperature), allowed).log_softmax(-1)


def mask_bits(masks: Sequence[Mask], vocabulary: int, device: torch.device) -> Tensor | None:
    """[masks, bytes], with a bit for each token that is allowed. None if all of them are."""
    if all(mask is None for mask in masks):
        return None
    bits = np.zeros((len(masks), -(-vocabulary // 8)), np.uint8)
    for row, mask in zip(bits, masks, strict=True):
        if isinstance(mask, bytes):  # a head may be wider than its tokenizer, or the other way
            row[: len(mask)] = np.frombuffer(mask, np.uint8)[: len(row)]
        elif mask is None:
            row[:] = 255
        else:
            row[mask // 8] = 1 << mask % 8
    return torch.from_numpy(bits).to(device)


def masked(logits: Tensor, allowed: Tensor | None) -> Tensor:
    """The logits of the tokens that are not `allowed` become so low that their odds are 0."""
    if allowed is None:
        return logits
    bits = allowed[:, : -(-logits.shape[1] // 8), None] & allowed.new_tensor(_BITS)
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, _FORBIDDEN)


class FlatEngine:
    """One sequence at a time, through the model's own forward.

    It serves models that cannot take a tree, and is the reference that the tree is tested against.
    """

    def __init__(self, model: Any, make_decoder: Callable[[Any], Decoder] | None = None):
        self._model, self._make_decoder = model, make_decoder or FlatDecoder

    def decoder(self) -> Decoder:
        return self._make_decoder(self._model)

    def single_passes(self, rows: Sequence[Row], max_tokens: int) -> list[list[Row]]:
        return [[row] for row in rows]

    def score(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs:
        for row in rows:
            ids = torch.tensor(row.ids, device=self._model.device)
            positions = torch.tensor(row.positions, device=ids.device)
            output = self._model(ids[None], use_cache=False, logits_to_keep=positions - 1)
            logits = output.logits[0]
            if len(logits) == len(ids):  # the model ignores logits_to_keep
                logits = logits[positions - 1]
            allowed = mask_bits(row.masks, logits.shape[1], ids.device)
            logprobs = log_probabilities(logits, temperature, allowed)
            yield [row], logprobs.gather(1, ids[positions, None])[:, 0], len(ids)

    def states(self, rows: Sequence[Row], max_tokens: int) -> Outputs:
        for row in rows:
            ids = torch.tensor(row.ids[:-1], device=self._model.device)
            hidden = self._model.base_model(ids[None], use_cache=False).last_hidden_state[0]
            yield [row], hidden[[position - 1 for position in row.positions]], len(ids)


class FlatDecoder:
    def __init__(self, model: Any):
        self._model = model
        self._caches: dict[Context, tuple[Any, int]] = {}
        self._cache_name = ""
        self._takes_positions = "position_ids" in signature(model.forward).parameters

    def next_logits(
        self, contexts: Sequence[Context], guesses: Sequence[list[int]]
    ) -> tuple[Tensor, list[list[int]]]:
        logits = torch.stack([self._advance(context) for context in contexts])
        self._caches = {context: self._caches[context] for context in contexts}
        return logits, [[row] for row in range(len(contexts))]

    def _advance(self, context: Context) -> Tensor:
        cache, length = self._caches.get(context, (None, 0))
        # Recurrent layers continue a cache by single tokens only, so a new turn starts afresh.
        if cache is None or len(context.ids) != length + 1:
            cache, length = None, 0
        ids = torch.tensor([context.ids[length:]], device=self._model.device)
        given = {} if cache is None else {self._cache_name: cache}
        if length and self._takes_positions:  # Bamba would count from zero again
            given["position_ids"] = ids.new_tensor([[length]])
        output = self._model(ids, **given, use_cache=True, logits_to_keep=1)
        # The cache comes back under the name that the model takes it by.
        self._cache_name = next((name for name in CACHE_NAMES if name in output), "")
        self._caches[context] = (output.get(self._cache_name), len(context.ids))
        logits: Tensor = output.logits[0, -1]
        return logits


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """CUDA stages the copy at once, so the host need not wait for the work that is queued."""
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")
