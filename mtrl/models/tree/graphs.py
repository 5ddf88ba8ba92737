"""CUDA graphs, and those of decoding, whose kernels take less time to run than to launch."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mtrl.models.engine import upload
from mtrl.models.tree.nodes import Ints

BUCKETS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
"""A pass is padded to one of these numbers of tokens. A longer one keeps a GPU busy as it is."""
Replay = Callable[[], Tensor]
Capture = Callable[[Callable[[], Tensor]], Replay]
_MEMORY_FOR_A_CAPTURE = 0.2  # of the GPU's
_NEARLY_FREE_TOKENS = 128  # up to here, a pass takes as long as reading the weights
_PASSES_WORTH_A_GRAPH = 30


class CudaCapture:
    """Its graphs share their memory, so an output is good only until the next replay of any."""

    held_bytes: ClassVar[WeakKeyDictionary["CudaCapture", int]] = WeakKeyDictionary()
    """What each has reserved, which nothing else can use."""

    def __init__(self) -> None:
        # cuBLAS keeps a workspace for each stream, which goes with the graphs that first used it.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, run: Callable[[], Tensor]) -> Replay:
        # torch.cuda.graph always empties the cache, and every update would have to fill it again.
        free, total = torch.cuda.mem_get_info()
        if free < _MEMORY_FOR_A_CAPTURE * total:
            torch.cuda.empty_cache()
        graph, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
        with torch.cuda.stream(self._stream):
            # Tools' threads may use the GPU meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = run()
            finally:
                graph.capture_end()
        self._keeper_of_the_pool = graph  # for the next batch's graphs
        grown = torch.cuda.memory_reserved() - reserved
        self.held_bytes[self] = self.held_bytes.get(self, 0) + grown

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@dataclass
class _Graph:
    inputs: Tensor
    replay: Replay | None = None


class Graphs:
    """One graph for each number of tokens. They hold the addresses of all that the pass reads."""

    def __init__(self, capture: Capture, device: torch.device):
        self._capture, self._device = capture, device
        self._graphs: dict[int, _Graph] = {}
        self._wishes = Counter[int]()

    def size_for(self, tokens: int) -> int | None:
        """A new graph costs as much as many passes, so at first a somewhat larger one serves."""
        if (own := next((size for size in BUCKETS if size >= tokens), None)) is None:
            return None
        self._wishes[own] += 1
        most = (
            own if self._wishes[own] > _PASSES_WORTH_A_GRAPH else max(2 * own, _NEARLY_FREE_TOKENS)
        )
        return min((size for size in self._graphs if own <= size <= most), default=own)

    def run(self, forward: Callable[[Tensor], Tensor], inputs: Ints) -> Tensor:
        """A size's first pass runs plainly, which compiles its kernels. The second is captured."""
        if (graph := self._graphs.get(size := inputs.shape[1])) is None:
            graph = self._graphs[size] = _Graph(upload(inputs, self._device))
            return forward(graph.inputs)
        graph.inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
        graph.replay = graph.replay or self._capture(lambda: forward(graph.inputs))
        return graph.replay()
