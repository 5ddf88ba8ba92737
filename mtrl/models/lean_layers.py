"""Common layers with a backward of their own: the same sums, in less memory and fewer passes.

They serve a model whose own weights are frozen under a LoRA.
"""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import silu

ADAPTER = "default"
_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def make_lean(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():
        if type(layer) is LoraLinear and type(layer.base_layer) is nn.Linear:
            layer.__class__ = _LeanLinear
        elif type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon"):
            # In bf16 the squares need the model's own care. Some norms have no weight.
            if getattr(getattr(layer, "weight", None), "dtype", None) == torch.float32:
                _adopt_if_equal(layer, _norm_forward, layer.weight)
        elif set(dict(layer.named_children())) == _GATED_PARTS:
            _adopt_if_equal(layer, _gated_forward, layer.up_proj.weight)


@torch.no_grad()
def _adopt_if_equal(layer: Any, forward: Callable[..., Tensor], weight: Tensor) -> None:
    """Every architecture has classes of its own, and the like-named may differ; so try it."""
    if len(signature(layer.forward).parameters) == 1:
        x = torch.linspace(-30, 60, weight.shape[-1], dtype=weight.dtype)[None, None]
        if torch.allclose(layer(x), forward(layer, x)):
            layer.__class__ = _subclass(layer.__class__, forward)


@cache
def _subclass(own: type, forward: Callable[..., Tensor]) -> type:
    return type(own.__name__, (own,), {"forward": forward})


class _LeanLinear(LoraLinear):  # type: ignore[misc]
    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        w, bias = self.base_layer.weight, self.base_layer.bias
        a, b = (pair[ADAPTER].weight.to(w.dtype) for pair in (self.lora_A, self.lora_B))
        result: Tensor = _LoraProduct.apply(x.to(w.dtype), gate, w, a, b, self.scaling[ADAPTER])
        return result if bias is None else result + bias


class _LoraProduct(torch.autograd.Function):
    """h W' + scale h A' B', with the LoRA's products added in place.

    h is x, or silu(gate) x. That is computed again in backward, which saves a third of the memory.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, w: Tensor, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        h = (x if gate is None else silu(gate).mul_(x)).flatten(0, -2)
        thin = (h @ a.T).mul_(scale)
        ctx.save_for_backward(x, gate, w, a, b, thin)
        ctx.scale = scale
        result = x.new_empty(*x.shape[:-1], len(w))
        torch.mm(h, w.T, out=result.view(len(h), -1)).addmm_(thin, b.T)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, w, a, b, thin = ctx.saved_tensors
        by_row = gradients[0].flatten(0, -2)
        of_thin = (by_row @ b).mul_(ctx.scale)
        h, of_x, of_gate = x, None, None
        if gate is not None:
            of_h, opened = (by_row @ w).addmm_(of_thin, a).view(x.shape), silu(gate)
            of_x, h = of_h * opened, opened.mul_(x)
            of_gate = torch.ops.aten.silu_backward(of_h.mul_(x), gate)
        elif ctx.needs_input_grad[0]:
            of_x = (by_row @ w).addmm_(of_thin, a).view(x.shape)
        return of_x, of_gate, None, of_thin.T @ h.flatten(0, -2), by_row.T @ thin, None


def _gated_forward(self: Any, x: Tensor) -> Any:
    up, gate = self.up_proj(x), self.gate_proj(x)
    if isinstance(self.down_proj, _LeanLinear):  # not while it is merged
        return self.down_proj(up, gate)
    return self.down_proj(silu(gate) * up)


def _norm_forward(self: Any, x: Tensor) -> Any:
    return _RMSNorm.apply(x.to(self.weight.dtype), self.weight, self.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    """x r w, where r is 1 over the root of x's mean square."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, epsilon: float) -> Tensor:
        squares: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        r = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, w, r)
        return (x * r).mul_(w)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, w, r = ctx.saved_tensors
        scaled = gradients[0] * w
        along_x = (scaled * x).mean(-1, keepdim=True).mul_(-r.square())
        return scaled.addcmul_(x, along_x).mul_(r), None, None
