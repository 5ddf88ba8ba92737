"""Llama's decoder layer as four products, for the families that share it.

It does the same sums as transformers' layer in half of the operations, and after its
attention the last layer computes only the rows whose outputs are wanted.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from mtrl.models.lora import LeanLinear, lora_products, normalised, rms_norm
from mtrl.models.tree.attention import TreePass

_FAMILIES = {
    f"{name}DecoderLayer"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid")
}


class FusedLayer(nn.Module):
    """It is mixed into the model's own class, whose forward still serves all but tree passes."""

    self_attn: Any
    enabled = True
    is_last = False
    merged: Sequence[Any] = ()
    """While sampling: one merged layer for each of its `siblings`."""

    @property
    def siblings(self) -> list[list[Any]]:
        """Its linear layers, in lists that share an input."""
        attention, layers = self.self_attn, cast(Any, self._modules)
        own = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
        if mlp := layers.get("shared_mlp"):  # Granite 4 has the gate and its input as one layer
            return [*own, [mlp.input_linear], [mlp.output_linear]]
        return [*own, [layers["mlp"].gate_proj, layers["mlp"].up_proj], [layers["mlp"].down_proj]]

    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        tree_pass = keywords.get("tree_pass")
        if not (tree_pass and self.enabled and (self.merged or self._has_only_loras())):
            return super().forward(hidden_states, *args, **keywords)
        attends_exactly = hidden_states.is_cpu and not torch.is_autocast_enabled("cpu")
        with torch.autocast(hidden_states.device.type, enabled=False):
            x = hidden_states.squeeze(0)
            q, k, v = self._linear(0, x, norm=self.input_layernorm)
            if attends_exactly:  # a CPU's attention is no faster in bf16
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

    def _has_only_loras(self) -> bool:
        return all(isinstance(layer, LeanLinear) for layers in self.siblings for layer in layers)

    def _linear(
        self, number: int, x: Tensor, norm: Any = None, gate: Tensor | None = None
    ) -> Sequence[Tensor]:
        """The outputs of those siblings, for x after its norm, or times silu(gate)."""
        if not self.merged:
            x, gain = (x, None) if norm is None else normalised(norm, x)
            return lora_products(self.siblings[number], x, gate, gain)
        x = x if norm is None else rms_norm(norm, x)
        merged, x = self.merged[number], x if gate is None else silu(gate).mul_(x)
        outputs: Sequence[Tensor] = merged.in_own_precision(x).split(merged.widths, 1)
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
            tree_pass.rotation = cos[0, :, None], signed[:, None]
        cos, signed_sin = tree_pass.rotation
        q, k = ((own * cos).addcmul_(own.roll(dim // 2, 2), signed_sin) for own in (q, k))
        window = getattr(attention, "sliding_window", None)
        if config.model_type == "mistral":
            window = config.sliding_window
        return tree_pass.attend(attention, q, k, v, attention.scaling, window).flatten(1)


def fuse_layers(model: Any) -> list[FusedLayer]:
    """The layers that now are fused: none in a model of another family."""
    config = model.config
    if getattr(config, "hidden_act", None) != "silu" or getattr(config, "num_local_experts", 0):
        return []
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        return []
    layers = [layer for layer in model.modules() if type(layer).__name__ in _FAMILIES]
    for layer in layers:
        if not isinstance(layer, FusedLayer):
            layer.__class__ = _fused(layer.__class__)
        layer.is_last = layer is layers[-1]
    return layers


@cache
def _fused(own: type) -> type:
    return type(own.__name__, (FusedLayer, own), {})
