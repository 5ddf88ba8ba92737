"""Decoding against the memory's bandwidth, and the training pass against the arithmetic rate."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import cast

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_parts.models import DEVICE, ON_A_GPU, scripted_rows, tokens
from benchmarks.speed.jobs import Figures
from benchmarks.speed.work import Work, clock, matmul_rate
from mtrl.config.commands import TrainConfig
from mtrl.models.engine import Context
from mtrl.models.head import target_logprobs
from mtrl.models.memory import peak_mb
from mtrl.models.policy import Policy
from mtrl.models.products import is_plain_linear
from mtrl.models.tree.decoder import TreeDecoder
from mtrl.models.tree.engine import TreeEngine
from mtrl.rows import Row
from mtrl.trainers.learner import Learner
from mtrl.trainers.losses import supervised_loss

_EPISODES, _LENGTH, _UNIT = (64, 2000, 100) if ON_A_GPU else (8, 200, 10)
_STEPS = 50


def decoding(policy: Policy) -> Figures:
    """No two episodes share a token. The floor is to read the weights and the cache once a step."""
    _forget_the_peak()
    contexts = [Context(tokens(_LENGTH, n), np.random.default_rng(n)) for n in range(_EPISODES)]
    with policy.sampler() as sampler:

        def step() -> None:
            for context, draws in zip(contexts, sampler.draw(contexts), strict=True):
                context.ids.append(draws[0][0])

        prefill = _seconds(step)
        _seconds(step, 3)  # its graph is captured
        seconds, cache = _seconds(step, _STEPS), cast(TreeDecoder, sampler.decoder).cache
        cached = cache.nbytes / cache.capacity * _EPISODES * (_LENGTH + _STEPS // 2)
        peak = peak_mb(DEVICE)
    linears = (m for name, m in policy.model.named_modules() if "lora_" not in name)
    weights = sum(layer.weight.nbytes for layer in linears if is_plain_linear(layer))
    bandwidth = _bandwidth()
    return {
        "shape": f"{_EPISODES}x{_LENGTH}",
        "prefill_tokens_per_second": _EPISODES * _LENGTH / prefill,
        "tokens_per_second": _EPISODES / seconds,
        "ms_per_step": 1e3 * seconds,
        "bandwidth_gb_per_second": bandwidth / 1e9,
        "times_the_floor": seconds / ((weights + cached) / bandwidth),
        "peak_memory_mb": peak,
    }


def training(policy: Policy) -> Figures:
    """Forward and backward over 4 groups of 8 episodes of 4 turns."""
    rows, max_tokens = scripted_rows(4, 8, turns=4, unit=_UNIT), policy.pass_tokens

    def tree_pass() -> None:
        for _, logprobs, _ in policy.outputs(rows, 1, max_tokens):
            logprobs.sum().backward()

    _forget_the_peak()
    _seconds(tree_pass)
    seconds, peak = _seconds(tree_pass), peak_mb(DEVICE)
    at_once = max(1, max_tokens // len(rows[0].ids))
    _padded_pass(policy, rows[:at_once], at_once)
    padded = _seconds(lambda: _padded_pass(policy, rows, at_once))
    policy.model.zero_grad()
    work, rate = Work.of(rows), matmul_rate(DEVICE, policy.bf16, for_seconds=1)
    return {
        "distinct_tokens_per_second": work.tokens / seconds,
        "matmul_tflops": rate / 1e12,
        "share_of_matmul": work.flops(policy.model, backward=True) / seconds / rate,
        "speedup_over_padded": padded / seconds,
        "distinct_share": work.tokens / sum(len(row.ids) - 1 for row in rows),
        "peak_memory_mb": peak,
    }


def short_update(policy: Policy) -> Figures:
    """An optimiser's step on two demonstrations of 400 tokens, as a default run takes many."""
    engine, rows = cast(TreeEngine, policy.engine), scripted_rows(2, 1, turns=2, unit=_UNIT // 2)
    learner, graphs, figures = Learner(policy, TrainConfig()), engine.short_passes, Figures()

    def update() -> None:
        learner.update(rows, supervised_loss, len(rows), learning_rate=0)

    for name, in_use in (("ms_without_graphs", None), ("ms", graphs)):
        engine.short_passes = in_use
        _seconds(update, 2)
        figures[name] = 1e3 * _seconds(update, 5)
    return figures


def _padded_pass(policy: Policy, rows: list[Row], at_once: int) -> None:
    """The rows are equally long, so it needs no mask and wastes no token. It has mtrl's head."""
    body, head = policy.model.base_model, policy.model.get_output_embeddings()
    flash = ON_A_GPU and policy.bf16
    for first in range(0, len(rows), at_once):
        ids = torch.tensor([row.ids for row in rows[first : first + at_once]], device=DEVICE)
        positions = torch.tensor(rows[0].positions, device=DEVICE)
        with policy.autocast(), sdpa_kernel(SDPBackend.FLASH_ATTENTION) if flash else nullcontext():
            hidden = body(ids, use_cache=False).last_hidden_state[:, positions - 1]
            logprobs = target_logprobs(
                head, None, 1, hidden.flatten(0, 1), ids[:, positions].flatten()
            )
        logprobs.sum().backward()


def _bandwidth() -> float:
    """Bytes read and written in a second, by a large copy."""
    source, target = torch.zeros(2, 2**30 if ON_A_GPU else 2**27, dtype=torch.uint8, device=DEVICE)
    _seconds(lambda: target.copy_(source))
    return float(2 * source.nbytes / _seconds(lambda: target.copy_(source), 10))


def _seconds(action: Callable[[], object], times: int = 1) -> float:
    started = clock(DEVICE)
    for _ in range(times):
        action()
    return (clock(DEVICE) - started) / times


def _forget_the_peak() -> None:
    if ON_A_GPU:
        torch.cuda.reset_peak_memory_stats()
