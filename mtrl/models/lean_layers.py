"""Two layers with a backward of their own: the same sums, in fewer passes over memory.

They serve a model whose own weights are frozen under a LoRA.
"""

from functools import cache
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

ADAPTER = "default"


def make_lean(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is LoraLinear and type(layer.base_layer) is nn.Linear:
            layer.__class__ = _LeanLinear
        elif _is_plain_rms_norm(layer):
            layer.__class__ = _lean_norm_class(type(layer))


class _LoraProduct(torch.autograd.Function):
    """x W' + scale x A' B', with the LoRA's products added in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        thin = (rows @ a.T).mul_(scale)
        ctx.save_for_backward(rows, w, a, b, thin)
        ctx.scale = scale
        result = x.new_empty(*x.shape[:-1], len(w))
        torch.mm(rows, w.T, out=result.view(len(rows), -1)).addmm_(thin, b.T)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        [gradient], (rows, w, a, b, thin) = gradients, ctx.saved_tensors
        by_row = gradient.reshape(len(rows), -1)
        of_thin = (by_row @ b).mul_(ctx.scale)
        of_x = None
        if ctx.needs_input_grad[0]:
            of_x = (by_row @ w).addmm_(of_thin, a).view(*gradient.shape[:-1], -1)
        return of_x, None, of_thin.T @ rows, by_row.T @ thin, None


class _LeanLinear(LoraLinear):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        w, bias = self.base_layer.weight, self.base_layer.bias
        a, b = (pair[ADAPTER].weight.to(w.dtype) for pair in (self.lora_A, self.lora_B))
        result: Tensor = _LoraProduct.apply(x.to(w.dtype), w, a, b, self.scaling[ADAPTER])
        return result if bias is None else result + bias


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


@cache
def _lean_norm_class(own: Any) -> Any:
    def forward(self: Any, x: Tensor) -> Any:
        if x.dtype == torch.bfloat16:  # the model's own code takes the squares in float32
            return own.forward(self, x)
        return _RMSNorm.apply(x, self.weight, self.variance_epsilon)

    return type(own.__name__, (own,), {"forward": forward})


@torch.no_grad()
def _is_plain_rms_norm(layer: Any) -> bool:
    """Every architecture has a class of its own, and some add 1 to the weight; so try it."""
    if not (type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon")):
        return False
    weight = getattr(layer, "weight", None)
    if weight is None or weight.dtype != torch.float32 or weight.ndim != 1:
        return False
    x = torch.linspace(-1, 2, len(weight))[None, None]
    takes_only_x = layer.forward.__code__.co_argcount == 2
    return takes_only_x and torch.allclose(
        layer(x), _RMSNorm.apply(x, weight, layer.variance_epsilon)
    )
