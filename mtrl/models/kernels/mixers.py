"""`Mixers` in Triton. Products are in the inputs' precision, and sums and states in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtrl.models.kernels.scan import (
    chunk_gradients,
    prepare_chunks,
    scan_chains,
    scan_chains_backward,
    state_places,
)
from mtrl.models.tree.chains import Chains
from mtrl.models.tree.mixers import Mixers, Scan

_CHANNELS, _KEYS, _CELLS = 1024, 64, 4096
# Products of 64 rows on four warps would take Hopper's wgmma, which Triton 3.6 compiles wrongly for
# some of these shapes (as in triton-lang/triton#11366). Hence short chunks, and two warps.
_CHUNK = 32
# Without `maxnreg`, a kernel that runs short of registers can be many times slower.
_SCANNING = {"num_warps": 2, "num_stages": 1, "maxnreg": 255}
_DIFFERENTIATING = _SCANNING | {"num_warps": 4, "num_stages": 2}


class TritonMixers(Mixers):
    def gathered(self, x: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        _along_taps(x, out := x.new_empty(taps.shape[1], x.shape[1]), taps, weight, backward=False)
        return out

    def scatter(self, of_x: Tensor, gradient: Tensor, taps: Tensor, weight: Tensor) -> None:
        _along_taps(of_x, gradient, taps, weight, backward=True)

    def scan(self, inputs: Scan, chains: Chains, before: Tensor) -> tuple[Tensor, Tensor]:
        if inputs.g.ndim > 2:
            raise NotImplementedError("its decay differs between keys")
        tensors = (tensor.contiguous() for tensor in inputs[:5])
        outputs: tuple[Tensor, Tensor] = _Scan.apply(*tensors, before, *inputs[5:], chains)
        return outputs

    def step(self, inputs: Scan, store: Tensor, slots: Tensor) -> Tensor:
        q, k, v, g, beta = (tensor.contiguous() for tensor in inputs[:5])
        sizes, out = _sizes(k, v), torch.empty_like(v)
        del sizes["CHUNK"]
        _step[*v.shape[:2], triton.cdiv(v.shape[2], sizes["BV"])](
            q, k, v, g, beta, store, *slots, out, inputs.scale, inputs.corrects, **sizes
        )
        return out


def _sizes(k: Tensor, v: Tensor) -> dict[str, int]:
    """float32 has no tensor cores, and there large chunks would only take long to compile."""
    width = max(16, triton.next_power_of_2(k.shape[2]))
    chunk = 16 if k.element_size() == 4 else _CHUNK
    shape = {"GROUPS": k.shape[1], "HEADS": v.shape[1], "K": k.shape[2], "V": v.shape[2]}
    return shape | {"CHUNK": chunk, "BK": width, "BV": max(16, min(32, _CELLS // width))}


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta, before, scale, corrects, chains = inputs
        sizes, heads = _sizes(k, v), v.shape[1]
        blocks = triton.cdiv(v.shape[2], sizes["BV"])
        plan = chains.by_chain(size := sizes["CHUNK"])
        each = len(plan.chunks), heads
        logs, scores = g.new_empty(*each, size), v.new_empty(*each, size, size)
        inverses = torch.empty_like(scores) if corrects else None
        prepared = plan.chunks, logs, scores, inverses
        prepare_chunks[each](q, k, g, beta, *prepared, **sizes)

        states, out = before.new_empty(plan.states, *before.shape[1:]), torch.empty_like(v)
        states[: len(before)] = before
        entering = u = None
        if any(ctx.needs_input_grad):
            entering, u = v.new_empty(len(logs), *before.shape[1:]), torch.empty_like(v)
        written = states, entering, u, out
        for level in plan.levels:
            scan_chains[len(level), heads, blocks](
                q, k, v, beta, *prepared, level, *written, scale, **sizes, **_SCANNING
            )
        ctx.save_for_backward(q, k, v, beta, entering, u, *prepared)
        ctx.plan, ctx.scale, ctx.starts = plan, scale, len(before)
        return out, states.index_select(0, plan.wanted)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, beta, entering, u, *prepared), plan = ctx.saved_tensors, ctx.plan
        sizes, heads = _sizes(k, v), v.shape[1]
        blocks = triton.cdiv(v.shape[2], sizes["BV"])
        of_states = beta.new_zeros(plan.states, *entering.shape[1:])
        of_states.index_copy_(0, plan.wanted, gradients[1])
        passed = torch.empty_like(entering), torch.empty_like(v), gradients[0].contiguous()
        for level in reversed(plan.levels):
            scan_chains_backward[len(level), heads, blocks](
                q, k, beta, *prepared, level, of_states, *passed, ctx.scale, **sizes, **_SCANNING
            )
        of_q, of_k = k.new_empty(2, *k.shape[:2], heads // k.shape[1], k.shape[2])
        of_rest = [torch.empty_like(tensor) for tensor in (v, beta, beta)]
        chunk_gradients[len(entering), heads](
            *(q, k, v, beta, *prepared[:2], entering, u, *passed, of_q, of_k, *of_rest, ctx.scale),
            CORRECTS=prepared[3] is not None,
            **sizes | {"BK": min(sizes["BK"], _KEYS)},
            **_DIFFERENTIATING,
        )
        of_q, of_k = (t.sum(2) if t.shape[2] > 1 else t.squeeze(2) for t in (of_q, of_k))
        return of_q, of_k, *of_rest, of_states[: ctx.starts].clone(), None, None, None


def _along_taps(x: Tensor, out: Tensor, taps: Tensor, weight: Tensor, backward: bool) -> None:
    _convolve[len(out), triton.cdiv(x.shape[1], _CHANNELS)](
        x, out, taps, weight, backward, *weight.shape, _CHANNELS
    )


@triton.jit
def _convolve(
    x, out, taps, weight,
    BACKWARD: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Going backward, x and `out` are their gradients."""
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = channels < CHANNELS, tl.zeros([BLOCK], tl.float32)
    if BACKWARD:
        total += tl.load(out + row * CHANNELS + channels, inside, 0.0)
    for tap in tl.static_range(WIDTH):
        places = x + tl.load(taps + tap * tl.num_programs(0) + row) * CHANNELS + channels
        factor = tl.load(weight + tap * CHANNELS + channels, inside, 0.0).to(tl.float32)
        if BACKWARD:
            tl.atomic_add(places, total * factor, inside, sem="relaxed")
        else:
            total += tl.load(places, inside, 0.0) * factor
    if not BACKWARD:
        tl.store(out + row * CHANNELS + channels, total, inside)


@triton.jit(do_not_specialize_on_alignment=["before", "after"])
def _step(
    q, k, v, g, beta, store, before, after, out, scale, CORRECTS: tl.constexpr,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    node, head, start = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BV
    own, keys, values = node * HEADS + head, tl.arange(0, BK), start + tl.arange(0, BV)
    cells, is_cell = state_places(0, start, K, V, BK, BV)
    state = tl.load(store + (tl.load(before + node) * HEADS + head) * (K * V) + cells, is_cell, 0.0)
    state *= tl.exp(tl.load(g + own))
    of_the_group = (node * GROUPS + head // (HEADS // GROUPS)) * K + keys
    query = tl.load(q + of_the_group, keys < K, 0.0).to(tl.float32)
    key = tl.load(k + of_the_group, keys < K, 0.0).to(tl.float32)
    written = tl.load(v + own * V + values, values < V, 0.0).to(tl.float32)
    if CORRECTS:
        written -= tl.sum(key[:, None] * state, 0)
    state += key[:, None] * (written * tl.load(beta + own))[None, :]
    tl.store(store + (tl.load(after + node) * HEADS + head) * (K * V) + cells, state, is_cell)
    tl.store(out + own * V + values, tl.sum(query[:, None] * state, 0) * scale, values < V)
