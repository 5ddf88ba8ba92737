"""The arithmetic that a batch needs, and the rates at which this machine computes and reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from mtrl.models.packing import packed_weight_of
from mtrl.models.products import is_plain_linear, product
from mtrl.models.tree.attention import head_sizes
from mtrl.models.tree.nodes import PrefixTree
from mtrl.rows import Row

_Multiply = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Work:
    """What rows need if each distinct prefix is computed once."""

    tokens: int
    pairs: int
    """Of a token and one that it attends to."""
    logits: int

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Work":
        tree = PrefixTree()
        spans = [tree.insert(row.ids[:-1]) for row in rows]
        pairs = sum(int((span.depths + 1).sum()) for span in spans)
        both = zip(rows, spans, strict=True)
        predicting = {int(span.path[at - 1]) for row, span in both for at in row.positions}
        return cls(len(tree), pairs, len(predicting))

    def flops(self, model: Any, backward: bool) -> float:
        """Matrix multiplies only. Backward, each is repeated for every input that learns."""
        config, head = model.config, model.get_output_embeddings()

        def linear(layer: nn.Module) -> int:
            weight: Any = layer.weight
            return int(2 * weight.numel() * (1 + backward * (1 + weight.requires_grad)))

        body = sum(linear(m) for m in model.modules() if is_plain_linear(m) and m is not head)
        heads, _, dim = head_sizes(config)
        attention = 4 * heads * dim * config.num_hidden_layers * (1 + 2 * backward)
        return float(self.tokens * body + self.pairs * attention + self.logits * linear(head))


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return perf_counter()


def matmul_rate(device: torch.device, bf16: bool, for_seconds: float = 3) -> float:
    """FLOP/s, kept up for that long on large square matrices.

    A CPU has two libraries for that, and on a Zen 5 one is twice as fast. The faster one counts.
    """
    side = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    kernels: list[_Multiply] = [torch.mm, product] if device.type == "cpu" else [torch.mm]

    def rate_of(multiply: _Multiply) -> float:
        multiply(matrix, matrix)
        started, count = clock(device), 0
        while (seconds := clock(device) - started) < for_seconds / len(kernels):
            multiply(matrix, matrix)
            count += 1
        return float(2 * side**3 * count / seconds)

    return max(map(rate_of, kernels))


@torch.no_grad()
def seconds_to_read(model: Any) -> float:
    """For the weights of its linear layers, which no decoding pass can do without."""
    layers = filter(is_plain_linear, model.modules())
    size = sum(layer.weight.nbytes // (2 if packed_weight_of(layer) else 1) for layer in layers)
    # As one tensor, or the calls would cost a small model more than its bytes do.
    words = torch.ones(size // 4, device=model.device)
    times = []
    for _ in range(5):
        started = clock(model.device)
        words.sum()
        times.append(clock(model.device) - started)
    return min(times)
