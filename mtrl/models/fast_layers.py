"""Faster layers for a model whose own weights are frozen under a LoRA.

Linear layers, norms and gated MLPs get a backward pass of their own, which does the same sums in
less memory. In the families that share Llama's decoder layer, a tree pass computes that layer as
four products, and after its attention the last layer computes only the rows that are wanted.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache
from inspect import signature
from itertools import chain
from typing import Any, cast

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import silu

from mtrl.models.pointwise import NORMS, Pointwise, rms_norm
from mtrl.models.products import add_product, is_plain_linear, product, through_onednn
from mtrl.models.tree.attention import Scoring, TreePass

ADAPTER = "default"
_PLAIN = Pointwise()
_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_FAMILIES = {
    f"{name}DecoderLayer"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid")
}


def make_lean(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():  # parents come first, and so are tried with peft's own layers
        if type(layer) is LoraLinear and is_plain_linear(layer.base_layer):
            layer.__class__ = LeanLinear
        elif "RMSNorm" in type(layer).__name__:
            _adopt_a_norm(layer)
        elif set(dict(layer.named_children())) == _GATED_PARTS:
            up = getattr(layer.up_proj, "base_layer", layer.up_proj)
            if is_plain_linear(up) and _is_equal(layer, _gated_forward, up.weight):
                layer.__class__ = _subclass(layer.__class__, forward=_gated_forward)


def _adopt_a_norm(layer: Any) -> None:
    """Its trial is in float32, with a weight that tells the kinds apart. Some norms have none."""
    if getattr(layer, "weight", None) is not None and layer.weight.ndim == 1:
        twin = deepcopy(layer).float()
        twin.weight.data = torch.linspace(0.5, 2, len(twin.weight)).to(twin.weight)
        if forward := next((f for f in NORMS if _is_equal(twin, f, twin.weight)), None):
            layer.__class__ = _subclass(layer.__class__, forward=forward)


@torch.no_grad()
def _is_equal(layer: Any, forward: Callable[..., Tensor], weight: Tensor) -> bool:
    """Layers of one name differ between architectures, so `forward` must pass a trial first."""
    x = torch.linspace(-30, 60, weight.shape[-1]).to(weight)[None, None]
    inputs = (x, x.cos())[: len(signature(layer.forward).parameters)]
    try:
        return torch.allclose(layer(*inputs), forward(layer, *inputs))
    except Exception:  # it takes other inputs, or has other attributes
        return False


@cache
def _subclass(kind: type, *mixins: type, **methods: Callable[..., Tensor]) -> type:
    return type(kind.__name__, (*mixins, kind), methods)


class LeanLinear(LoraLinear):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return _as_wide_as(x, lora_products([self], x)[0])


def _as_wide_as(x: Tensor, output: Tensor) -> Tensor:
    """On a CPU without autocast, the next layer expects the precision of this one's input."""
    return output.to(x.dtype) if x.is_cpu else output


def lora_products(
    layers: Sequence[Any],
    x: Tensor,
    gate: Tensor | None = None,
    gain: Tensor | None = None,
    pointwise: Pointwise = _PLAIN,
) -> tuple[Tensor, ...]:
    """The outputs of layers that share an input: x, times silu(`gate`) or a frozen `gain`.

    They are in the precision of the frozen weights, as are all products.
    """
    frozen = [(layer.base_layer.weight, layer.base_layer.bias) for layer in layers]
    dtype = frozen[0][0].dtype
    x = x if x.is_cpu else x.to(dtype)  # on a CPU, the layer before has saved x as it is
    a = torch.cat([layer.lora_A[ADAPTER].weight for layer in layers]).to(dtype)
    bs = [layer.lora_B[ADAPTER].weight.to(dtype) for layer in layers]
    given = x, gate, gain, layers[0].scaling[ADAPTER], pointwise
    outputs: tuple[Tensor, ...] = _LoraProducts.apply(*given, a, *bs, *chain(*frozen))
    return outputs


class _LoraProducts(torch.autograd.Function):
    """h W' + bias + scale h A' B' for each layer. `a` holds every A, and `rest` each B, and then
    each W with its bias.

    h is computed again in backward, which saves half of the memory.
    """

    @staticmethod
    @through_onednn()
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Any,
        gain: Any,
        scale: float,
        pointwise: Any,
        a: Tensor,
        *rest: Any,
    ) -> tuple[Tensor, ...]:
        count = len(rest) // 3
        bs, ws, biases = rest[:count], rest[count::2], rest[count + 1 :: 2]
        h = x if gate is None else pointwise.gated(gate, x)
        h = (h if gain is None else h * gain).flatten(0, -2).to(a.dtype)
        thin = product(h, a).mul_(scale)
        ctx.save_for_backward(x, gate, gain, a, thin, *bs, *ws)
        ctx.scale, ctx.pointwise, outputs = scale, pointwise, []
        for w, bias, low_rank, b in zip(ws, biases, thin.chunk(count, 1), bs, strict=True):
            # Added to an output that is rounded already, most of a young LoRA would be lost.
            add_product(out := product(low_rank, b), h, w)
            outputs.append((out if bias is None else out.add_(bias)).view(*x.shape[:-1], len(w)))
        # A model may not change a view in place.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    @through_onednn()
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, gain, a, thin, *rest = ctx.saved_tensors
        parts, count = [gradient.flatten(0, -2) for gradient in gradients], len(gradients)
        bs, ws = rest[:count], rest[count:]
        thins = thin.chunk(count, 1)
        of_bs = [product(part.T, low_rank.T) for part, low_rank in zip(parts, thins, strict=True)]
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
                h, of_gate, of_x = ctx.pointwise.gated_backward(of_h, gate, x)
        of_a = product(of_thin.T, h.flatten(0, -2).T)
        of_a = of_a if gain is None else of_a * gain
        return of_x, of_gate, None, None, None, of_a, *of_bs, *[None] * (2 * count)


def _gated_forward(self: Any, x: Tensor) -> Any:
    if all(isinstance(part, LeanLinear) for part in (self.gate_proj, self.up_proj, self.down_proj)):
        gate, up = lora_products([self.gate_proj, self.up_proj], x)
        return _as_wide_as(x, lora_products([self.down_proj], up, gate)[0])
    return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))  # as while they are merged


class FusedLayer(nn.Module):
    """It is mixed into the model's own class, whose forward still serves all but tree passes."""

    self_attn: Any
    enabled = True
    is_last = False
    pointwise = _PLAIN
    merged: Sequence[Any] = ()
    """While sampling: one merged layer for each of its `siblings`."""

    @property
    def siblings(self) -> list[list[Any]]:
        """Its linear layers, in lists that share an input."""
        attention, layers = self.self_attn, cast(Any, self._modules)
        of_attention = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
        if mlp := layers.get("shared_mlp"):  # Granite 4 has the gate and its input as one layer
            return [*of_attention, [mlp.input_linear], [mlp.output_linear]]
        return [
            *of_attention,
            [layers["mlp"].gate_proj, layers["mlp"].up_proj],
            [layers["mlp"].down_proj],
        ]

    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        tree_pass = keywords.get("tree_pass")
        if not (tree_pass and (self.merged or self.trains_fused)):
            return super().forward(hidden_states, *args, **keywords)
        x, device = hidden_states.squeeze(0), hidden_states.device.type
        is_narrow = torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False):
            x = self.pointwise.residual(x) if is_narrow else x
            q, k, v = self._linear(0, x, norm=self.input_layernorm)
            if x.is_cpu and not is_narrow:  # a CPU's attention is no faster in bf16
                q, k, v = q.to(x.dtype), k.to(x.dtype), v.to(x.dtype)
            attended = self._attend(q, k, v, tree_pass, *keywords["position_embeddings"])
            if self.is_last and tree_pass.wanted is not None:
                x, attended = (t.index_select(0, tree_pass.wanted) for t in (x, attended))
                tree_pass.picked = True
            share = getattr(self, "residual_multiplier", 1)
            x = x.add(self._linear(1, attended)[0], alpha=share)
            outputs = self._linear(2, x, norm=self.post_attention_layernorm)
            gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, 1)
            return x.add(self._linear(3, up, gate=gate)[0], alpha=share)[None]

    @property
    def trains_fused(self) -> bool:
        linears = chain(*self.siblings)
        return self.enabled and all(isinstance(layer, LeanLinear) for layer in linears)

    def _linear(
        self, number: int, x: Tensor, norm: Any = None, gate: Tensor | None = None
    ) -> Sequence[Tensor]:
        """The outputs of those siblings, for x after its norm, or times silu(gate)."""
        pointwise, gain = self.pointwise, None
        layers = [self.merged[number]] if self.merged else self.siblings[number]
        if norm is not None:
            x, gain = pointwise.normalised(norm, x, layers[0].weight.dtype)
        if not self.merged:
            return lora_products(layers, x, gate, gain, pointwise)
        x = x if gain is None else x * gain
        x = x if gate is None else pointwise.gated(gate, x)
        outputs: Sequence[Tensor] = layers[0].outputs(x)
        return outputs

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, tree_pass: TreePass, cos: Tensor, sin: Tensor
    ) -> Tensor:
        attention = self.self_attn
        config, dim = attention.config, attention.head_dim
        q, k, v = (states.unflatten(1, (-1, dim)) for states in (q, k, v))
        if hasattr(attention, "q_norm"):
            q, k = rms_norm(attention.q_norm, q), rms_norm(attention.k_norm, k)
        if tree_pass.rotation is None:
            signed = torch.cat([-sin[0, :, : dim // 2], sin[0, :, dim // 2 :]], 1)
            tree_pass.rotation = cos[0, :, None].contiguous(), signed[:, None]
        q, k = self.pointwise.rotated(q, k, *tree_pass.rotation)
        window = getattr(attention, "sliding_window", None)
        if config.model_type == "mistral":
            window = config.sliding_window
        return tree_pass.attend(attention, q, k, v, Scoring(attention.scaling, window)).flatten(1)


def fuse_layers(model: Any) -> list[FusedLayer]:
    """Fuse the model's decoder layers, and return them. A model of another family has none."""
    config = model.config
    if getattr(config, "hidden_act", None) != "silu" or getattr(config, "num_local_experts", 0):
        return []
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        return []
    layers = [layer for layer in model.modules() if type(layer).__name__ in _FAMILIES]
    for layer in layers:
        if not isinstance(layer, FusedLayer):
            layer.__class__ = _subclass(layer.__class__, FusedLayer)
        layer.is_last = layer is layers[-1]
    return layers
