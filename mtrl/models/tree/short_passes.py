"""Short training passes as CUDA graphs, one forward and one backward.

A default step takes many updates of a few episodes each. A GPU would finish such a pass several
times sooner than the host can launch its kernels.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.func import functional_call
from torch.nn.functional import pad

from mtrl.models.tree.attention import TreePass
from mtrl.models.tree.chains import PaddedChains
from mtrl.models.tree.graphs import Capture
from mtrl.models.tree.mixers import AlongChains
from mtrl.models.tree.nodes import Span
from mtrl.models.tree.recurrence import recurrent_layers
from mtrl.models.tree.sparse_attention import SparseAttention

_LEAST_TOKENS = 256
_SHARE_OF_A_PASS = 1 / 4  # from about there, the GPU is the slower of the two


class ShortPasses:
    """For a model under a LoRA. A pass is padded to a power of two."""

    def __init__(self, model: Any, new_capture: Callable[[], Capture]):
        self._body, self._new_capture = model.base_model, new_capture
        self._is_recurrent = bool(recurrent_layers(model))
        self._places = {
            f"{path}.{name}": (module, name)
            for path, module in self._body.named_modules()
            for name, _ in module.named_parameters(recurse=False)
        }
        self._awaiting_backward, self._max_tokens = WeakSet[Any](), 0
        self.release()

    def release(self) -> None:
        """Give up the graphs, and so their memory."""
        self._graphs: dict[object, _Graphs] = {}
        self._seen, self._capture = Counter[object](), self._new_capture()

    def keep_within(self, max_tokens: int) -> None:
        """That is the limit of any pass. It falls when memory has run out."""
        if max_tokens < self._max_tokens:
            self.release()
        self._max_tokens = max_tokens

    def hidden(self, spans: Sequence[Span], inputs: Tensor) -> Tensor | None:
        """The final states of a whole tree, from its tokens and depths. None if no graph serves."""
        nodes = inputs.shape[1]
        size = max(_LEAST_TOKENS, 1 << (nodes - 1).bit_length())
        # All graphs share their memory, so one pass must have gone backward before the next.
        if size > _SHARE_OF_A_PASS * self._max_tokens or self._awaiting_backward:
            return None
        weights = {path: module._parameters[name] for path, (module, name) in self._places.items()}
        # A graph holds addresses. A critic has other weights, and frozen ones may be replaced.
        key = size, *(weight.data_ptr() for weight in weights.values())
        self._seen[key] += 1
        if self._seen[key] == 1:  # a plain pass compiles the kernels
            return None
        spans = [*spans, Span(np.arange(nodes, size), 0)] if size > nodes else spans
        chains = PaddedChains(spans, inputs.device) if self._is_recurrent else None
        if chains and not chains.fits:
            return None
        tree = _Tree(pad(inputs, (0, size - nodes)), spans, chains)
        learned = {path: weight for path, weight in weights.items() if weight.requires_grad}
        if not (graphs := self._graphs.get(key)):
            graphs = self._graphs[key] = _Graphs(self._body, learned, tree, self._capture)
        graphs.load(tree)
        hidden: Tensor = _Replay.apply(graphs, self._awaiting_backward, *learned.values())
        return hidden


class _Tree(NamedTuple):
    inputs: Tensor
    spans: Sequence[Span]
    chains: PaddedChains | None


class _Graphs:
    def __init__(self, body: Any, weights: dict[str, Tensor], tree: _Tree, capture: Capture):
        # The weights themselves may be tied to another stream, by an earlier pass's graph.
        leaves = {path: weight.detach().requires_grad_() for path, weight in weights.items()}
        attention = SparseAttention(tree.spans, tree.inputs.device, reloads=True)
        self._tree, self._attention, hidden = tree, attention, list[Tensor]()

        def with_the_leaves(**keywords: Any) -> Any:
            return functional_call(body, leaves, (), keywords, tie_weights=False)

        def run() -> Tensor:
            tree_pass = TreePass(attention)
            tree_pass.recurrence = AlongChains(tree.chains) if tree.chains else None
            return tree_pass.run(with_the_leaves, *tree.inputs)

        with torch.no_grad():  # the tree's lists must be on the device before a capture
            self.of_hidden = of_hidden = torch.zeros_like(run())
        torch.clear_autocast_cache()

        @torch.enable_grad()
        def forward() -> Tensor:
            hidden.append(run())
            return hidden[0].detach()

        def backward() -> Tensor:
            with torch.autocast(of_hidden.device.type, enabled=False):
                parts = torch.autograd.grad(hidden.pop(), list(leaves.values()), of_hidden)
                return torch.cat([part.flatten() for part in parts])

        self.forward, self.backward = capture(forward), capture(backward)

    def load(self, tree: _Tree) -> None:
        self._tree.inputs.copy_(tree.inputs)
        self._attention.reload(tree.spans)
        if self._tree.chains and tree.chains:
            self._tree.chains.reload(tree.chains)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, awaiting: WeakSet[Any], *weights: Tensor) -> Tensor:
        ctx.graphs, ctx.awaiting, ctx.shapes = graphs, awaiting, [w.shape for w in weights]
        awaiting.add(ctx)
        return graphs.forward().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if ctx not in ctx.awaiting:
            raise RuntimeError("a pass that ran as a CUDA graph can go backward only once")
        ctx.awaiting.remove(ctx)
        ctx.graphs.of_hidden.copy_(gradients[0])
        parts = ctx.graphs.backward().clone().split([shape.numel() for shape in ctx.shapes])
        return None, None, *map(Tensor.view, parts, ctx.shapes)
