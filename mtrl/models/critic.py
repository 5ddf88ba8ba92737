"""A value model: a copy of the policy's trainable weights, and a linear head."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mtrl.models.policy import Policy, each_within
from mtrl.types import Row

_HEAD, _BIAS = "value_head.weight", "value_head.bias"


class Critic:
    """It starts as the policy is now, and shares with it only the weights that are frozen."""

    def __init__(self, policy: Policy):
        self._policy = policy
        width = policy.model.get_output_embeddings().weight.shape[1]
        self.trainable = policy.copy_of_trainable() | {
            _HEAD: nn.Parameter(torch.zeros(width, device=policy.device)),
            _BIAS: nn.Parameter(torch.zeros(1, device=policy.device)),
        }

    def outputs(
        self, rows: Sequence[Row], temperature: float, max_tokens: int
    ) -> Iterator[tuple[list[Row], Tensor, int]]:
        """Micro-batches: their rows, the value before each trained token, and tokens computed."""
        policy = self._policy
        batches = each_within(policy.autocast, policy.engine.states(rows, max_tokens))
        as_critic = partial(policy.wearing, self.trainable)
        for batch_rows, states, computed in each_within(as_critic, batches):
            values = states.float() @ self.trainable[_HEAD] + self.trainable[_BIAS]
            yield batch_rows, values, computed
