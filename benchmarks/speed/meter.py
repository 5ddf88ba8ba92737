"""What is measured of one step, in the same way on both sides."""

from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.speed.work import Work, clock, matmul_rate, seconds_to_read
from mtrl.models.memory import peak_mb
from mtrl.rows import Row, row_of
from mtrl.types import Episode


def steps_on(device: torch.device) -> int:
    """The last is the one that counts. A GPU spends its first on compiling and allocating."""
    return 1 if device.type == "cpu" else 2


class Meter:
    """Make it once the model is loaded; call `start`, `sampled` and `stop` as the step goes."""

    def __init__(self, model: Any, bf16: bool):
        self._model, self._bf16 = model, bf16
        self._times: list[float] = []
        # Neither side is charged for paging in the weights and starting the thread pool.
        with torch.no_grad():
            model(torch.arange(8, device=model.device)[None])
        model.get_input_embeddings().register_forward_pre_hook(self._count)

    def start(self) -> None:
        self._memory_before = peak_mb(self._model.device)
        self._tokens, self._passes = [0, 0], [0, 0]
        self._times = [clock(self._model.device)]

    def sampled(self) -> None:
        self._times.append(clock(self._model.device))

    def stop(self) -> None:
        self._times.append(clock(self._model.device))

    def report(self, episodes: Sequence[Episode], trained: Sequence[Row] | None) -> dict[str, Any]:
        """`trained` are the rows that the update needed; None for all of them."""
        model, (started, sampled, stopped) = self._model, self._times
        rows = [row_of(turns) for episode in episodes for turns in episode.contexts()]
        played, learned = Work.of(rows), Work.of(rows if trained is None else trained)
        return {
            "episodes": len(episodes),
            "turns": sum(len(episode.turns) for episode in episodes),
            "sampled_tokens": sum(episode.sampled_tokens for episode in episodes),
            "tokens": sum(len(row.ids) - 1 for row in rows),
            "distinct_tokens": played.tokens,
            "needed_in_update": learned.tokens,
            "rollout_seconds": sampled - started,
            "update_seconds": stopped - sampled,
            "rollout_model_tokens": self._tokens[0],
            "update_model_tokens": self._tokens[1],
            "rollout_flops": played.flops(model, backward=False),
            "update_flops": learned.flops(model, backward=True),
            "memory_before_mb": self._memory_before,
            "peak_memory_mb": peak_mb(model.device),
            "rollout_passes": self._passes[0],
            "seconds_to_read": seconds_to_read(model),
            "matmul_rate": matmul_rate(model.device, self._bf16),
        }

    def _count(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if len(self._times) in (1, 2):
            self._tokens[len(self._times) - 1] += inputs[0].numel()
            self._passes[len(self._times) - 1] += 1
