"""Trying each fast path on the model in hand. One that fails gives way, with a notice."""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtrl.models.batched_decoding import BatchedDecoder
from mtrl.models.engine import Context, Decoder, Engine, FlatDecoder, FlatEngine
from mtrl.models.fast_layers import FusedLayer, fuse_layers
from mtrl.models.head import finished, logits_of, scale_and_cap
from mtrl.models.pointwise import Pointwise
from mtrl.models.tree.attention import (
    BlockAttention,
    Kernel,
    Scoring,
    TreePass,
    head_sizes,
    taking_trees,
    tokens_and_depths,
)
from mtrl.models.tree.chains import Chains
from mtrl.models.tree.decoder import Decoding, TreeDecoder
from mtrl.models.tree.engine import TreeEngine
from mtrl.models.tree.graphs import Capture, Replay
from mtrl.models.tree.mixers import AlongChains, Mixers
from mtrl.models.tree.nodes import PrefixTree
from mtrl.models.tree.recurrence import RecurrentLayer, adopt_recurrent_layers, recurrent_layers
from mtrl.models.tree.short_passes import ShortPasses
from mtrl.models.tree.sparse_attention import SparseAttention
from mtrl.rows import Row

_log = logging.getLogger("mtrl")
_LEAST_ROUNDING, _TIMES_THE_ROUNDING, _BF16_STEP = 5e-2, 3, 2**-9
_ATTENDING = {"full_attention", "sliding_attention"}
_IN_HYBRIDS = {"linear_attention", "conv", "hybrid", "mlp", "moe"}
_SEQUENCES = ([5, 9, 7, 11, 6, 8], [5, 9, 12, 10, 13, 7])
# Each is a step, with the tokens that each episode gains. Between them they need every version of
# the kernel, and the last ones replay a graph on new inputs.
_STEPS = ((300, 290, 3), (130, 120, 110), (1, 1, 1), (1, 1, 1), (2, 1, 4), (1, 1, 1))
_SHORT_STEPS = ((9, 2, 5), (1, 1, 1), (1, 1, 1), (3, 1, 6), (1, 1, 1))


def fastest_engine(model: Any) -> Engine:
    """The prefix tree, with fused layers, as far as that gives the model's own logits."""
    notice = f"{type(model).__name__} cannot run as a prefix tree (%s), so it is trained one "
    adopt_recurrent_layers(model)
    if not _works(lambda: _try_tree(model), notice + "sequence at a time, more slowly."):
        return _engine_without_a_tree(model)
    layers = fuse_layers(model)
    notice = "The fused layers are not used (%s), so the model's own run, more slowly."
    if layers and not _works(lambda: _try_tree(model), notice):
        for layer in layers:
            layer.enabled = False
    return TreeEngine(model)


def _engine_without_a_tree(model: Any) -> FlatEngine:
    """It samples as a batch if that gives the logits of one sequence at a time."""
    expected = _logits_at_each_step(model, FlatDecoder(model), _SHORT_STEPS)

    def try_batches(continues: bool) -> None:
        decoder = BatchedDecoder(model, continues)
        _compare(model, _logits_at_each_step(model, decoder, _SHORT_STEPS), expected)

    with suppress(Exception):  # some recurrent layers take their cache only for a single token
        try_batches(continues=True)
        return FlatEngine(model, partial(BatchedDecoder, continues=True))
    notice = "It cannot be sampled as a batch either (%s), so episodes take turns."
    if _works(lambda: try_batches(continues=False), notice):
        return FlatEngine(model, partial(BatchedDecoder, continues=False))
    return FlatEngine(model)


def use_kernels(model: Any, engine: TreeEngine, device: torch.device, dtype: torch.dtype) -> None:
    """Triton's, as far as they give the results of plain torch."""
    notice = "The tree attention kernel is not used (%s), so training is several times slower."
    engine.sparse = _works(lambda: _try_sparse_attention(model, device, dtype), notice)
    layers = [layer for layer in model.modules() if isinstance(layer, FusedLayer) and layer.enabled]

    def try_pointwise() -> None:
        from mtrl.models.kernels.pointwise import TritonPointwise

        for layer in layers:
            layer.pointwise = TritonPointwise()
        _try_tree(model)

    is_there = model.device.type == device.type  # one that will be sharded is not
    if layers and is_there and not _works(try_pointwise, "The layers' kernels are not used (%s)."):
        for layer in layers:
            layer.pointwise = Pointwise()
    notice = "The recurrent layers' kernels are not used (%s), so they are several times slower."
    recurrent = recurrent_layers(model) if is_there else []
    if recurrent and not _works(lambda: _try_mixers(model), notice):
        for each in recurrent:
            each.mixers = Mixers()


def fastest_decoding(model: Any, plain: Decoding, capture: Capture) -> Decoding:
    """The paged kernel and graphs, as far as they give the logits of attention by blocks."""
    expected = trial_logits(model, Decoding())
    paged, graphed = Decoding(paged=True), Decoding(paged=True, capture=capture)
    notice = "The paged attention kernel is not used (%s), so sampling is many times slower."
    if not _works(lambda: _compare(model, trial_logits(model, paged), expected), notice):
        return plain

    def try_graphs() -> None:
        if model.device.type == "cuda":
            trial_logits(model, Decoding(paged=True, capture=_without_syncs), _STEPS[-1:] * 3)
        _compare(model, trial_logits(model, graphed), expected)

    works = _works(try_graphs, "CUDA graphs are not used (%s), so sampling is slower.")
    return replace(plain, paged=True, capture=capture if works else None)


def use_short_passes(model: Any, engine: TreeEngine, new_capture: Callable[[], Capture]) -> None:
    """If they give the gradient of the same passes without graphs. They need Triton's kernels."""
    if not engine.sparse or any(type(layer.mixers) is Mixers for layer in recurrent_layers(model)):
        return
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def gradient(ids: list[int]) -> Tensor:
        [(_, logprobs, _)] = engine.score([Row(ids, [2, 3]), Row([5, 9, 7, 7], [3])], 1, 1024)
        with torch.autocast(model.device.type, enabled=False):
            return torch.cat([g.flatten() for g in torch.autograd.grad(logprobs.sum(), weights)])

    def replayed(capture: Callable[[], Capture]) -> Tensor:
        engine.short_passes = ShortPasses(model, capture)
        *_, on_another_tree = map(gradient, (_SEQUENCES[1], _SEQUENCES[1], _SEQUENCES[0]))
        return on_another_tree

    def try_graphs() -> None:
        expected = replayed(lambda: _without_syncs)
        _compare(model, replayed(new_capture), expected)

    if not _works(try_graphs, "CUDA graphs are not used in training (%s), so it is slower."):
        engine.short_passes = None


def _works(trial: Callable[[], None], notice: str) -> bool:
    try:
        trial()
    except Exception as error:  # an architecture or a compiler can fail in any way
        _log.warning(notice, str(error).strip().split("\n")[0] or type(error).__name__)
        return False
    return True


def _compare(model: Any, actual: Tensor, expected: Tensor) -> None:
    error = ((actual - expected).norm() / expected.norm()).item()
    narrow = torch.is_autocast_enabled(model.device.type)
    narrow = narrow or any(weights.element_size() == 2 for weights in model.parameters())
    is_close = error <= (_LEAST_ROUNDING if narrow else 1e-4)
    if not (is_close or (narrow and error <= _TIMES_THE_ROUNDING * _rounding_error(model))):
        raise NotImplementedError("it gives other results than the plain path")


@torch.no_grad()
def _rounding_error(model: Any) -> float:
    """How far the plain path's logits move, if each layer's input moves by bf16's last bit."""
    generator = torch.Generator().manual_seed(0)

    def nudged(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        noise = torch.randn(inputs[0].shape, generator=generator).to(inputs[0].device)
        return (inputs[0] * (1 + _BF16_STEP * noise)).to(inputs[0].dtype), *inputs[1:]

    ids = torch.tensor(_SEQUENCES, device=model.device)
    plain = model(ids, use_cache=False).logits.float()
    with ExitStack() as hooks:
        for layer in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
            hooks.enter_context(layer.register_forward_pre_hook(nudged))
        moved = model(ids, use_cache=False).logits.float()
    return float((moved - plain).norm() / plain.norm())


def trial_logits(model: Any, decoding: Decoding, steps: Sequence[Sequence[int]] = _STEPS) -> Tensor:
    return _logits_at_each_step(model, TreeDecoder(model, decoding), steps)


@torch.no_grad()
def _logits_at_each_step(model: Any, decoder: Decoder, steps: Sequence[Sequence[int]]) -> Tensor:
    """Decode a few made-up episodes."""
    rng = np.random.default_rng(0)
    vocabulary = min(1000, model.get_input_embeddings().num_embeddings)
    contexts, logits = [Context([5, 9, 7], rng) for _ in steps[0]], []
    for gains in steps:
        for context, gain in zip(contexts, gains, strict=True):
            context.ids += rng.integers(vocabulary, size=gain).tolist()
        found: dict[Context, Tensor] = {}
        while waiting := [context for context in contexts if context not in found]:
            every, rows = decoder.next_logits(waiting, [[]] * len(waiting))
            found |= {c: every[own[0]] for c, own in zip(waiting, rows, strict=True) if own}
        logits += [found[context] for context in contexts]
    return torch.stack(logits)


def _without_syncs(run: Replay) -> Replay:
    """A pass that waits for the GPU cannot be captured, and trying may leave CUDA unusable."""
    if not torch.cuda.is_available():
        return run
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return run


@torch.no_grad()
def _try_tree(model: Any) -> None:
    config, device = model.config.get_text_config(), model.device
    kinds = set(getattr(config, "layer_types", None) or ())
    recurrent = recurrent_layers(model)
    if other := kinds - _ATTENDING - (_IN_HYBRIDS if recurrent else set()):
        raise NotImplementedError(f"it has layers of type {min(other)}")
    if "dynamic" in (rope := str(getattr(config, "rope_parameters", ""))) or "longrope" in rope:
        raise NotImplementedError("its positions are scaled by the length of the sequence")
    if getattr(config, "attention_types", None):
        raise NotImplementedError("it has local attention")
    if "head_dim" in (getattr(config, "per_layer_attributes", None) or ()):
        raise NotImplementedError("its heads have another width in some layers")
    expected = model(torch.tensor(_SEQUENCES, device=device), use_cache=False).logits.float()

    tree = PrefixTree()
    spans = [tree.insert(ids) for ids in _SEQUENCES]
    tree_pass = TreePass(BlockAttention(spans, device))
    states: dict[torch.nn.Module, Tensor] = {}
    chains = Chains(spans, [len(tree) - 1], device)
    tree_pass.recurrence = AlongChains(chains, keep=states.setdefault)
    with taking_trees(model.base_model):
        hidden = tree_pass.run(model.base_model, *tokens_and_depths(tree, spans, device))
    logits = finished(logits_of(model.get_output_embeddings(), hidden), *scale_and_cap(model))
    if not tree_pass.windows:
        raise NotImplementedError("it does not use the attention interface")
    if any(states.keys().isdisjoint(layer.modules()) for layer in recurrent):
        raise NotImplementedError("it does not hand the tree to its recurrent layers")
    windowed = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if windowed and tree_pass.windows == {None}:
        raise NotImplementedError("its sliding window exists only in its mask")

    _compare(model, torch.stack([logits[span.path.tolist()] for span in spans]).float(), expected)

    contexts = [Context(list(ids), np.random.default_rng(0)) for ids in _SEQUENCES]
    logits, rows = TreeDecoder(model, Decoding()).next_logits(contexts, [[]] * len(contexts))
    _compare(model, logits[[row for [row] in rows]].float(), expected[:, -1])
    if recurrent:
        for layer in _one_of_each_kind(recurrent):
            _try_branches_apart(model, layer)
        decoders = TreeDecoder(model, Decoding()), FlatDecoder(model)
        _compare(model, *(_logits_at_each_step(model, each, _SHORT_STEPS) for each in decoders))


def _one_of_each_kind(layers: list[RecurrentLayer]) -> list[RecurrentLayer]:
    return list({type(layer): layer for layer in layers}.values())


@torch.enable_grad()
def _on_two_branches(model: Any, layer: RecurrentLayer, length: int) -> tuple[Tensor, Tensor]:
    """A stem and two branches of one length: the last's outputs, and all inputs' gradients."""
    tree, width = PrefixTree(), model.config.get_text_config().hidden_size
    spans = [tree.insert([0] * length + [token] * length) for token in (1, 2)]
    noise = torch.randn(2, len(tree), width, generator=torch.Generator().manual_seed(0))
    inputs, weights = noise.to(model.get_input_embeddings().weight)
    along = AlongChains(Chains(spans, [], inputs.device))
    outputs = layer.along(along, inputs.requires_grad_()[None])[0, -length:].float()
    [gradient] = torch.autograd.grad((outputs * weights[:length]).sum(), inputs)
    return outputs.detach(), gradient.float()


def _try_branches_apart(model: Any, layer: RecurrentLayer) -> None:
    """A scan that we do not know would read across branches, which logits in bf16 may not show."""
    if _on_two_branches(model, layer, 2)[1][2:4].any():
        raise NotImplementedError("its recurrent layers have a scan of another kind")


def _try_mixers(model: Any) -> None:
    from mtrl.models.kernels.mixers import TritonMixers

    layers = _one_of_each_kind(recurrent_layers(model))
    expected = [part for layer in layers for part in _on_two_branches(model, layer, 70)]
    for layer in recurrent_layers(model):
        layer.mixers = TritonMixers()
    actual = [part for layer in layers for part in _on_two_branches(model, layer, 70)]
    for ours, plain in zip(actual, expected, strict=True):
        _compare(model, ours, plain)
    _try_tree(model)


def _try_sparse_attention(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    heads, kv_heads, dim = head_sizes(config := model.config.get_text_config())
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    sinks = torch.linspace(0, 6, heads, device=device) if has_sinks else None
    scoring = Scoring(dim**-0.5, None, getattr(config, "attn_logit_softcapping", None), sinks)
    tree = PrefixTree()
    known = tree.insert([0] * 40).path
    spans = [tree.insert([0] * 50 + [token] * 70, known) for token in (1, 2)]
    generator = torch.Generator(device).manual_seed(0)
    states = [
        torch.randn(len(tree), count, dim, generator=generator, device=device).to(dtype)
        for count in (heads, kv_heads, kv_heads)
    ]

    def output_and_gradients(kernel: Kernel) -> Tensor:
        q, k, v = (tensor.requires_grad_() for tensor in states)
        output = kernel.attend(q[len(known) :], k, v, scoring)
        gradients = torch.autograd.grad(output.square().sum(), states)
        return torch.cat([tensor.flatten().float() for tensor in (output, *gradients)])

    expected = output_and_gradients(BlockAttention(spans, device))
    error = (output_and_gradients(SparseAttention(spans, device)) - expected).norm()
    if not error <= (1e-3 if dtype == torch.float32 else 3e-2) * expected.norm():
        raise NotImplementedError("it gives other results than plain attention")
