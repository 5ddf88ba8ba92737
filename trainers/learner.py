"""Optimiser steps on a policy or a critic, for any per-token loss."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mtrl.config import TrainConfig
from mtrl.models.engine import Engine, Outputs
from mtrl.models.placement import Placement
from mtrl.models.tensor_files import load_tensors
from mtrl.types import Row

TokenLoss = Callable[[list[Any], Tensor], Tensor]
"""Rows and the network's output for their trained tokens, to a loss for each of those tokens."""


class Network(Protocol):
    trainable: dict[str, nn.Parameter]
    engine: Engine
    placement: Placement

    def outputs(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs: ...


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
        loss, computed = 0.0, 0
        for batch_rows, outputs, count in self._own_outputs(rows, temperature):
            own = token_loss(batch_rows, outputs).sum() / tokens
            own.backward()
            loss, computed = loss + own.item(), computed + count
        losses, counts = zip(*self._placement.ranks.gather((loss, computed)), strict=True)
        return Update(sum(losses), computed_tokens=sum(counts))

    @torch.no_grad()
    def measure(self, rows: Sequence[Row], temperature: float = 1.0) -> list[list[float]]:
        """The network's outputs for each row, in the rows' order."""
        number_of = {id(row): number for number, row in enumerate(rows)}
        own: dict[int, list[float]] = {}
        for batch_rows, outputs, _ in self._own_outputs(rows, temperature):
            pieces = outputs.split([len(row.positions) for row in batch_rows])
            own |= {number_of[id(r)]: p.tolist() for r, p in zip(batch_rows, pieces, strict=True)}
        found = ChainMap(*self._placement.ranks.gather(own))
        return [found[number_of[id(row)]] for row in rows]

    def forget(self) -> None:
        """Free the optimiser's state."""
        self.optimizer.state.clear()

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

    def _own_outputs(self, rows: Sequence[Row], temperature: float) -> Outputs:
        network, max_tokens = self._network, self._config.micro_batch_tokens
        for own in self._placement.own_rows(rows, network.engine, max_tokens):
            if own:
                yield from network.outputs(own, temperature, max_tokens)
                continue
            for _, outputs, _ in network.outputs([Row([0, 0], [1])], temperature, max_tokens):
                if outputs.requires_grad:  # a pass that adds nothing, to keep in step
                    (outputs.sum() * 0).backward()
