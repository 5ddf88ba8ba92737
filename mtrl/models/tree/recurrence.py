"""Recurrent and convolutional layers over a prefix tree, through the model's own forward.

Such a layer treats every token alike, but for a short convolution and a scan. transformers keeps
these two in functions of their own, with the same names in every family, so that kernels can
replace them. In a tree pass the layer runs once over all nodes, with ours in their place.
"""

from collections.abc import Callable
from functools import cache
from inspect import unwrap
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from mtrl.models.pointwise import unit_rms
from mtrl.models.tree.mixers import Mixers, Scan

_L2_EPSILON = 1e-6


class Recurrence(Protocol):
    """The states of one pass. Each belongs to an `owner`: a convolution, or a layer that scans."""

    def convolve(self, owner: nn.Module, mixers: Mixers, x: Tensor, weight: Tensor) -> Tensor:
        """x and the result are [nodes, channels], and `weight` is [width, channels]."""

    def scan(self, owner: nn.Module, mixers: Mixers, inputs: Scan) -> Tensor:
        """The result is shaped as `inputs.v`."""


class RecurrentLayer(nn.Module):
    """It is mixed into the model's own class, whose forward still serves all but tree passes."""

    mixers = Mixers()
    tree_forward: Callable[..., Tensor]

    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        if tree_pass := keywords.get("tree_pass"):
            return self.along(tree_pass.recurrence, hidden_states)
        return super().forward(hidden_states, *args, **keywords)

    def along(self, recurrence: Recurrence, hidden_states: Tensor) -> Tensor:
        """From [1, nodes, width] to the same."""
        return self.tree_forward(hidden_states, tree=(self, recurrence))


_OnTheTree = tuple[RecurrentLayer, Recurrence]


def _convolution(
    conv: nn.Conv1d,
    hidden_states: Tensor,
    *_: Any,
    tree: _OnTheTree,
    activation: str | None = None,
    **__: Any,
) -> Tensor:
    layer, recurrence = tree
    x = hidden_states.squeeze(0).T
    with torch.autocast(x.device.type, enabled=False):
        mixed = recurrence.convolve(conv, layer.mixers, x, conv.weight.squeeze(1).T)
        mixed = mixed if conv.bias is None else mixed + conv.bias.to(x.dtype)
        return (ACT2FN[activation](mixed) if activation else mixed).T[None]


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, tree: _OnTheTree, **_: Any
) -> tuple[Tensor, None]:
    """Its q and k have length 1. Ours are longer, by what `beta` and the scale make up for."""
    (layer, recurrence), dim = tree, k.shape[-1]
    q, k, v, g, beta = (tensor.squeeze(0) for tensor in (q, k, v, g, beta))
    with torch.autocast(v.device.type, enabled=False):
        q, k = (unit_rms(states, _L2_EPSILON / dim) for states in (q, k))
        inputs = Scan(q, k, v, g.float(), beta.float() / dim, dim**-0.5, corrects=True)
        return recurrence.scan(layer, layer.mixers, inputs)[None], None


def _mamba2_scan(
    mamba: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, *_: Any, tree: _OnTheTree, **__: Any
) -> Tensor:
    layer, recurrence = tree
    q, k = (states.squeeze(0).unflatten(1, (mamba.n_groups, -1)) for states in (c, b))
    v = x.squeeze(0).unflatten(1, (mamba.num_heads, -1))
    with torch.autocast(v.device.type, enabled=False):
        step = softplus(dt.squeeze(0).float() + mamba.dt_bias).clamp(*mamba.time_step_limit)
        inputs = Scan(q, k, v, -mamba.A_log.float().exp() * step, step, 1.0, corrects=False)
        scanned = recurrence.scan(layer, layer.mixers, inputs)
        return scanned.addcmul(v, mamba.D[:, None]).flatten(1)[None]


_ALONG_THE_TREE = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,  # so a layer calls the two apart
}


def adopt_recurrent_layers(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():
        code = getattr(unwrap(type(layer).forward), "__code__", None)
        if code and "causal_conv1d_forward" in code.co_names:
            layer.__class__ = _adopted(layer.__class__)


@cache
def _adopted(kind: Any) -> type:
    """Its `tree_forward` is its own code with our functions. transformers is left as it is."""
    own = unwrap(kind.forward)
    names = own.__globals__ | _ALONG_THE_TREE
    forward = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    return type(kind.__name__, (RecurrentLayer, kind), {"tree_forward": forward})


def recurrent_layers(model: nn.Module) -> list[RecurrentLayer]:
    return [layer for layer in model.modules() if isinstance(layer, RecurrentLayer)]
