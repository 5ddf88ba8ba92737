"""A LoRA, by default on every linear layer.

With their own weights frozen, common layers get a backward of their own: the same sums, in less
memory and fewer passes.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import silu

from mtrl.config.commands import RunKeys
from mtrl.errors import UsageError, unknown
from mtrl.models.loading import is_multimodal, loading, save_tensors
from mtrl.models.products import add_product, is_plain_linear, product, through_onednn

ADAPTER = "default"
_UNFIT_FOR_A_LORA = {
    # Mamba's kernels read this weight themselves, and peft refuses it.
    **dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), "out_proj"),
    **dict.fromkeys(("llama4_text", "phimoe"), "router"),  # a linear layer with several outputs
}
_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def make_lean(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():  # parents come first, and so are tried with peft's own layers
        if type(layer) is LoraLinear and is_plain_linear(layer.base_layer):
            layer.__class__ = LeanLinear
        elif type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon"):
            # In bf16 the squares need the model's own care. Some norms have no weight.
            if getattr(getattr(layer, "weight", None), "dtype", None) == torch.float32:
                _adopt_if_equal(layer, _norm_forward, layer.weight)
        elif set(dict(layer.named_children())) == _GATED_PARTS:
            up = getattr(layer.up_proj, "base_layer", layer.up_proj)
            if is_plain_linear(up):
                _adopt_if_equal(layer, _gated_forward, up.weight)


@torch.no_grad()
def _adopt_if_equal(layer: Any, forward: Callable[..., Tensor], weight: Tensor) -> None:
    """Every architecture has classes of its own, and the like-named may differ; so try it."""
    if len(signature(layer.forward).parameters) == 1:
        x = torch.linspace(-30, 60, weight.shape[-1]).to(weight)[None, None]
        if torch.allclose(layer(x), forward(layer, x)):
            layer.__class__ = _subclass(layer.__class__, forward)


@cache
def _subclass(own: type, forward: Callable[..., Tensor]) -> type:
    return type(own.__name__, (own,), {"forward": forward})


class LeanLinear(LoraLinear):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return _as_wide_as(x, lora_products([self], x)[0])


def _as_wide_as(x: Tensor, output: Tensor) -> Tensor:
    """On a CPU without autocast, the model's own layers expect the precision that they gave."""
    return output.to(x.dtype) if x.is_cpu else output


def lora_products(
    layers: Sequence[Any], x: Tensor, gate: Tensor | None = None, gain: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The outputs of layers that share an input: x, times silu(`gate`) or a frozen `gain`.

    They are in the precision of the frozen weights, as are all products.
    """
    frozen = [(layer.base_layer.weight, layer.base_layer.bias) for layer in layers]
    dtype = frozen[0][0].dtype
    x = x if x.is_cpu else x.to(dtype)  # on a CPU, the layer before has saved x as it is
    a = torch.cat([layer.lora_A[ADAPTER].weight for layer in layers]).to(dtype)
    bs = [layer.lora_B[ADAPTER].weight.to(dtype) for layer in layers]
    scale = layers[0].scaling[ADAPTER]
    outputs: tuple[Tensor, ...] = _LoraProducts.apply(x, gate, gain, scale, a, *bs, *chain(*frozen))
    return outputs


class _LoraProducts(torch.autograd.Function):
    """h W' + bias + scale h A' B' for each layer. `a` holds every A, and `rest` each B, and then
    each W with its bias.

    h is computed again in backward, which saves half of the memory.
    """

    @staticmethod
    @through_onednn()
    def forward(
        ctx: Any, x: Tensor, gate: Any, gain: Any, scale: float, a: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        count = len(rest) // 3
        bs, ws, biases = rest[:count], rest[count::2], rest[count + 1 :: 2]
        h = x if gate is None else silu(gate).mul_(x)
        h = (h if gain is None else h * gain).flatten(0, -2).to(a.dtype)
        thin = product(h, a).mul_(scale)
        ctx.save_for_backward(x, gate, gain, a, thin, *bs, *ws)
        ctx.scale, outputs = scale, []
        for w, bias, own, b in zip(ws, biases, thin.chunk(count, 1), bs, strict=True):
            # Added to an output that is rounded already, most of a young LoRA would be lost.
            add_product(out := product(own, b), h, w)
            outputs.append((out if bias is None else out.add_(bias)).view(*x.shape[:-1], len(w)))
        return tuple(own.detach() for own in outputs)  # a model may not change a view in place

    @staticmethod
    @through_onednn()
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, gain, a, thin, *rest = ctx.saved_tensors
        parts, count = [gradient.flatten(0, -2) for gradient in gradients], len(gradients)
        bs, ws = rest[:count], rest[count:]
        thins = thin.chunk(count, 1)
        of_bs = [product(part.T, own.T) for part, own in zip(parts, thins, strict=True)]
        of_thin = torch.cat([product(part, b.T) for part, b in zip(parts, bs, strict=True)], 1)
        of_thin *= ctx.scale
        h, of_x, of_gate = x, None, None
        if gate is not None or ctx.needs_input_grad[0]:
            of_h = product(of_thin, a.T)
            for part, w in zip(parts, ws, strict=True):
                add_product(of_h, part, w.T)
            of_h = of_h.to(x.dtype)
            of_x = of_h = (of_h if gain is None else of_h.mul_(gain)).view(x.shape)
            if gate is not None:
                opened = silu(gate)
                of_x, h = of_h * opened, opened.mul_(x)
                of_gate = torch.ops.aten.silu_backward(of_h.mul_(x), gate)
        of_a = product(of_thin.T, h.flatten(0, -2).T)
        of_a = of_a if gain is None else of_a * gain
        return of_x, of_gate, None, None, of_a, *of_bs, *[None] * (2 * count)


def _gated_forward(self: Any, x: Tensor) -> Any:
    if all(isinstance(part, LeanLinear) for part in (self.gate_proj, self.up_proj, self.down_proj)):
        gate, up = lora_products([self.gate_proj, self.up_proj], x)
        return _as_wide_as(x, lora_products([self.down_proj], up, gate)[0])
    return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))  # as while they are merged


def normalised(norm: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """A Llama norm's output, and its weight where that has yet to be multiplied in."""
    if x.is_cpu and x.dtype != torch.bfloat16:  # where there is no fused kernel for it
        return _RMSNorm.apply(x, norm.variance_epsilon), norm.weight
    return torch.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon), None


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    unit, gain = normalised(norm, x)
    return unit if gain is None else unit * gain


def _norm_forward(self: Any, x: Tensor) -> Any:
    return rms_norm(self, x.to(self.weight.dtype))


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


def add_lora(model: Any, config: Any, seed: int) -> Any:
    """It changes `model`, and returns peft's wrapper of it."""
    config, outer = deepcopy(config), (model.get_input_embeddings(), model.get_output_embeddings())
    config.exclude_modules = config.exclude_modules or _left_alone(model, config.target_modules)
    names = dict(model.named_modules())
    # peft would pass over a name that matches nothing, as long as another does.
    for target in () if isinstance(config.target_modules, str) else config.target_modules:
        found = [own for name, own in names.items() if f".{name}".endswith(f".{target}")]
        if not found and not config.base_model_name_or_path:
            linear = {
                name.rpartition(".")[2] for name, own in names.items() if isinstance(own, nn.Linear)
            }
            raise UsageError(f"lora_target_modules: {unknown('layer', target, linear)}")
        if any(own in outer for own in found):
            raise UsageError(f"lora_target_modules: {target} cannot have a LoRA; use lora_rank 0")
    with torch.random.fork_rng(devices=[]), loading(model.name_or_path):
        torch.default_generator.manual_seed(seed)
        wrapper = get_peft_model(model, config)
    make_lean(model.eval())
    return wrapper


def _left_alone(model: Any, targets: Any) -> str | None:
    """A pattern for the layers that get no LoRA: those beside the text model, or unfit for one."""
    patterns = []
    if is_multimodal(model.config):
        text = next(name for name, own in model.named_modules() if own is model.get_decoder())
        patterns.append(rf"(?!{re.escape(text)}\.).*")
    if targets == "all-linear":
        unfit = _UNFIT_FOR_A_LORA.get(model.config.get_text_config().model_type)
        patterns += [rf".*\.{unfit}"] if unfit else []
    return "|".join(patterns) or None


@contextmanager
def dropping_out(model: Any, seed: int) -> Iterator[None]:
    """Within the block, the LoRA runs as peft's own layers, with their dropout."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    kinds = [layer.__class__ for layer in layers]
    try:
        for layer in layers:
            layer.__class__ = LoraLinear if isinstance(layer, LeanLinear) else layer.__class__
            layer.lora_dropout.train()
        with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
    finally:
        for layer, kind in zip(layers, kinds, strict=True):
            layer.__class__ = kind
            layer.lora_dropout.eval()


def save_adapter(weights: Mapping[str, Tensor], wrapper: Any, folder: Path) -> None:
    """In peft's format. Only the wrapper's config is read: a sharded model need not take part."""
    config = deepcopy(wrapper.peft_config[ADAPTER])
    config.task_type, config.inference_mode = "CAUSAL_LM", True
    config.save_pretrained(str(folder))
    named = {f"base_model.model.{n.replace(f'.{ADAPTER}.', '.')}": w for n, w in weights.items()}
    save_tensors(named, folder / "adapter_model.safetensors")


def lora_config(rank: int, shape: RunKeys | None = None) -> Any:
    alpha = (shape and shape.lora_alpha) or 2 * rank
    targets = shape.lora_target_modules if shape else []
    return LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules="all-linear" if targets in ([], ["all-linear"]) else targets,
    )
