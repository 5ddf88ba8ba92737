"""Training passes as CUDA graphs. Without a GPU, a replay runs the padded pass again."""

import numpy as np
import pytest
import torch
from model_kinds import ON_THE_TREE
from tiny_models import save_model
from trees import gradients, policy_of
from twins import DEVICE

from mtrl.models.engine import FlatEngine
from mtrl.models.policy import Critic
from mtrl.models.tree import chains, probe, short_passes
from mtrl.models.tree.graphs import CudaCapture
from mtrl.rows import Row

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}


@pytest.fixture
def replays(monkeypatch):
    """Triton's interpreter is slow, so the passes are smaller than usual."""
    monkeypatch.setattr(short_passes, "_LEAST_TOKENS", 16)
    monkeypatch.setattr(chains, "_MOST_CHAINS", 6)
    monkeypatch.setattr(chains, "_MOST_LEVELS", 3)
    sizes, load = [], short_passes._Graphs.load

    def counted(graphs, tree):
        sizes.append(tree.inputs.shape[1])
        load(graphs, tree)

    monkeypatch.setattr(short_passes._Graphs, "load", counted)
    return sizes


def with_graphs(folder):
    policy = policy_of(folder, device=DEVICE.type, precision="fp32")
    if DEVICE.type == "cpu":
        policy.engine.sparse = True
        for layer in probe.recurrent_layers(policy.model):
            layer.mixers = pytest.importorskip("mtrl.models.kernels.mixers").TritonMixers()
    capture = CudaCapture if DEVICE.type == "cuda" else lambda: lambda run: run
    policy.engine.short_passes = short_passes.ShortPasses(policy.model, capture)
    return policy


def forking(stem, *branches):
    rng = np.random.default_rng([stem, *branches])
    opening = rng.integers(2, 300, stem).tolist()
    every = [opening + rng.integers(2, 300, length + 1).tolist() for length in branches]
    return [Row(ids, list(range(2, len(ids), 2))) for ids in every]


def assert_learns_as_itself(policy, rows):
    actual = gradients(policy.model, policy.outputs(rows, 1, 256), rows)
    expected = gradients(policy.model, FlatEngine(policy.model).score(rows, 1, 1), rows)
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_5_text"])
def test_one_graph_serves_other_trees_and_new_weights(tmp_path, replays, kind):
    policy = with_graphs(save_model(tmp_path, kind, **HEADS, **ON_THE_TREE.get(kind, {})))
    replays.clear()
    for rows in (forking(3, 35), forking(30, 3, 2), forking(4, 20, 35, 5), forking(60, 9)):
        assert_learns_as_itself(policy, rows)
        for weights in policy.trainable.values():
            weights.data += 0.01 * torch.randn_like(weights)
    assert replays == [64, 64]  # the first shows the size, and the last is too long


def test_no_graph_is_replayed_on_weights_that_have_moved(tmp_path, replays):
    policy, rows = with_graphs(save_model(tmp_path, **HEADS)), forking(5, 4)
    replays.clear()
    for _ in range(2):
        assert_learns_as_itself(policy, rows)
    frozen = policy.model.get_input_embeddings().weight
    frozen.data, old = frozen.data.clone(), frozen.data
    old.zero_()
    assert_learns_as_itself(policy, rows)
    assert replays == [16]


def test_a_hybrids_tree_of_too_many_chains_runs_plainly(tmp_path, replays):
    policy = with_graphs(save_model(tmp_path, "lfm2", **HEADS, **ON_THE_TREE["lfm2"]))
    replays.clear()
    for rows in (forking(3, 5), forking(3, *[1] * 7), forking(3, 4, 4), forking(2, 1, 7)):
        assert_learns_as_itself(policy, rows)
    assert replays == [16, 16]


def test_passes_that_overlap_and_a_critic_keep_their_own_gradients(tmp_path, replays):
    policy, first, second = with_graphs(save_model(tmp_path, **HEADS)), forking(5, 4), forking(4, 6)
    critic, rows, flat = Critic(policy), first + second, FlatEngine(policy.model)
    critic.trainable["value_head.weight"].data += 1
    assert_learns_as_itself(policy, first)
    replays.clear()
    both = [*policy.outputs(first, 1, 256), *policy.outputs(second, 1, 256)]
    actual = gradients(policy.model, both, rows)
    expected = gradients(policy.model, flat.score(rows, 1, 1), rows)
    assert (actual - expected).norm() < 1e-5 * expected.norm() and len(replays) == 1

    policy.model.zero_grad()
    for weights in policy.trainable.values():
        weights.data *= 2
    weights, found = list(critic.trainable.values()), []
    for _ in range(2):
        [(_, values, _)] = critic.outputs(first, 1, 256)
        found.append(torch.cat([g.flatten() for g in torch.autograd.grad(values.sum(), weights)]))
    assert (found[1] - found[0]).norm() < 1e-5 * found[0].norm() and len(replays) == 2


def test_graphs_go_when_memory_is_short(tmp_path, replays):
    policy, rows = with_graphs(save_model(tmp_path, **HEADS)), forking(5, 4)
    for free in (policy.return_gpu_memory, lambda: list(policy.outputs(rows, 1, 128))):
        for _ in range(2):
            gradients(policy.model, policy.outputs(rows, 1, 256), rows)
        assert policy.engine.short_passes._graphs
        free()
        assert not policy.engine.short_passes._graphs


def test_graphs_that_keep_their_first_result_give_way(tmp_path, replays, caplog):
    def stuck(run):
        result = run()
        return lambda: result

    policy = with_graphs(save_model(tmp_path, **HEADS))
    probe.use_short_passes(policy.model, policy.engine, lambda: stuck)
    assert not policy.engine.short_passes and "not used in training (it gives other" in caplog.text
