"""Products with a model's weights: its linear layers, its logits, and chosen tokens' log-probs.

A CPU takes its fastest kernel for each. Logits are in float32, and exist only a chunk at a time.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mtrl.models.engine import log_probabilities, masked, scaled

_log = logging.getLogger("mtrl")
_LEAST_FOR_ONEDNN = 1 << 16  # a smaller weight is not worth the kernel that oneDNN builds for it
_TYPICAL_ROWS = 32
LOGITS_PER_CHUNK = 8_000_000  # under 32 MiB, above which malloc would map fresh pages each time
_ON_AN_ACCELERATOR = 16  # times as many
_SLICE_ON_A_CPU = 1_000_000  # logits that stay in the cache
_ALIGNMENT = 128
_SCALES = WeakKeyDictionary[Any, float]()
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


def packed(w: Tensor) -> Tensor:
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


def logits_of(head: Any, hidden: Tensor) -> Tensor:
    """In at least float32: bf16 would round a logit of 20 by up to 0.06."""
    if not _is_narrow(hidden, head.weight):
        exact: Tensor = head(hidden)
        return exact
    logits = wide_product(hidden, head.weight)
    return logits if head.bias is None else logits + head.bias


def wide_product(x: Tensor, w: Tensor) -> Tensor:
    """x w', in float32 even where its factors are in bf16."""
    if not _is_narrow(x, w):
        return product(x, w)
    with torch.autocast(x.device.type, enabled=False):
        if not x.is_cuda:
            return x.float() @ w.float().T
        result: Tensor = _WideProduct.apply(x.bfloat16(), w.bfloat16())
        return result


def _is_narrow(x: Tensor, w: Tensor) -> bool:
    return w.dtype == torch.bfloat16 or torch.is_autocast_enabled(x.device.type)


class _WideProduct(torch.autograd.Function):
    """x w' from bf16, with the float32 sums kept as they are. PyTorch gives this no backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.save_for_backward(x, w)
        return torch.mm(x, w.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, w), by_row = ctx.saved_tensors, gradients[0].bfloat16()
        return by_row @ w, by_row.T @ x if ctx.needs_input_grad[1] else None


def logit_scale(model: Any) -> float:
    """What the model multiplies its head's output by, as Granite and Cohere do.

    Each family has another name for it, so the model is shown known logits, once.
    """
    if model not in _SCALES:
        known = torch.tensor([1.0, 64.0], device=model.device)
        head, ids = model.get_output_embeddings(), known.long()[None]

        def instead(_: Any, __: Any, logits: Tensor) -> Tensor:
            return known[:, None].expand(logits.shape).clone()

        with torch.no_grad(), head.register_forward_hook(instead):
            scale, at_64 = (
                model(ids.clamp(max=1), use_cache=False).logits[0, :, 0] / known
            ).tolist()
        if scale != at_64:
            raise NotImplementedError("it caps its logits")
        _SCALES[model] = scale
    return _SCALES[model]


def target_logprobs(
    head: Any, temperature: float, hidden: Tensor, targets: Tensor, allowed: Tensor | None = None
) -> Tensor:
    """`allowed` is a grammar's masks, as `packed` gives them."""
    is_frozen = not any(p.requires_grad for p in head.parameters())
    if type(head) is nn.Linear and (is_frozen or not torch.is_grad_enabled()):
        return _by_slices(head, temperature, hidden, targets, allowed)
    chunk = partial(checkpoint, _plain, use_reentrant=False) if hidden.requires_grad else _plain
    logits = LOGITS_PER_CHUNK * (1 if hidden.is_cpu else _ON_AN_ACCELERATOR)
    count = max(1, -(-len(hidden) * head.out_features // logits))
    masks = [None] * count if allowed is None else allowed.tensor_split(count)
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), masks, strict=True)
    return torch.cat([chunk(head, temperature, *parts) for parts in chunks])


def _plain(
    head: Any, temperature: float, hidden: Tensor, targets: Tensor, allowed: Tensor | None
) -> Tensor:
    logprobs = log_probabilities(logits_of(head, hidden), temperature, allowed)
    return logprobs.gather(1, targets[:, None])[:, 0]


def _by_slices(
    head: Any, temperature: float, hidden: Tensor, targets: Tensor, allowed: Tensor | None
) -> Tensor:
    """For a frozen head: take the gradient now, and backward needs no logits at all.

    That of a log-prob, with respect to its hidden state, is (one-hot - probabilities) W / T. The
    chunks are slices of the vocabulary, so that W is read once, and the softmax is a running one.
    """
    size = _SLICE_ON_A_CPU if hidden.is_cpu else _ON_AN_ACCELERATOR * LOGITS_PER_CHUNK
    width = max(1, size // len(hidden) // _ALIGNMENT) * _ALIGNMENT
    with torch.no_grad():
        mixed = scaled(torch.zeros_like(hidden), 1)
        chosen, others, largest = mixed.new_zeros(3, len(hidden), 1)
        largest -= torch.inf
        for start in range(0, head.out_features, width):
            weight = head.weight[start : start + width]
            logits = wide_product(hidden, weight)
            if head.bias is not None:
                logits += head.bias[start : start + width]
            logits = scaled(logits, temperature)
            logits = logits if allowed is None else masked(logits, allowed[:, start // 8 :])
            column = (targets[:, None] - start).clamp(0, len(weight) - 1)
            is_here = column == targets[:, None] - start
            chosen = torch.where(is_here, logits.gather(1, column), chosen)

            before, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            odds, shrink = logits.sub_(largest).exp_(), (before - largest).exp_()
            # Without the target's own share, a near-certain token keeps its small gradient exact.
            odds.scatter_(1, column, odds.gather(1, column) * ~is_here)
            others = others * shrink + odds.sum(1, keepdim=True)
            if hidden.requires_grad:
                add_product(mixed.mul_(shrink), odds, weight.T)
        total = others + (chosen - largest).exp()
        logprobs: Tensor = (chosen - largest - total.log())[:, 0]
        if not hidden.requires_grad:
            return logprobs
        slope = (others * head.weight[targets] - mixed) / (total * temperature)
    tangent = (hidden * slope).sum(1)
    return logprobs + (tangent - tangent.detach())
