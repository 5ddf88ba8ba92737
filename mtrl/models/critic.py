"""A value model: a copy of the policy's trainable weights, and a linear head."""

from collections.abc import Sequence

import torch
from torch import nn

from mtrl.models.engine import Outputs
from mtrl.models.policy import Policy
from mtrl.types import Row

_HEAD, _BIAS = "value_head.weight", "value_head.bias"


class Critic:
    """It starts as the policy is now, and shares with it only the weights that are frozen."""

    def __init__(self, policy: Policy):
        self._policy, self.engine, self.placement = policy, policy.engine, policy.placement
        width = policy.model.get_output_embeddings().weight.shape[1]
        self.trainable = policy.copy_of_trainable() | {
            _HEAD: nn.Parameter(torch.zeros(width, device=policy.device)),
            _BIAS: nn.Parameter(torch.zeros(1, device=policy.device)),
        }

    def outputs(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs:
        """The value before each trained token."""
        batches = self._policy.autocasting(self.engine.states(rows, max_tokens))
        with self.placement.wearing(self.trainable):
            for batch_rows, states, computed in batches:
                values = states.float() @ self.trainable[_HEAD] + self.trainable[_BIAS]
                yield batch_rows, values, computed
