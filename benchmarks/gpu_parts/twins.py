"""Each fast path against its plain twin. A check that is off by more than its limit fails."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor

from benchmarks.gpu_parts.models import ON_A_GPU, scripted_rows, tokens
from benchmarks.speed.jobs import Figures
from mtrl.models.engine import FlatEngine, Outputs
from mtrl.models.head import logits_of
from mtrl.models.pointwise import Pointwise
from mtrl.models.policy import Policy
from mtrl.models.tree.decoder import Decoding, TreeDecoder
from mtrl.models.tree.engine import TreeEngine
from mtrl.models.tree.graphs import CudaCapture
from mtrl.models.tree.probe import trial_logits
from mtrl.rows import Row
from mtrl.sampling.sampler import Sampler, SamplingParams
from mtrl.sampling.scheduler import run_together

_UNIT = 100 if ON_A_GPU else 10
_STEPS = ((600, 100), (100, 1), (1, 1), (1, 1), (3, 2)) if ON_A_GPU else ((9, 3), (1, 1), (3, 2))


def paths_in_use(policy: Policy) -> Figures:
    """After mtrl's own checks at the start."""
    with policy.sampler():
        engine = cast(TreeEngine, policy.engine)
    paths = {
        "paged_attention": engine.decoding.paged,
        "cuda_graphs": bool(engine.decoding.capture),
        "training_graphs": bool(engine.short_passes),
        "tree_attention": engine.sparse,
        "layer_kernels": type(policy.model.base_model.layers[0].pointwise) is not Pointwise,
    }
    return paths | ({"error": "a path fell back"} if ON_A_GPU and not all(paths.values()) else {})


def paged_attention(policy: Policy) -> Figures:
    """Without a GPU, in Triton's interpreter."""
    return _against_blocks(policy, Decoding(paged=True))


def cuda_graphs(policy: Policy) -> Figures:
    """Without a GPU there is only the padding: a replay runs the pass again."""
    capture: Any = CudaCapture() if ON_A_GPU else lambda run: run
    return _against_blocks(policy, Decoding(paged=True, capture=capture))


def sampled_logprobs(policy: Policy) -> Figures:
    """The whole sampler, with its merged LoRA, against the model's own forward pass."""
    with policy.sampler() as sampler:
        rows = _episodes(sampler)
    return _against_the_model(policy, rows)


def small_kv_cache(policy: Policy) -> Figures:
    """The same with room for about a third of the episodes."""
    engine, config = cast(TreeEngine, policy.engine), policy.model.config
    width = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    usual = engine.decoding
    engine.decoding = replace(usual, cache_bytes=12 * _UNIT * width * (2 if policy.bf16 else 4))
    try:
        with policy.sampler() as sampler:
            rows = _episodes(sampler)
            evictions = cast(TreeDecoder, sampler.decoder).pool.evictions
    finally:
        engine.decoding = usual
    reached = {} if evictions else {"error": "the ceiling was never reached"}
    return _against_the_model(policy, rows) | {"evictions": evictions} | reached


@torch.no_grad()
def float32_logits(policy: Policy) -> Figures:
    head = policy.model.get_output_embeddings()
    hidden = torch.randn(8, head.in_features).to(head.weight)
    with policy.autocast():
        logits = logits_of(head, hidden)
    return _difference(logits, hidden.float() @ head.weight.float().T, limit=1e-4)


def tree_gradients(policy: Policy) -> Figures:
    """With trunks, fused layers and their kernels, against one sequence at a time in float32.

    In bf16, it may be off by half as much again as one sequence at a time is.
    """
    rows = scripted_rows(groups=2, group_size=2, turns=2, unit=_UNIT // 2)
    flat = FlatEngine(policy.model)

    def gradient(batches: Outputs) -> Tensor:
        for _, logprobs, _ in batches:
            logprobs.sum().backward()
        whole = torch.cat([cast(Tensor, w.grad).flatten() for w in policy.trainable.values()])
        policy.model.zero_grad()
        return whole

    tree = gradient(policy.outputs(rows, 1, 5 * _UNIT))
    plain = gradient(policy.autocasting(flat.score(rows, 1, 1)))
    narrow = [w for w in policy.model.parameters() if w.dtype == torch.bfloat16]
    try:
        for weights in narrow:
            weights.data = weights.data.float()
        exact = gradient(flat.score(rows, 1, 1))
    finally:
        for weights in narrow:
            weights.data = weights.data.bfloat16()
    rounding = ((plain - exact).norm() / exact.norm()).item()
    return _difference(tree, exact, max(1e-4, 1.5 * rounding)) | {"of_the_plain_path": rounding}


CHECKS = (
    paths_in_use,
    paged_attention,
    cuda_graphs,
    sampled_logprobs,
    small_kv_cache,
    float32_logits,
    tree_gradients,
)


def _episodes(sampler: Sampler) -> list[Row]:
    async def episode(number: int) -> Row:
        row = Row(tokens(2 * _UNIT, 0), [])
        for turn in range(3):
            row.ids += tokens(_UNIT + number, 1, number, turn)
            params = SamplingParams(8 + number, seed=number, cache_key=f"episode {number}")
            sampled = await sampler.sample(row.ids, params)
            row.positions += range(len(row.ids), len(row.ids) + len(sampled.ids))
            row.ids += sampled.ids
            row.sampled_logprobs += sampled.logprobs
        return row

    return run_together(map(episode, range(8)))


@torch.no_grad()
def _against_the_model(policy: Policy, rows: list[Row]) -> Figures:
    batches = policy.autocasting(FlatEngine(policy.model).score(rows, 1, 1))
    plain = torch.cat([logprobs for _, logprobs, _ in batches]).cpu()
    gaps = (plain - torch.tensor([p for row in rows for p in row.sampled_logprobs])).abs()
    limit = 0.1 if policy.bf16 else 1e-4
    figures = {"mean_gap": gaps.mean().item(), "largest_gap": gaps.max().item()}
    return figures | ({} if gaps.mean() <= limit else {"error": f"the mean gap is over {limit}"})


def _against_blocks(policy: Policy, decoding: Decoding) -> Figures:
    if not ON_A_GPU and not find_spec("triton"):
        return {"skipped": "Triton is not installed"}
    with policy.sampler():
        fast, plain = (trial_logits(policy.model, way, _STEPS) for way in (decoding, Decoding()))
    return _difference(fast, plain, 0.05 if policy.bf16 else 1e-4)


def _difference(fast: Tensor, plain: Tensor, limit: float) -> Figures:
    relative = ((fast - plain).norm() / plain.norm()).item()
    verdict = {} if relative <= limit else {"error": f"the difference is over {limit}"}
    return {"relative_difference": relative, **verdict}
