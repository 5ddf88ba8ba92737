"""Drawing tokens from a model. Temperature is the only setting; no generation config is read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtrl.models.engine import Decoder, log_probabilities
from mtrl.models.guessing import Guesser
from mtrl.rollouts.sampler import Context, Draw

_ROWS_PER_CHUNK = 32
_TOKENS_PER_BIN = 256


class ModelSampler:
    """Temperature 0 takes the likeliest token, and reports its log-prob at temperature 1.

    Predictable spans, such as the boilerplate of a tool call, are guessed and checked in one
    pass. A token depends only on its logits and on its position's random number, so a guess
    changes when a token is drawn, never which.
    """

    def __init__(self, decoder: Decoder, temperature: float, repeatable: bool = True):
        self._decoder, self._temperature, self.repeatable = decoder, temperature, repeatable
        self._guesser: Guesser | None = None

    def draw(self, contexts: Sequence[Context]) -> list[list[Draw]]:
        self._guesser = self._guesser or Guesser([context.ids for context in contexts])
        guesses = [self._guesser.guess(context.ids) for context in contexts]
        logits, rows = self._decoder.next_logits(contexts, guesses)

        uniforms: list[list[float]] = [[] for _ in range(len(logits))]
        for context, own_rows in zip(contexts, rows, strict=True):
            for position, row in enumerate(own_rows, len(context.ids)):
                uniforms[row].append(context.uniform(position))
        picks = [
            iter(row)
            for start in range(0, len(logits), _ROWS_PER_CHUNK)
            for row in self._pick(
                logits[start : start + _ROWS_PER_CHUNK], uniforms[start : start + _ROWS_PER_CHUNK]
            )
        ]

        drawn = []
        for context, guess, own_rows in zip(contexts, guesses, rows, strict=True):
            draws = [next(picks[row]) for row in own_rows]
            wrong = (i for i, (token, _) in enumerate(draws[:-1]) if token != guess[i])
            drawn.append(draws[: next(wrong, len(draws)) + 1])
            self._guesser.learn(context.ids, [token for token, _ in drawn[-1]])
        return drawn

    def _pick(self, logits: Tensor, uniforms: list[list[float]]) -> list[list[Draw]]:
        """For each row of logits, a draw for each of its random numbers."""
        logprobs = log_probabilities(logits, self._temperature or 1)
        if logprobs[:, 0].isnan().any():
            raise FloatingPointError("the model's logits are not finite: its weights have diverged")
        width = max(map(len, uniforms))
        if self._temperature == 0:
            tokens = logprobs.argmax(-1, keepdim=True).expand(-1, width)
        else:
            logprobs = logprobs.cpu() if logprobs.is_mps else logprobs  # MPS has no float64
            padded = [row + [0.0] * (width - len(row)) for row in uniforms]
            shares = torch.tensor(padded, dtype=torch.float64, device=logprobs.device)
            tokens = quantiles(logprobs.exp(), shares)
        pairs = zip(tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True)
        return [list(zip(*pair, strict=True)) for pair in pairs]


def quantiles(probabilities: Tensor, shares: Tensor) -> Tensor:
    """For each row, the tokens at which its running sum passes each of its `shares` in [0, 1).

    In float32 that sum would swallow the rarest tokens, and in float64 it is slow. So it runs
    over bins of tokens first, and then over one bin.
    """
    if spare := -probabilities.shape[1] % _TOKENS_PER_BIN:
        probabilities = torch.nn.functional.pad(probabilities, (0, spare))
    by_bin = probabilities.unflatten(1, (-1, _TOKENS_PER_BIN))
    bins, within = _locate(by_bin.sum(2), shares)
    rows = torch.arange(len(bins), device=bins.device)[:, None]
    offsets, _ = _locate(by_bin[rows, bins], within[..., None])
    return bins * _TOKENS_PER_BIN + offsets[..., 0]


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entries that the shares of the total fall in, and how far into them."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    points = shares.clamp(0, 1 - 2**-52) * ends[..., -1:]
    found = torch.searchsorted(ends, points, right=True)
    return found, 1 - (ends.gather(-1, found) - points) / weights.gather(-1, found)
