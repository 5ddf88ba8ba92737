"""Soft caps, sinks and recurrent layers on the prefix tree, against the model's own forward."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_kinds import ON_THE_TREE
from tiny_models import load, save_model
from torch.optim.optimizer import register_optimizer_step_pre_hook
from training import log_of
from trees import branching_rows, draw, gradients, padded_batch, policy_of

import mtrl
from mtrl.models.engine import Context, FlatEngine
from mtrl.models.tree import attention, recurrence
from mtrl.models.tree import decoder as tree_decoder
from mtrl.models.tree.decoder import Decoding, TreeDecoder
from mtrl.models.tree.engine import TreeEngine
from mtrl.models.tree.nodes import ROOT, PrefixTree
from mtrl.models.tree.recurrence import calls_of
from mtrl.rows import Row

FIVE = ["gemma2", "gpt_oss", "lfm2", "qwen3_5_text", "granitemoehybrid"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(kind):
        if kind not in folders:
            settings = ON_THE_TREE[kind] | {"initializer_range": 0.1}
            folders[kind] = save_model(tmp_path_factory.mktemp(kind), kind, **settings)
        return folders[kind]

    return folder_of


def assert_has_the_flat_gradient(policy, rows, *sizes):
    assert isinstance(policy.engine, TreeEngine)
    expected = gradients(policy.model, padded_batch(policy.model, rows, 0.7), rows)
    for max_tokens in sizes:
        actual = gradients(policy.model, policy.engine.score(rows, 0.7, max_tokens), rows)
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", ON_THE_TREE)
def test_every_weight_gets_the_flat_gradient_in_one_pass_and_through_trunks(saved, kind):
    policy = policy_of(saved(kind), 0, precision="fp32")
    assert_has_the_flat_gradient(policy, branching_rows(stem=100), 10_000, 130)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next"])
@pytest.mark.parametrize(("length", "chunk"), [(12, 12), (70, 24)])
def test_a_delta_net_pads_a_chain_only_to_even_chunks(saved, monkeypatch, kind, length, chunk):
    policy = policy_of(saved(kind), 0, precision="fp32")
    monkeypatch.setattr(torch.linalg, "solve_triangular", Mock(wraps=torch.linalg.solve_triangular))
    list(policy.engine.score([Row([5] * (length + 1), [length])], 1, 1000))
    calls = torch.linalg.solve_triangular.call_args_list
    assert {call.args[0].shape[-1] for call in calls} == {chunk}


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
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "granitemoehybrid"])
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


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=8),
    st.sets(st.integers(0, 30), max_size=3),
    st.sampled_from([0, 4, 1000]),
    st.booleans(),
)
def test_chains_cover_the_tree_and_each_follows_the_state_that_it_needs(
    batch, kept, call_cost, in_pieces
):
    tree, parents = PrefixTree(), {}
    for ids in batch:
        path = tree.insert(ids).path.tolist()
        parents |= dict(zip(path, [ROOT, *path], strict=False))
    known, covered = {ROOT}, set()
    for chains in calls_of(parents, (), kept, call_cost, in_pieces):
        assert len({(chain.saves, chain.parent == ROOT) for chain in chains}) == 1
        assert not chains[0].saves or len({len(chain.nodes) for chain in chains}) == 1
        for chain in chains:
            assert chain.parent in known
            assert [parents[node] for node in chain.nodes] == [chain.parent, *chain.nodes[:-1]]
            assert in_pieces or not chain.saves or len(chain.nodes) > 1 or chain.nodes[0] in kept
            covered.update(chain.nodes)
        known |= {chain.nodes[-1] for chain in chains if chain.saves}
    assert covered == parents.keys()
    assert kept & covered <= known


def test_messages_of_sixty_lengths_are_read_in_six_calls():
    parents = {100 * n + k: 100 * n + k - 1 for n in range(1, 61) for k in range(1, n + 1)}
    known, ends = {100 * n for n in range(1, 61)}, {101 * n for n in range(1, 61)}
    assert [len(calls_of(parents, known, ends, 0, cut)) for cut in (False, True)] == [60, 6]


def test_a_state_without_a_gradient_is_caught_though_the_logits_are_right(
    saved, monkeypatch, caplog
):
    update = recurrence._Carried.update_recurrent_state
    monkeypatch.setattr(
        recurrence._Carried,
        "update_recurrent_state",
        lambda self, state, *rest: update(self, state.detach(), *rest),
    )
    assert isinstance(load(saved("granitemoehybrid")).engine, FlatEngine)
    assert "its recurrent layers cannot go on from a state" in caplog.text


def test_one_sequence_at_a_time_keeps_count_of_positions_for_the_model(tmp_path):
    settings = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_chunk_size": 16}
    policy = load(
        save_model(tmp_path, "bamba", initializer_range=0.2, **settings), prefix_tree=False
    )
    with policy.sampler() as sampler:
        tokens, sampled = zip(*draw(sampler, [[5, 6, 7]], 4)[0], strict=True)
    [(_, scored, _)] = policy.engine.score([Row([5, 6, 7, *tokens], [3, 4, 5, 6])], 1, 100)
    assert scored.tolist() == pytest.approx(sampled, abs=1e-4)
