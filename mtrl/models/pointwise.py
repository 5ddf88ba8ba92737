"""What a decoder layer computes between its products: norms, its gate and its rotary embedding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


class Pointwise:
    """In plain torch, for any device. All tensors have a row for each token."""

    def residual(self, x: Tensor) -> Tensor:
        """The sum of the layers' outputs, as it is kept under autocast."""
        return x

    def normalised(self, norm: Any, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """A Llama norm's output, and its weight where that has yet to be multiplied in.

        It may be rounded to `dtype`, which is that of the next product.
        """
        return _normalised(norm, x)

    def gated(self, gate: Tensor, x: Tensor) -> Tensor:
        return silu(gate).mul_(x)

    def gated_backward(self, of_h: Tensor, gate: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        """h = `gated(gate, x)`, and the gradients of the gate and of x. It overwrites `of_h`."""
        opened = silu(gate)
        of_x, h = of_h * opened, opened.mul_(x)
        return h, torch.ops.aten.silu_backward(of_h.mul_(x), gate), of_x

    def rotated(self, q: Tensor, k: Tensor, cos: Tensor, signed_sin: Tensor) -> tuple[Tensor, ...]:
        """All are [nodes, heads, dim], with one head for the angles."""
        half = q.shape[2] // 2
        return tuple((states * cos).addcmul_(states.roll(half, 2), signed_sin) for states in (q, k))


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    unit, gain = _normalised(norm, x)
    return unit if gain is None else unit * gain


def unit_rms(x: Tensor, epsilon: float) -> Tensor:
    """An RMS norm with no weight."""
    if _has_a_fused_norm(x):
        with torch.autocast(x.device.type, enabled=False):  # which would copy x to float32
            return torch.rms_norm(x, x.shape[-1:], None, epsilon)
    unit: Tensor = _RMSNorm.apply(x, epsilon)
    return unit


def _llama_norm(self: Any, x: Tensor) -> Tensor:
    return unit_rms(x, self.variance_epsilon).mul(self.weight)


def _gemma_norm(self: Any, x: Tensor) -> Tensor:
    unit = unit_rms(x, self.eps)
    return unit.addcmul(unit, self.weight).to(x.dtype)


def _norm_and_gate(self: Any, x: Tensor, gate: Tensor) -> Tensor:
    return (_llama_norm(self, x) * silu(gate)).to(x.dtype)


def _gate_and_norm(self: Any, x: Tensor, gate: Tensor) -> Tensor:
    return _llama_norm(self, x * silu(gate))


NORMS = _llama_norm, _gemma_norm, _norm_and_gate, _gate_and_norm
"""Forwards that can replace those of transformers' norms, with fewer kernels and less to keep."""


def _normalised(norm: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    if _has_a_fused_norm(x):
        return torch.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon), None
    return _RMSNorm.apply(x, norm.variance_epsilon), norm.weight


def _has_a_fused_norm(x: Tensor) -> bool:
    return not x.is_cpu or x.dtype == torch.bfloat16


class _RMSNorm(torch.autograd.Function):
    """x r, where r is 1 over the root of x's mean square. Backward needs only its output and r."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        squares: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        r = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(unit := x * r, r)
        return unit

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        unit, r = ctx.saved_tensors
        along = (gradients[0] * unit).mean(-1, keepdim=True)
        return torch.addcmul(gradients[0], unit, along, value=-1).mul_(r), None
