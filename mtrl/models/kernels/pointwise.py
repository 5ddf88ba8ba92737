"""`Pointwise` with one kernel for each operation, which computes in float32 and rounds once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtrl.models.pointwise import Pointwise

_COLUMNS = 1024


class TritonPointwise(Pointwise):
    def residual(self, x: Tensor) -> Tensor:
        return x.float()  # in bf16, every layer would round all that came before it

    def normalised(self, norm: Any, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        return _Norm.apply(x.contiguous(), norm.weight, norm.variance_epsilon, dtype), None

    def gated(self, gate: Tensor, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        _gate[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
            gate, x, out, None, None, gate.stride(0), x.stride(0), x.shape[1], _COLUMNS
        )
        return out

    def gated_backward(self, of_h: Tensor, gate: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        h, of_gate = x.new_empty(x.shape), x.new_empty(x.shape)
        _gate[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
            gate, x, h, of_h, of_gate, gate.stride(0), x.stride(0), x.shape[1], _COLUMNS
        )
        return h, of_gate, of_h

    def rotated(self, q: Tensor, k: Tensor, cos: Tensor, signed_sin: Tensor) -> tuple[Tensor, ...]:
        rotated: tuple[Tensor, ...] = _Rotation.apply(q, k, cos, signed_sin)
        return rotated


class _Norm(torch.autograd.Function):
    """Its weight is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sizes = epsilon, x.shape[1], triton.next_power_of_2(x.shape[1])
        _norm[(len(x),)](x, weight, out := torch.empty_like(x, dtype=dtype), None, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x = torch.empty_like(x)
        _norm[(len(x),)](x, weight, of_x, gradients[0].contiguous(), *ctx.sizes)
        return of_x, None, None, None


class _Rotation(torch.autograd.Function):
    """Backward is the rotation the other way."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _turned(q, k, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (of_q, of_k), (cos, sin) = gradients, ctx.saved_tensors
        return *_turned(of_q.contiguous(), of_k.contiguous(), cos, sin, -1.0), None, None


def _turned(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, way: float) -> tuple[Tensor, ...]:
    (nodes, heads, dim), kv_heads = q.shape, k.shape[1]
    turned = q.new_empty(q.shape), k.new_empty(k.shape)
    sizes = heads, kv_heads, dim, triton.next_power_of_2(heads * dim)
    _rotate[(nodes,)](q, k, *turned, cos, sin, way, q.stride(0), k.stride(0), *sizes)
    return turned


@triton.jit
def _norm(x, weight, out, of_out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """It writes the norm of a row or, given that norm's gradient, the row's."""
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    r = tl.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon)
    unit = row * r
    if of_out is None:
        result = unit * gain
    else:
        of_unit = tl.load(of_out + places, inside, 0.0).to(tl.float32) * gain
        result = (of_unit - unit * (tl.sum(of_unit * unit, 0) / WIDTH)) * r
    tl.store(out + places, result, inside)


@triton.jit
def _gate(
    gate, x, h, of_h, of_gate, gate_stride, x_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """h = silu(gate) x. Given `of_h`, it also writes `of_gate`, and x's gradient over `of_h`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row * WIDTH + columns, columns < WIDTH
    before = tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    passed = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    opening = tl.sigmoid(before)
    tl.store(h + places, before * opening * passed, inside)
    if of_h is not None:
        gradient = tl.load(of_h + places, inside, 0.0).to(tl.float32)
        slope = opening * (1 + before * (1 - opening))
        tl.store(of_gate + places, gradient * passed * slope, inside)
        tl.store(of_h + places, gradient * before * opening, inside)


@triton.jit
def _rotate(
    q, k, new_q, new_k, cos, sin, way, q_stride, k_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    node, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    dims = columns % DIM
    partners = columns // DIM * DIM + (columns + DIM // 2) % DIM
    kept = tl.load(cos + node * DIM + dims).to(tl.float32)
    taken = tl.load(sin + node * DIM + dims).to(tl.float32) * way
    _rotate_row(q + node * q_stride, new_q, node, columns, partners, kept, taken, HEADS * DIM)
    _rotate_row(k + node * k_stride, new_k, node, columns, partners, kept, taken, KV_HEADS * DIM)


@triton.jit
def _rotate_row(row, out, node, columns, partners, kept, taken, WIDTH: tl.constexpr):
    inside = columns < WIDTH
    result = (
        tl.load(row + columns, inside, 0.0) * kept + tl.load(row + partners, inside, 0.0) * taken
    )
    tl.store(out + node * WIDTH + columns, result, inside)
