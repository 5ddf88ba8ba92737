"""Optimiser steps on a policy, for any per-token loss."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mtrl.config import TrainConfig
from mtrl.models.policy import Policy, load_tensors, save_tensors
from mtrl.types import Row

TokenLoss = Callable[[list[Row], Tensor], Tensor]
"""Rows and their trained tokens' log-probs, to a loss for each of those tokens."""


@dataclass
class Update:
    loss: float = 0.0
    grad_norm: float = 0.0
    computed_tokens: int = 0
    skipped: bool = False
    """The gradient was not finite, and the weights were left alone."""


class Learner:
    def __init__(self, policy: Policy, config: TrainConfig, momentum: float = 0.9):
        self._policy, self._config = policy, config
        self._optimizer = torch.optim.AdamW(
            policy.trainable.values(), betas=(momentum, 0.99), weight_decay=0.0, fused=True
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
        weights = self._policy.trainable.values()
        norm = torch.nn.utils.clip_grad_norm_(weights, self._config.max_grad_norm)
        if norm.isfinite():
            update.grad_norm = norm.item()
            self._optimizer.param_groups[0]["lr"] = learning_rate
            self._optimizer.step()
        else:
            update.loss, update.skipped = 0.0, True
        self._optimizer.zero_grad()
        return update

    def backward(
        self, rows: Sequence[Row], token_loss: TokenLoss, tokens: int, temperature: float = 1.0
    ) -> Update:
        update = Update()
        batches = self._policy.engine.score(rows, temperature, self._config.micro_batch_tokens)
        while True:
            with self._policy.autocast():  # the forward pass only
                batch = next(batches, None)
            if batch is None:
                return update
            batch_rows, logprobs, computed = batch
            loss = token_loss(batch_rows, logprobs).sum() / tokens
            loss.backward()
            update.loss += loss.item()
            update.computed_tokens += computed

    def forget(self) -> None:
        """Free the optimiser's state."""
        self._optimizer.state.clear()

    def save(self, path: Path) -> None:
        state = self._optimizer.state_dict()["state"]
        save_tensors({f"{i}.{key}": t for i in state for key, t in state[i].items()}, path)

    def load(self, path: Path) -> None:
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in load_tensors(path).items():
            index, key = name.split(".")
            state[int(index)][key] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": dict(state)})
