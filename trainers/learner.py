"""Optimiser steps on a policy or a critic, for any per-token loss; and their average."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from mtrl.config.commands import TrainConfig
from mtrl.errors import UsageError
from mtrl.models.engine import Batch, Engine, Outputs
from mtrl.models.loading import load_tensors
from mtrl.models.memory import is_out_of_memory
from mtrl.models.placement import Placement
from mtrl.rows import Row

_log = logging.getLogger("mtrl")
_T = TypeVar("_T")
TokenLoss = Callable[[list[Any], Tensor], Tensor]
"""Rows and the network's output for their trained tokens, to a loss for each of those tokens."""
_POWER = 4


class Network(Protocol):
    trainable: dict[str, nn.Parameter]
    engine: Engine
    placement: Placement
    pass_tokens: int

    def outputs(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs: ...


def joined(lists: Iterable[Sequence[float]], like: Tensor) -> Tensor:
    return like.new_tensor([value for values in lists for value in values])


@dataclass
class Update:
    loss: float = 0.0
    grad_norm: float = 0.0
    computed_tokens: int = 0
    skipped: bool = False
    """The gradient was not finite, and the weights were left alone."""


class Learner:
    """Every rank gives it the same rows. Each computes its share, and all take the same step."""

    def __init__(self, network: Network, config: TrainConfig, momentum: float = 0.9):
        self._network, self._placement, self._config = network, network.placement, config
        self.max_tokens = config.micro_batch_tokens or network.pass_tokens
        self.optimizer = torch.optim.AdamW(
            network.trainable.values(), betas=(momentum, 0.99), weight_decay=0.0, fused=True
        )

    def update(
        self,
        rows: Sequence[Row],
        token_loss: TokenLoss,
        tokens: int,
        learning_rate: float,
        temperature: float = 1.0,
    ) -> Update:
        """One step on the sum of token losses over `tokens`. With no rows, nothing changes."""
        if not rows:
            return Update()
        update = self.backward(rows, token_loss, tokens, temperature)
        weights = self._network.trainable
        norm = self._placement.sum_gradients(weights)
        if norm.isfinite():
            torch.nn.utils.clip_grads_with_norm_(weights.values(), self._config.max_grad_norm, norm)
            update.grad_norm = norm.item()
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        else:
            update.loss, update.skipped = 0.0, True
        self.optimizer.zero_grad()
        return update

    def backward(
        self, rows: Sequence[Row], token_loss: TokenLoss, tokens: int, temperature: float = 1.0
    ) -> Update:
        """It leaves this rank's part of the gradient, and returns the totals over all ranks."""

        def attempt() -> tuple[float, int]:
            parts, computed = [], 0
            with closing(self._own_outputs(rows, temperature)) as batches:
                for batch_rows, outputs, count in batches:
                    part = token_loss(batch_rows, outputs).sum() / tokens
                    part.backward()
                    parts.append(part.detach())  # reading it now would wait for a GPU
                    computed += count
            return sum(part.item() for part in parts), computed

        loss, computed = self._within_memory(attempt, rows)
        losses, counts = zip(*self._placement.ranks.gather((loss, computed)), strict=True)
        return Update(sum(losses), computed_tokens=sum(counts))

    @torch.no_grad()
    def measure(self, rows: Sequence[Row], temperature: float = 1.0) -> list[list[float]]:
        """The network's outputs for each row, in the rows' order."""
        number_of = {id(row): number for number, row in enumerate(rows)}

        def attempt() -> dict[int, list[float]]:
            found: dict[int, list[float]] = {}
            for batch_rows, outputs, _ in self._own_outputs(rows, temperature):
                pieces = outputs.split([len(row.positions) for row in batch_rows])
                found |= {
                    number_of[id(r)]: p.tolist() for r, p in zip(batch_rows, pieces, strict=True)
                }
            return found

        found = ChainMap(*self._placement.ranks.gather(self._within_memory(attempt, rows)))
        return [found[number_of[id(row)]] for row in rows]

    def state(self) -> dict[str, Tensor]:
        names, state = list(self._network.trainable), self.optimizer.state_dict()["state"]
        return {
            f"{index}.{key}": self._placement.whole(names[index], tensor)
            for index in sorted(state)
            for key, tensor in sorted(state[index].items())
        }

    def load(self, path: Path) -> None:
        names = list(self._network.trainable)
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in load_tensors(path).items():
            index, key = name.split(".")
            state[int(index)][key] = self._placement.own_part(names[int(index)], tensor)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(state)})

    def _within_memory(self, attempt: Callable[[], _T], rows: Sequence[Row]) -> _T:
        """If memory runs out, it starts again with half the micro-batch, and keeps that size."""
        while True:
            try:
                return attempt()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Only out here is the traceback gone, and with it the failed pass's tensors.
            if torch.is_grad_enabled():
                self.optimizer.zero_grad()
            if self._placement.passes_in_step:
                raise UsageError(
                    f"memory ran out at micro_batch_tokens {self.max_tokens}. With fsdp one rank "
                    "cannot try again alone; resume with half of that, or gradient_checkpointing"
                )
            longest = max(len(row.ids) for row in rows)
            if self.max_tokens <= longest // 2:
                raise UsageError(
                    f"memory ran out on an episode of {longest} tokens, which cannot be divided; "
                    "resume with gradient_checkpointing, or start with fewer max_context_tokens"
                )
            self.max_tokens = min(self.max_tokens, sum(len(row.ids) for row in rows)) // 2
            _log.warning("Memory ran out, so micro_batch_tokens is now %d.", self.max_tokens)

    def _own_outputs(self, rows: Sequence[Row], temperature: float) -> Generator[Batch, None, None]:
        network, max_tokens = self._network, self.max_tokens
        for share in self._placement.own_rows(rows, network.engine, max_tokens):
            if share:
                yield from network.outputs(share, temperature, max_tokens)
                continue
            for _, outputs, _ in network.outputs([Row([0, 0], [1])], temperature, max_tokens):
                if outputs.requires_grad:  # a pass that adds nothing, to keep in step
                    (outputs.sum() * 0).backward()


class WeightAverage:
    """Step t counts about as t to the fourth, so the average leans on the last third of any run.

    It needs no horizon, and so a run that is given more steps equals one that had them at once.
    """

    def __init__(self, placement: Placement):
        self._placement, self._weights = placement, placement.trainable
        self._mean: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, step: int) -> None:
        """Take in the weights after `step`, counted from 1."""
        self._mean = self._mean or {name: w.clone() for name, w in self._weights.items()}
        for name, mean in self._mean.items():
            mean.lerp_(self._weights[name], (_POWER + 1) / (step + _POWER))

    @torch.no_grad()
    def apply(self) -> None:
        """Replace the weights by their average, if any step was added."""
        for name, mean in self._mean.items():
            self._weights[name].copy_(mean)

    def state(self) -> dict[str, Tensor]:
        return self._placement.all_whole(self._mean)

    def load(self, path: Path) -> None:
        self._mean = {name: torch.empty_like(w) for name, w in self._weights.items()}
        self._placement.load_into(self._mean, path)
