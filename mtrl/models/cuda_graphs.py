"""Replaying a decoding pass as a CUDA graph, which spares the host a thousand launches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mtrl.models.attention import upload
from mtrl.models.tree import Ints

BUCKETS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
"""A pass is padded to one of these numbers of tokens. A longer one keeps a GPU busy as it is."""
Replay = Callable[[], Tensor]
Capture = Callable[[Callable[[], Tensor]], Replay]


def bucket_of(tokens: int) -> int | None:
    return next((size for size in BUCKETS if size >= tokens), None)


class CudaCapture:
    """Its graphs share their memory, so an output is good only until the next replay of any."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], Tensor]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # Tools' threads may use the GPU meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@dataclass
class _Graph:
    inputs: Tensor
    replay: Replay | None = None


class Graphs:
    """One graph for each shape of input. They hold the addresses of all that the pass reads."""

    def __init__(self, capture: Capture, device: torch.device):
        self._capture, self._device = capture, device
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    def run(self, forward: Callable[[Tensor], Tensor], inputs: Ints) -> Tensor:
        """A shape's first pass runs plainly, which compiles its kernels. The second is captured."""
        if (graph := self._graphs.get(inputs.shape)) is None:
            graph = self._graphs[inputs.shape] = _Graph(upload(inputs, self._device))
            return forward(graph.inputs)
        graph.inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
        graph.replay = graph.replay or self._capture(lambda: forward(graph.inputs))
        return graph.replay()
