"""How recurrent layers mix the tokens of a tree, in plain torch: a convolution, and a scan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mtrl.models.tree.chains import Chains

_LEAST_LOG_DECAY = -40.0  # beyond it lie denormal numbers, with which a CPU is slow


class Scan(NamedTuple):
    """The gated delta rule, or without its correction Mamba 2. A head's state S is [keys, values].

    At each token, S decays by exp(g), and gains k' u, where u = beta (v - k S) if it `corrects`,
    and else u = beta v. The output is `scale` q S.
    """

    q: Tensor
    """[nodes, groups of heads, keys], as is k."""
    k: Tensor
    v: Tensor
    """[nodes, heads, values]"""
    g: Tensor
    """[nodes, heads] in float32, as is beta. In Kimi's variant, g has one for each key."""
    beta: Tensor
    scale: float
    corrects: bool

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.v.shape[1], self.k.shape[2], self.v.shape[2]


class Mixers:
    """For any device. They compute in float32."""

    def gathered(self, x: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        """The sum of `weight[n] * x[taps[n]]`."""
        total = x.index_select(0, taps[0]).float().mul_(weight[0])
        for rows, factor in zip(taps[1:], weight[1:], strict=True):
            total.addcmul_(x.index_select(0, rows), factor)
        return total.to(x.dtype)

    def scatter(self, of_x: Tensor, gradient: Tensor, taps: Tensor, weight: Tensor) -> None:
        """Add x's gradient in `gathered` to `of_x`."""
        for rows, factor in zip(taps, weight.float(), strict=True):
            of_x.index_add_(0, rows, gradient * factor)

    def scan(self, inputs: Scan, chains: Chains, before: Tensor) -> tuple[Tensor, Tensor]:
        """From the states of the chains' `starts`, to the outputs and the states of the `ends`.

        Within a chunk, each u depends on those before it. That is a triangular system, which does
        not involve the state, and so is solved for all chunks at once.
        """
        plan, groups = chains.by_chunk, inputs.k.shape[1]

        def in_chunks(by_node: Tensor) -> Tensor:
            """[chunks, groups, heads in a group, rows, features]"""
            picked = by_node.index_select(0, plan.rows.flatten()).float()
            by_head = picked.view(*plan.rows.shape, groups, by_node.shape[1] // groups, -1)
            return by_head.movedim(1, 3).contiguous()

        q, k, v = map(in_chunks, inputs[:3])
        g, beta = (in_chunks(gate) * plan.is_real[:, None, None, :, None] for gate in inputs[3:5])
        logs = g.cumsum(3)
        since_start, until_end = _decay(logs), _decay(logs[..., -1:, :] - logs)
        between = _decay(logs.unsqueeze(4) - logs.unsqueeze(3))

        def with_earlier_keys(rows: Tensor) -> Tensor:
            if between.shape[5] == 1:
                return ((rows @ k.mT) * between.squeeze(5)).tril()
            return (rows.unsqueeze(4) * k.unsqueeze(3) * between).sum(5).tril()

        scores, writes = with_earlier_keys(q), beta
        if inputs.corrects:
            overlaps, betas = with_earlier_keys(k) * beta, beta.squeeze(4).diag_embed()
            writes = torch.linalg.solve_triangular(overlaps, betas, upper=False, unitriangular=True)

        states, outputs, after = before.unflatten(1, (groups, -1)), [], []
        widths = [len(sources) for sources in plan.sources]
        parts = (t.split(widths) for t in (q, k, v, scores, writes, since_start, until_end))
        for sources, wanted, *level in zip(plan.sources, plan.wanted, *parts, strict=True):
            q, k, v, scores, writes, since_start, until_end = level
            states = states.index_select(0, sources)
            u = writes @ (v - (k * since_start) @ states) if inputs.corrects else writes * v
            outputs.append((scores @ u).add_((q * since_start) @ states))
            states = ((k * until_end).mT @ u).addcmul_(states, since_start[..., -1:, :].mT)
            after += [states.index_select(0, wanted).flatten(1, 2)] if len(wanted) else []
        by_row = torch.cat([output.movedim(3, 1) for output in outputs]).flatten(0, 1)
        output = by_row.index_select(0, plan.places).flatten(1, 2) * inputs.scale
        return output.to(inputs.v.dtype), torch.cat(after or [before]).index_select(0, plan.order)

    def step(self, inputs: Scan, store: Tensor, slots: Tensor) -> Tensor:
        """Each node goes on from the state `store[slots[0]]`, and leaves `store[slots[1]]`."""
        groups = inputs.k.shape[1]
        q, k, v, g, beta = (
            t.float().reshape(len(t), groups, t.shape[1] // groups, 1, -1) for t in inputs[:5]
        )
        states = store.index_select(0, slots[0]).unflatten(1, (groups, -1)).mul_(g.exp().mT)
        read, recalled = (torch.cat([q, k], 3) @ states).chunk(2, 3)
        u = beta * (v - recalled if inputs.corrects else v)
        store.index_copy_(0, slots[1], states.addcmul_(k.mT, u).flatten(1, 2))
        output: Tensor = read.addcmul(u, (q * k).sum(4, keepdim=True)).mul_(inputs.scale)
        return output.view(inputs.v.shape).to(inputs.v.dtype)


def _decay(logs: Tensor) -> Tensor:
    return logs.clamp(_LEAST_LOG_DECAY, 0).exp()


class AlongChains:
    """A `Recurrence` for any pass. Its states are tensors of the graph, so gradients pass by them.

    `before` gives an owner's states at the `starts`, or None for zeros. `keep` takes the `ends`'.
    """

    def __init__(
        self,
        chains: Chains,
        before: Callable[[nn.Module], Tensor | None] = lambda _: None,
        keep: Callable[[nn.Module, Tensor], object] = lambda *_: None,
    ):
        self._chains, self._before, self._keep = chains, before, keep

    def convolve(self, owner: nn.Module, mixers: Mixers, x: Tensor, weight: Tensor) -> Tensor:
        taps, remembered = self._chains.taps(len(weight))
        if (before := self._before(owner)) is None:
            before = x.new_zeros(len(self._chains.starts), len(weight) - 1, x.shape[1])
        x = torch.cat([before.flatten(0, 1), x])
        if self._chains.ends:
            self._keep(owner, x[remembered])
        mixed: Tensor = _Convolution.apply(x, weight.contiguous(), taps, mixers)
        return mixed

    def scan(self, owner: nn.Module, mixers: Mixers, inputs: Scan) -> Tensor:
        if (before := self._before(owner)) is None:
            before = inputs.g.new_zeros(len(self._chains.starts), *inputs.state_shape)
        outputs, after = mixers.scan(inputs, self._chains, before)
        if self._chains.ends:
            self._keep(owner, after)
        return outputs


class _Convolution(torch.autograd.Function):
    """Backward needs x only if the weight learns."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, taps: Tensor, mixers: Mixers) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, taps)
        ctx.mixers, ctx.shape = mixers, x.shape
        return mixers.gathered(x, taps, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, taps), gradient = ctx.saved_tensors, gradients[0].contiguous()
        of_x, of_weight = gradient.new_zeros(ctx.shape, dtype=torch.float32), None
        ctx.mixers.scatter(of_x, gradient, taps, weight)
        if x is not None:
            of_weight = torch.stack([(x[rows].float() * gradient).sum(0) for rows in taps])
        return of_x, of_weight, None, None
