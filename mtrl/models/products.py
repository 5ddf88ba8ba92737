"""Products with the weights of linear layers. A CPU takes its fastest kernel for each."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_log = logging.getLogger("mtrl")
_LEAST_FOR_ONEDNN = 1 << 16  # a smaller weight is not worth the kernel that oneDNN builds for it
_TYPICAL_ROWS = 32
# oneDNN and torch each keep a kernel for the last 1,024 shapes, and ours seldom come back.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "256")


@cache
def cpu_multiplies_bf16() -> bool:
    """Whether it has instructions for that. Plain AVX-512 only emulates them, and gains nothing."""
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return native and torch.backends.mkldnn.is_available()


@cache
def onednn_takes_any_float32() -> bool:
    """Allowed to round to bf16, torch hands every product to oneDNN. Only AMX then does round."""
    return cpu_multiplies_bf16() and not torch.cpu._is_amx_tile_supported()


@contextmanager
def through_onednn() -> Iterator[None]:
    """For thin and batched float32 products, in which it is three times as fast as MKL on a Zen."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if not onednn_takes_any_float32() or (before := matmul.fp32_precision) == "bf16":
        yield
        return
    matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def product(x: Tensor, w: Tensor) -> Tensor:
    """x w' in w's precision. A CPU without bf16 gets the same roundings from its fast float32."""
    x = x.to(w.dtype)
    if w.is_mkldnn and not x.numel():  # a pass in the middle of a prompt wants no rows at its end
        return x.new_empty(*x.shape[:-1], w.shape[0])
    if w.is_cpu and w.dtype == torch.bfloat16 and not cpu_multiplies_bf16():
        return product(x, w.float()).bfloat16()
    learns = torch.is_grad_enabled() and (x.requires_grad or w.requires_grad)
    return _by_onednn(x, w) if _suits_onednn(w) and x.numel() and not learns else x @ w.T


def add_product(out: Tensor, x: Tensor, w: Tensor) -> None:
    """Add x w' to `out`, with one rounding. In place where that is the fastest kernel."""
    if w.dtype == torch.bfloat16:
        in_place = cpu_multiplies_bf16()
    else:  # under AVX2, MKL's saving outweighs oneDNN's lead
        in_place = not torch.cpu._is_avx512_supported()
    if w.dtype == out.dtype and (in_place or not w.is_cpu):
        out.addmm_(x, w.T)
    else:
        out += product(x, w.float() if w.dtype == out.dtype == torch.bfloat16 else w)


def in_kernel_layout(w: Tensor) -> Tensor:
    """For `product`: in the layout of its kernel, which for few rows is much of the work."""
    return torch.ops.mkldnn._reorder_linear_weight(w, _TYPICAL_ROWS) if _suits_onednn(w) else w


def _suits_onednn(w: Tensor) -> bool:
    return w.is_cpu and w.numel() >= _LEAST_FOR_ONEDNN and _onednn_works(w.dtype)


def _by_onednn(x: Tensor, w: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], "")
    return result


@cache
def _onednn_works(dtype: torch.dtype) -> bool:
    """These are the operators of torch's own compiler, which not every build has."""
    if dtype != torch.float32 and not (dtype == torch.bfloat16 and cpu_multiplies_bf16()):
        return False
    whole = (torch.arange(64) % 5).view(8, 8)  # whose products are exact in bf16 too
    w, expected = whole.to(dtype), (whole @ whole.T).to(dtype)
    try:
        layouts = w, w.T.contiguous().T, torch.ops.mkldnn._reorder_linear_weight(w, _TYPICAL_ROWS)
        if all(_by_onednn(w, layout).equal(expected) for layout in layouts):
            return True
        reason = "it gives other results than plain products"
    except (AttributeError, RuntimeError) as error:
        reason = str(error).split("\n")[0]
    if torch.backends.mkldnn.is_available():
        _log.warning("oneDNN is not used (%s), so matrix products are slower.", reason)
    return False


class NarrowLinear(nn.Linear):
    """Its weight is in bf16, while its input, bias and output are in float32."""

    def forward(self, x: Tensor) -> Tensor:
        result = product(x, self.weight).to(x.dtype)
        return result if self.bias is None else result + self.bias


def narrow_frozen_weights(model: Any) -> None:
    """Keep the linear layers' weights in bf16, and the rest, with the head, in float32."""
    head = model.get_output_embeddings()
    linears = [m for m in model.modules() if type(m) is nn.Linear and m is not head]
    narrow = {id(layer.weight) for layer in linears}
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) in narrow:
            tensor.data = tensor.data.bfloat16()
        elif tensor.is_floating_point():  # a copy, or it would keep a whole float32 file mapped
            tensor.data = tensor.data.to(torch.float32, copy=True)
    for layer in linears:
        layer.__class__ = NarrowLinear


def is_plain_linear(layer: Any) -> bool:
    return type(layer) in (nn.Linear, NarrowLinear)
