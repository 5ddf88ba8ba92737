"""Optimiser steps on a policy or a critic, for any per-token loss."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mtrl.config import TrainConfig
from mtrl.models.tensor_files import load_tensors, save_tensors
from mtrl.types import Row

TokenLoss = Callable[[list[Any], Tensor], Tensor]
"""Rows and the network's output for their trained tokens, to a loss for each of those tokens."""


class Network(Protocol):
    trainable: dict[str, nn.Parameter]

    def outputs(
        self, rows: Sequence[Row], temperature: float, max_tokens: int
    ) -> Iterator[tuple[list[Row], Tensor, int]]: ...


@dataclass
class Update:
    loss: float = 0.0
    grad_norm: float = 0.0
    computed_tokens: int = 0
    skipped: bool = False
    """The gradient was not finite, and the weights were left alone."""


class Learner:
    def __init__(self, network: Network, config: TrainConfig, momentum: float = 0.9):
        self._network, self._config = network, config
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
        weights = self._network.trainable.values()
        norm = torch.nn.utils.clip_grad_norm_(weights, self._config.max_grad_norm)
        if norm.isfinite():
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
        update = Update()
        batches = self._network.outputs(rows, temperature, self._config.micro_batch_tokens)
        for batch_rows, outputs, computed in batches:
            loss = token_loss(batch_rows, outputs).sum() / tokens
            loss.backward()
            update.loss += loss.item()
            update.computed_tokens += computed
        return update

    @torch.no_grad()
    def measure(self, rows: Sequence[Row], temperature: float = 1.0) -> list[list[float]]:
        """The network's outputs for each row, in the rows' order."""
        found: dict[int, list[float]] = {}
        batches = self._network.outputs(rows, temperature, self._config.micro_batch_tokens)
        for batch_rows, outputs, _ in batches:
            pieces = outputs.split([len(row.positions) for row in batch_rows])
            found |= {id(row): own.tolist() for row, own in zip(batch_rows, pieces, strict=True)}
        return [found[id(row)] for row in rows]

    def forget(self) -> None:
        """Free the optimiser's state."""
        self.optimizer.state.clear()

    def save(self, path: Path) -> None:
        state = self.optimizer.state_dict()["state"]
        save_tensors({f"{i}.{key}": t for i in state for key, t in state[i].items()}, path)

    def load(self, path: Path) -> None:
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in load_tensors(path).items():
            index, key = name.split(".")
            state[int(index)][key] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(state)})
