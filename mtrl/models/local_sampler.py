"""The built-in sampler. Temperature is its only setting; no generation config is read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, compress
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from mtrl.chat.grammars.masks import Matcher
from mtrl.chat.renderers.base import Renderer
from mtrl.models.drafting import NGramDrafter
from mtrl.models.engine import Context, Decoder, mask_bits, masked, scaled, upload
from mtrl.models.tree.nodes import Ints
from mtrl.sampling.sampler import Completion, Draw, SamplingParams, TurnWriter
from mtrl.sampling.scheduler import Pending
from mtrl.types import Mask

_LOGITS_ON_A_CPU, _LOGITS_ELSEWHERE = 1_600_000, 80_000_000  # at a time
_TOKENS_PER_BIN = 256
_BELOW_ONE = 1 - 2**-52


class _Request(NamedTuple):
    params: SamplingParams
    stops_at: Callable[[int], bool] | None
    completion: Completion
    ended: Future[None]


class LocalSampler:
    """Turns join and leave its batch at every step.

    With `guesses`, predictable spans, such as the boilerplate of a tool call, are guessed and
    checked in one pass. A token depends only on its logits and on its position's random number,
    so a guess changes when a token is drawn, never which.
    """

    def __init__(
        self,
        decoder: Decoder,
        guesses: bool = True,
        version: int | None = None,
        renderer: Renderer | None = None,
    ):
        """It needs the `renderer` to follow stop rules and grammars."""
        self.decoder, self._guesses, self._version = decoder, guesses, version
        self._renderer = renderer
        self._drafter: NGramDrafter | None = None
        self._cached: dict[str, Context] = {}
        self._running: dict[Context, _Request] = {}
        self._matchers: dict[Context, Matcher] = {}

    async def sample(self, ids: Sequence[int], params: SamplingParams) -> Completion:
        if not ids or params.max_tokens < 1:
            raise ValueError("sampling needs a prompt, and max_tokens of at least 1")
        key, rules = params.cache_key or uuid4().hex, params.stop_rules
        if key not in self._cached:
            self._cached[key] = Context([], params.rng())
        context, completion = self._cached[key], Completion(self._version)
        context.ids += ids[len(context.ids) :]
        context.temperature, ended = params.temperature, Pending[None](decoded=self._step)
        if params.grammar and self._renderer:
            begun = ids[len(ids) - params.begun :]
            self._matchers[context] = Matcher(params.grammar, self._renderer, begun)
        stops_at = TurnWriter(rules, self._renderer).take if rules and self._renderer else None
        self._running[context] = _Request(params, stops_at, completion, ended.future)
        if not self._extend(context, []):
            await ended
        if not params.cache_key:
            self.release(key)
        return completion

    def release(self, cache_key: str) -> None:
        if context := self._cached.pop(cache_key, None):
            context.in_use = False

    def draw(self, contexts: Sequence[Context]) -> list[list[Draw]]:
        """One decoding step. A context gets no token while it waits for room in the KV cache."""
        if not self._guesses:
            logits, rows = self.decoder.next_logits(contexts, [[]] * len(contexts))
            served = contexts if all(rows) else list(compress(contexts, rows))
            uniforms = [context.uniform(len(context.ids)) for context in served]
            masks = [self._masks(context, [])[0] for context in served] if self._matchers else []
            picked = iter(self._pick(logits, served, rows, uniforms, masks))
            return [[next(picked)] if row else [] for row in rows]

        drafter = self._drafter = self._drafter or NGramDrafter(
            [context.ids for context in contexts]
        )
        guesses = drafter.guess([context.ids for context in contexts])
        along = list(map(self._masks, contexts, guesses))
        guesses = [guess[: len(masks) - 1] for guess, masks in zip(guesses, along, strict=True)]
        logits, rows = self.decoder.next_logits(contexts, guesses)
        masks = [mask for each, at in zip(along, rows, strict=True) for mask in each[: len(at)]]
        pairs = [(c, n) for c, at in zip(contexts, rows, strict=True) for n in range(len(at))]
        uniforms = [context.uniform(len(context.ids) + ahead) for context, ahead in pairs]
        picks = self._pick(logits, [context for context, _ in pairs], rows, uniforms, masks)
        drawn, start = [], 0
        for guess, its_rows in zip(guesses, rows, strict=True):
            draws, start = picks[start : start + len(its_rows)], start + len(its_rows)
            wrong = (i for i, (token, _) in enumerate(draws[:-1]) if token != guess[i])
            drawn.append(draws[: next(wrong, len(draws)) + 1])
        drafter.learn([[token for token, _ in draws] for draws in drawn])
        return drawn

    def _masks(self, context: Context, guess: list[int]) -> list[Mask]:
        """For the next token, and after each token of the guess that the grammar allows."""
        matcher = self._matchers.get(context)
        return matcher.masks_along(guess) if matcher else [None] * (len(guess) + 1)

    def _step(self) -> bool:
        running = list(self._running)
        for context, draws in zip(running, self.draw(running), strict=True):
            self._extend(context, draws)
        return bool(self._running)

    def _extend(self, context: Context, draws: Iterable[Draw]) -> bool:
        """Take the draws, and any tokens that are forced after them. Did that end the turn?"""
        request = self._running[context]
        if matcher := self._matchers.get(context):
            draws = _with_forced_tokens(draws, matcher)
        completion, known = request.completion, len(request.completion.ids)
        has_ended = completion.extend(draws, request.params, request.stops_at)
        context.ids += completion.ids[known:]
        if has_ended:
            del self._running[context]
            self._matchers.pop(context, None)
            request.ended.set_result(None)
        return has_ended

    def _pick(
        self,
        logits: Tensor,
        takers: Sequence[Context],
        rows: list[list[int]],
        uniforms: list[float],
        masks: Sequence[Mask],
    ) -> list[Draw]:
        """A draw for each number in `rows`. Fetching them is a step's only wait for a GPU."""
        temperatures = [context.temperature for context in takers]
        row = np.fromiter(chain.from_iterable(rows), np.int64, len(takers))
        share, temperature = np.array(uniforms, float), np.array(temperatures, float)

        logits = logits.cpu() if logits.is_mps else logits  # MPS has no float64
        if (allowed := mask_bits(masks, logits.shape[1], logits.device)) is not None:
            # Contexts that share a row of logits may be under different grammars.
            logits, row = masked(scaled(logits[row], 1), allowed), np.arange(len(row))
        size = max(1, (_LOGITS_ON_A_CPU if logits.is_cpu else _LOGITS_ELSEWHERE) // logits.shape[1])
        results, places = [], []
        for heat in set(temperatures):
            for first in range(0, len(logits), size):
                chosen = np.flatnonzero((row // size == first // size) & (temperature == heat))
                if len(chosen):
                    chunk = logits[first : first + size]
                    results.append(_draws(chunk, heat, row[chosen] - first, share[chosen]))
                    places.append(chosen)
        tokens, logprobs = torch.cat(results, 1).cpu().numpy()[:, np.concatenate(places).argsort()]
        if not np.isfinite(logprobs).all():
            raise FloatingPointError("the model's logits are not finite: its weights have diverged")
        return list(zip(tokens.astype(int).tolist(), logprobs.tolist(), strict=True))


def _with_forced_tokens(draws: Iterable[Draw], matcher: Matcher) -> Iterator[Draw]:
    """A token that is the only one allowed needs no logits, and so no decoding step."""
    for draw in draws:
        yield draw
        matcher.take(draw[0])
    while isinstance(token := matcher.mask, int):
        yield token, 0.0
        matcher.take(token)


def _draws(logits: Tensor, temperature: float, rows: Ints, shares: np.ndarray) -> Tensor:
    """[(token, log-prob), draws] in float64, which holds both exactly."""
    probabilities = scaled(logits, temperature or 1).softmax(-1)
    sent = upload(np.array([rows, shares]), logits.device)
    row = sent[0].long()
    tokens = quantiles(probabilities, row, sent[1]) if temperature else logits.argmax(-1)[row]
    return torch.stack([tokens.double(), probabilities[row, tokens].log().double()])


def quantiles(probabilities: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
    """For each of `rows`, the token at which its running sum passes that share, which is below 1.

    In float32 that sum would swallow the rarest tokens, and in float64 it is slow. So it runs
    over bins of tokens first, and then over one bin.
    """
    vocabulary = probabilities.shape[1]
    width = min(_TOKENS_PER_BIN, vocabulary)
    if spare := -vocabulary % width:
        probabilities = torch.nn.functional.pad(probabilities, (0, spare))
    by_bin = probabilities.unflatten(1, (-1, width))
    sums = by_bin.sum(2)[rows]
    bins, ends, points = _locate(sums, shares[:, None].clamp(max=_BELOW_ONE))
    within = 1 - (ends.gather(1, bins) - points) / sums.gather(1, bins)
    offsets, *_ = _locate(by_bin[rows, bins[:, 0]], within.clamp_(0, _BELOW_ONE))
    return offsets.add_(bins, alpha=width)[:, 0].clamp_(max=vocabulary - 1)


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entries that the shares of the total fall in, the running sums, and those points."""
    ends = weights.cumsum(1, dtype=torch.float64)
    points = shares * ends[:, -1:]
    found = torch.searchsorted(ends, points, right=True)
    return found.clamp_(max=weights.shape[1] - 1), ends, points  # with NaN it lies past the end
