"""Sampling as a batch from a model that cannot run as a prefix tree.

It uses the model's own forward and cache, and so suits any kind of layer. Episodes with the same
tokens are read once. Their caches are then joined, padded on the left, and take each further token
together.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from mtrl.models.engine import CACHE_NAMES, Context

_Place = tuple[Any, int, int]  # a cache, a row of it, and the tokens that the row holds
_BY_TOKEN = ("keys", "values")


class BatchedDecoder:
    def __init__(self, model: Any, continues: bool):
        """`continues` says that the model's cache can take several more tokens in one pass."""
        self._model, self._continues = model, continues
        taken = signature(model.forward).parameters
        self._cache_name = next(name for name in CACHE_NAMES if name in taken)
        self._places: dict[Context, _Place] = {}
        self._batch: tuple[Any, list[Context]] = None, []

    def next_logits(
        self, contexts: Sequence[Context], guesses: Sequence[list[int]]
    ) -> tuple[Tensor, list[list[int]]]:
        self._places = {context: place for context, place in self._places.items() if context.in_use}
        stepping = [context for context in contexts if self._lacks(context) == 1]
        reading = [context for context in contexts if self._lacks(context) != 1]
        logits, rows = [self._step(stepping)] if stepping else [], dict[Context, int]()
        rows |= {context: row for row, context in enumerate(stepping)}
        alike: dict[tuple[int, ...], list[Context]] = defaultdict(list)
        for context in reading:
            alike[tuple(context.ids)].append(context)
        for number, same in enumerate(alike.values(), len(stepping)):
            logits.append(self._read(same[0]))
            self._places |= dict.fromkeys(same, self._places[same[0]])
            rows |= dict.fromkeys(same, number)
        return torch.cat(logits), [[rows[context]] for context in contexts]

    def _lacks(self, context: Context) -> int | None:
        place = self._places.get(context)
        return len(context.ids) - place[2] if place else None

    def _read(self, context: Context) -> Tensor:
        """Prefill a prompt, or the tokens that have followed a turn."""
        place = self._places.get(context) if self._continues and self._lacks(context) else None
        cache, known = (_joined([place]), place[2]) if place else (self._empty_cache(), 0)
        ids = torch.tensor([context.ids[known:]], device=self._model.device)
        positions = torch.arange(known, len(context.ids), device=ids.device)[None]
        self._places[context] = cache, 0, len(context.ids)
        return self._forward(ids, positions, cache, len(context.ids))

    def _step(self, contexts: list[Context]) -> Tensor:
        cache, members = self._batch
        if members != contexts or any(self._places[c][0] is not cache for c in contexts):
            for context in set(members).difference(contexts).intersection(self._places):
                # A context that leaves takes a copy of its row, so the batch's cache can be freed.
                if (place := self._places[context])[0] is cache:
                    self._places[context] = _joined([place]), 0, place[2]
            cache = _joined([self._places[context] for context in contexts])
            self._batch = cache, contexts
        device = self._model.device
        ids = torch.tensor([context.ids[-1:] for context in contexts], device=device)
        lengths = [len(context.ids) for context in contexts]
        self._places |= {c: (cache, row, len(c.ids)) for row, c in enumerate(contexts)}
        return self._forward(
            ids, torch.tensor(lengths, device=device)[:, None] - 1, cache, max(lengths)
        )

    def _forward(self, ids: Tensor, positions: Tensor, cache: Any, width: int) -> Tensor:
        is_real = torch.arange(width, 0, -1, device=ids.device) <= positions[:, -1:] + 1
        output = self._model(
            ids,
            attention_mask=is_real.long(),
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: cache},
        )
        logits: Tensor = output.logits[:, -1]
        return logits

    def _empty_cache(self) -> Any:
        """A sliding window is left to the mask, so that all layers hold the same tokens."""
        cache = DynamicCache(config=self._model.config)
        cache.layers = [
            DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer
            for layer in cache.layers
        ]
        return cache


def _joined(places: Sequence[_Place]) -> Any:
    """A new cache that holds those rows, and shares no tensor with theirs."""
    width = max(length for *_, length in places)

    def join(name: str, values: list[Any]) -> Any:
        first = values[0]
        if isinstance(first, dict):
            return {key: join(name, [value[key] for value in values]) for key in first}
        if not isinstance(first, Tensor):
            return first
        if first.dim() < 2:  # a count of tokens
            return torch.full_like(first, width) if "length" in name else first
        rows = [value[row : row + 1] for value, (_, row, _) in zip(values, places, strict=True)]
        if name in _BY_TOKEN:  # a negative width cuts off the padding of an earlier batch
            rows = [pad(value, (0, 0, width - value.shape[-2], 0)) for value in rows]
        return torch.cat(rows)

    cache = copy(places[0][0])
    cache.layers = [copy(layer) for layer in cache.layers]
    for number, layer in enumerate(cache.layers):
        theirs = [vars(source.layers[number]) for source, *_ in places]
        for name in theirs[0]:
            vars(layer)[name] = join(name, [fields[name] for fields in theirs])
    return cache
