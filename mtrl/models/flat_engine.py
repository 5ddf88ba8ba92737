"""The plain engine: one sequence at a time, through the model's own forward.

It serves models that cannot take a tree, and is the reference that the tree is tested against.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtrl.models.engine import Outputs, log_probabilities
from mtrl.rollouts.sampler import Context
from mtrl.types import Row

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # transformers 5.17 has the last two


class FlatEngine:
    def __init__(self, model: Any):
        self._model = model

    def decoder(self) -> "FlatDecoder":
        return FlatDecoder(self._model)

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
            logprobs = log_probabilities(logits, temperature).gather(1, ids[positions, None])
            yield [row], logprobs[:, 0], len(ids)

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
        output = self._model(ids, **given, use_cache=True, logits_to_keep=1)
        # The cache comes back under the name that the model takes it by.
        self._cache_name = next((name for name in _CACHE_NAMES if name in output), "")
        self._caches[context] = (output.get(self._cache_name), len(context.ids))
        logits: Tensor = output.logits[0, -1]
        return logits
