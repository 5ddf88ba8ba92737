"""Soft caps, sinks and recurrent layers on the prefix tree, against the model's own forward."""

import numpy as np
import pytest
import torch
from model_kinds import ON_THE_TREE, WITHOUT_KERNELS
from tiny_models import load, save_model
from torch.optim.optimizer import register_optimizer_step_pre_hook
from training import log_of
from trees import branching_rows, draw, gradients, padded_batch, policy_of

import mtrl
from mtrl.models.engine import Context, FlatEngine
from mtrl.models.tree import attention, probe, recurrence
from mtrl.models.tree import decoder as tree_decoder
from mtrl.models.tree.decoder import Decoding, TreeDecoder
from mtrl.models.tree.engine import TreeEngine
from mtrl.rows import Row

FIVE = ["gemma2", "gpt_oss", "lfm2", "qwen3_5_text", "granitemoehybrid"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(kind):
        if kind not in folders:
            settings = (ON_THE_TREE | WITHOUT_KERNELS)[kind] | {"initializer_range": 0.1}
            folders[kind] = save_model(tmp_path_factory.mktemp(kind), kind, **settings)
        return folders[kind]

    return folder_of


def assert_has_the_flat_gradient(policy, rows, *sizes):
    assert isinstance(policy.engine, TreeEngine)
    expected = gradients(policy.model, padded_batch(policy.model, rows, 0.7), rows)
    for max_tokens in sizes:
        actual = gradients(policy.model, policy.engine.score(rows, 0.7, max_tokens), rows)
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", ON_THE_TREE | WITHOUT_KERNELS)
def test_every_weight_gets_the_flat_gradient_in_one_pass_and_through_trunks(saved, kind):
    policy = policy_of(saved(kind), 0, precision="fp32")
    assert_has_the_flat_gradient(policy, branching_rows(stem=100), 10_000, 130)


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "granitemoehybrid"])
def test_a_recurrent_layer_reads_each_node_once_in_one_call(saved, kind):
    policy, rows, seen = policy_of(saved(kind), 0), branching_rows(stem=20), []
    [layer] = recurrence.recurrent_layers(policy.model)
    layer.out_proj.register_forward_hook(lambda _, x, __: seen.append(x[0].shape[1]))
    [(_, _, nodes)] = policy.engine.score(rows, 1, 1000)
    assert seen == [nodes]


def test_states_pass_through_checkpointed_layers_and_trunks_of_one_token(saved, monkeypatch):
    monkeypatch.setattr("mtrl.models.tree.engine._PASS_COST_ON_A_CPU", 1)
    policy = policy_of(saved("granitemoehybrid"), 0, precision="fp32", gradient_checkpointing=True)
    policy.model.config.use_cache = False
    every = [[5, 6, 7, a, b, b, 9, 9] for a in (8, 9) for b in (3, 4)] + [[5, 6, 7, 4, 4]]
    assert_has_the_flat_gradient(policy, [Row(ids, [2, len(ids) - 1]) for ids in every], 1, 100)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_caps_and_sinks_are_exact_as_a_gpu_computes_them_without_triton(saved, monkeypatch, kind):
    monkeypatch.setattr(attention, "_has_own_backward", lambda *_: False)
    policy = policy_of(saved(kind), 0, precision="fp32")
    assert_has_the_flat_gradient(policy, branching_rows(stem=20), 10_000)


@pytest.mark.parametrize("kind", FIVE)
def test_a_run_on_the_tree_takes_the_flat_runs_gradient(saved, coin, tmp_path, caplog, kind):
    def gradient(out, **keys):
        seen = []

        def note(optimizer, *_):
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            seen.extend(weight.grad.flatten().clone() for weight in weights)

        keys |= {"tasks_per_step": 2, "group_size": 2, "max_turn_tokens": 4, "eval_episodes": 1}
        keys |= {"warmup": 0, "steps": 1, "updates_per_step": 1, "precision": "fp32"}
        with register_optimizer_step_pre_hook(note):
            mtrl.train(coin, trainer="training:by_parity", model=saved(kind), out=out, **keys)
        [step] = log_of(out, "metrics.jsonl", "train")
        assert step["ratio_gap"] < 1e-5
        return torch.cat(seen)

    on_the_tree, flat = gradient(tmp_path / "tree"), gradient(tmp_path / "flat", prefix_tree=False)
    assert "cannot run as a prefix tree" not in caplog.text
    assert (on_the_tree - flat).norm() < 1e-5 * flat.norm()


@pytest.mark.parametrize("kind", FIVE)
def test_in_bf16_the_tree_is_taken_and_scores_what_it_sampled(saved, monkeypatch, kind):
    monkeypatch.setattr("mtrl.models.policy.narrows_weights", lambda *_: False)  # as on a GPU
    policy = policy_of(saved(kind), precision="bf16")
    assert isinstance(policy.engine, TreeEngine)
    with policy.sampler() as sampler:
        tokens, sampled = zip(*draw(sampler, [[5, 6, 7]], 4)[0], strict=True)
    [(_, scored, _)] = policy.outputs([Row([5, 6, 7, *tokens], [3, 4, 5, 6])], 1, 100)
    scored.sum().backward()
    assert scored.tolist() == pytest.approx(sampled, abs=0.05)


@pytest.mark.parametrize("cache_bytes", [None, 5000], ids=["roomy", "evicting"])
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "granitemoehybrid", "kimi_linear"])
@torch.no_grad()
def test_episodes_that_fork_pause_and_end_get_their_own_logits(
    saved, monkeypatch, kind, cache_bytes
):
    monkeypatch.setattr(tree_decoder, "_PASS_ON_A_CPU", 16)
    model, rng = load(saved(kind), None, precision="fp32").model, np.random.default_rng(0)
    decoder = TreeDecoder(model, Decoding(cache_bytes=cache_bytes))
    contexts = [Context(list(range(3, length)), rng) for length in (25, 25, 6, 12)]
    for _ in range(14):
        awake = [context for context in contexts if rng.random() < 0.8] or contexts
        logits, rows = decoder.next_logits(awake, [[3, 4]] * len(awake))
        for context, its_rows in zip(awake, rows, strict=True):
            for row in its_rows:
                alone = model(torch.tensor([context.ids]), use_cache=False).logits[0, -1]
                torch.testing.assert_close(logits[row], alone, atol=1e-4, rtol=0)
                context.ids += rng.integers(3, 5, rng.choice([0, 1, 1, 1, 7])).tolist()
        assert len(decoder.pool.states) <= 2 * len(contexts)
        if rng.random() < 0.5:
            contexts.pop(0).in_use = False
            contexts.append(Context(contexts[0].ids[: rng.integers(1, 30)], rng))
    assert bool(decoder.pool.evictions) == bool(cache_bytes)


@torch.no_grad()
def test_a_hybrid_reads_a_prefix_once_across_groups_and_turns(saved):
    policy, computed = load(saved("qwen3_5_text"), None), []
    embeddings = policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    first, twin, second, late = (Context([*range(3, 103), n, n], None) for n in (5, 5, 6, 7))
    decoder = policy.engine.decoder()
    decoder.next_logits([first, twin, second], [[]] * 3)
    first.ids += [7] * 10
    decoder.next_logits([first], [[]])
    decoder.next_logits([late], [[]])
    assert computed == [104, 10, 2]


def test_a_scan_that_ignores_the_tree_is_caught_though_the_logits_pass(saved, monkeypatch, caplog):
    monkeypatch.delitem(recurrence._ALONG_THE_TREE, "torch_chunk_gated_delta_rule")
    monkeypatch.setattr(recurrence, "_adopted", recurrence._adopted.__wrapped__)
    monkeypatch.setattr(probe, "_compare", lambda *_: None)
    assert isinstance(load(saved("qwen3_5_text")).engine, FlatEngine)
    assert "its recurrent layers have a scan of another kind" in caplog.text


def test_one_sequence_at_a_time_keeps_count_of_positions_for_the_model(tmp_path):
    settings = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_chunk_size": 16}
    policy = load(
        save_model(tmp_path, "bamba", initializer_range=0.2, **settings), prefix_tree=False
    )
    with policy.sampler() as sampler:
        tokens, sampled = zip(*draw(sampler, [[5, 6, 7]], 4)[0], strict=True)
    [(_, scored, _)] = policy.engine.score([Row([5, 6, 7, *tokens], [3, 4, 5, 6])], 1, 100)
    assert scored.tolist() == pytest.approx(sampled, abs=1e-4)
