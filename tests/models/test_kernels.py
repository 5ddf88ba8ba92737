"""The training pass's Triton kernels against plain torch. A CPU takes Triton's interpreter."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_kinds import ON_THE_TREE
from scripted import HELPERS
from tiny_models import save_model
from trees import ARCHITECTURES, branching_rows, draw, gradients, policy_of
from twins import DEVICE, NARROW, assert_all_near, random, with_gradients

from mtrl.models.engine import FlatEngine
from mtrl.models.pointwise import Pointwise
from mtrl.models.tree import sparse_attention
from mtrl.models.tree.attention import Scoring, blocks_of
from mtrl.models.tree.mixers import Mixers
from mtrl.models.tree.nodes import PrefixTree
from mtrl.models.tree.probe import use_kernels
from mtrl.models.tree.recurrence import recurrent_layers
from mtrl.models.tree.sparse_attention import SparseAttention
from mtrl.rows import Row

pytest.importorskip("triton")
from mtrl.models.kernels.mixers import TritonMixers
from mtrl.models.kernels.pointwise import TritonPointwise

pytestmark = pytest.mark.gpu


def sorted_spans(batch, past=0):
    tree, every = PrefixTree(), sorted(batch)
    known = tree.insert(every[0][:past]).path
    return tree, [span for ids in every if len((span := tree.insert(ids, known)).nodes)]


def sees(spans, window):
    """[queries, nodes]"""
    [block] = blocks_of(spans, 10**12, max_queries=10**6)
    return block.visible(window)[:, block.keys.argsort()]


@pytest.mark.parametrize(
    ("past", "heads", "kv_heads", "dim", "v_dim", "window", "cap", "has_sinks", "dtype"),
    [
        (0, 4, 2, 16, 16, None, None, False, torch.float32),
        (45, 3, 1, 24, 8, 7, None, False, torch.float32),
        (32, 2, 2, 8, 8, 40, 2.0, True, torch.float32),
        (70, 2, 1, 64, 64, None, None, True, NARROW),
        (0, 1, 1, 256, 256, 50, 5.0, False, NARROW),
    ],
)
def test_attention_and_its_gradients_are_those_of_a_masked_softmax(
    monkeypatch, past, heads, kv_heads, dim, v_dim, window, cap, has_sinks, dtype
):
    monkeypatch.setattr(sparse_attention, "_BLOCKS_IN_A_SHARE", 2)
    tree, spans = sorted_spans([row.ids for row in branching_rows(stem=75)], past)
    nodes, hidden = len(tree), ~torch.from_numpy(sees(spans, window)).to(DEVICE)
    shapes = (nodes - past, heads, dim), (nodes, kv_heads, dim), (nodes, kv_heads, v_dim)
    inputs, scale = random(*shapes, *[(heads,)] * has_sinks), dim**-0.5

    def plain(q, k, v, sinks=None):
        k, v = (states.repeat_interleave(heads // kv_heads, 1) for states in (k, v))
        scores = scale * torch.einsum("qhd,khd->hqk", q, k)
        scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
        return [torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :nodes], v)]

    def sparse(q, k, v, sinks=None):
        return [SparseAttention(spans, DEVICE).attend(q, k, v, Scoring(scale, window, cap, sinks))]

    expected = with_gradients(plain, inputs, torch.float64)
    assert_all_near(with_gradients(sparse, inputs, dtype), expected, dtype)


@given(st.integers(0, 999), st.sampled_from([None, 5, 200]), st.sampled_from([0, 140]))
def test_only_blocks_that_no_query_sees_are_skipped(seed, window, past):
    rng = np.random.default_rng(seed)
    branches = (np.repeat(rng.integers(2, size=3), rng.integers(1, 200)) for _ in range(4))
    _, spans = sorted_spans([[0] * 150 + branch.tolist() for branch in branches], past)
    needed = sees(spans, window)
    for axis in (0, 1):
        needed = np.logical_or.reduceat(needed, range(0, needed.shape[axis], 32), axis)
    visited = SparseAttention(spans, DEVICE).visible_blocks(window, 32)
    assert (visited >= needed).all() if window else (visited == needed).all()


@pytest.mark.parametrize("dtype", [torch.float32, NARROW])
def test_the_pointwise_kernels_are_their_plain_twins(dtype):
    gain, angles, of_h = random((100,), (5, 1, 6), (5, 1100))
    norm = SimpleNamespace(weight=gain, variance_epsilon=0.1)
    cos, signed_sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], 2)

    def outputs(ours, kind):
        def differentiable(x, qk):
            unit, left = ours.normalised(norm, x, kind)
            q, k = qk.split([3, 2], 1)  # as a merged layer gives them
            return unit if left is None else unit * left, *ours.rotated(q, k, cos, signed_sin)

        gate, up = random((5, 2200))[0].to(kind).chunk(2, 1)
        gated = ours.gated(gate, up), *ours.gated_backward(of_h.to(kind, copy=True), gate, up)
        return *with_gradients(differentiable, random((5, 100), (5, 5, 12)), kind), *gated

    assert_all_near(outputs(TritonPointwise(), dtype), outputs(Pointwise(), torch.float32), dtype)


def with_kernels(folder, **keys):
    policy = policy_of(folder, device=DEVICE.type, precision="fp32", **keys)
    if DEVICE.type == "cpu":
        use_kernels(policy.model, policy.engine, DEVICE, torch.float32)
    return policy


@pytest.mark.parametrize(("kind", "checkpointing"), [("qwen3", True), ("granitemoehybrid", False)])
def test_a_model_with_the_kernels_samples_and_learns_as_itself(tmp_path, kind, checkpointing):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    folder = save_model(tmp_path, kind, **heads, **ARCHITECTURES[kind])
    policy, rows = (
        with_kernels(folder, gradient_checkpointing=checkpointing),
        branching_rows(stem=9),
    )
    assert policy.engine.sparse
    assert type(policy.model.model.layers[0].pointwise) is TritonPointwise
    flat = FlatEngine(policy.model)
    actual = gradients(policy.model, policy.outputs(rows[1:4], 1, 1000), rows)
    expected = gradients(policy.model, flat.score(rows[1:4], 1, 1), rows)
    assert (actual - expected).norm() < 1e-5 * expected.norm()

    with policy.sampler() as sampler:
        tokens, sampled = zip(*draw(sampler, [[5, 6, 7]], 2)[0], strict=True)
    [(_, scored, _)] = flat.score([Row([5, 6, 7, *tokens], [3, 4])], 1, 1)
    assert scored.tolist() == pytest.approx(sampled, abs=1e-4)


@pytest.mark.parametrize("kind", ["qwen3_next", "nemotron_h"])
def test_a_hybrid_with_the_kernels_learns_as_itself_through_trunks(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("mtrl.models.tree.engine._PASS_COST_ON_A_CPU", 1)
    policy = with_kernels(save_model(tmp_path, kind, initializer_range=0.1, **ON_THE_TREE[kind]))
    assert [type(layer.mixers) for layer in recurrent_layers(policy.model)] == [TritonMixers]
    rows = branching_rows(stem=9)[1:4]
    actual = gradients(policy.model, policy.outputs(rows, 1, 40), rows)
    expected = gradients(policy.model, FlatEngine(policy.model).score(rows, 1, 1), rows)
    assert (actual - expected).norm() < 1e-5 * expected.norm()


def test_a_convolution_with_a_wrong_gradient_gives_way(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(TritonMixers, "scatter", lambda *_: None)
    policy = with_kernels(save_model(tmp_path, "lfm2", **ON_THE_TREE["lfm2"]))
    assert [type(layer.mixers) for layer in recurrent_layers(policy.model)] == [Mixers]
    assert "recurrent layers' kernels are not used" in caplog.text


def test_kernels_that_fail_their_checks_give_way(tiny, monkeypatch, caplog):
    monkeypatch.setattr(SparseAttention, "attend", lambda self, q, k, v, _: q * k.sum() * v.sum())
    monkeypatch.setattr(TritonPointwise, "gated", lambda self, gate, x: x)
    policy = with_kernels(tiny)
    assert not policy.engine.sparse and "tree attention kernel is not used" in caplog.text
    assert type(policy.model.model.layers[0].pointwise) is Pointwise
    assert "layers' kernels are not used" in caplog.text


@pytest.mark.slow
def test_the_kernels_compile_for_an_h100_within_a_consumer_gpus_shared_memory(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, HELPERS / "compile_kernels.py"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    names, shared = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert len(set(names)) == 14 and max(map(int, shared)) <= 99 * 1024
