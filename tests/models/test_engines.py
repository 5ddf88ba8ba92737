"""The prefix tree against the model's own forward pass."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import load, save_model
from trees import ARCHITECTURES, branching_rows, draw, gradients, padded_batch, policy_of

from mtrl.models.engine import Context, FlatEngine, log_probabilities
from mtrl.models.local_sampler import LocalSampler, quantiles
from mtrl.models.tree.attention import blocks_of
from mtrl.models.tree.engine import TreeEngine
from mtrl.models.tree.nodes import PrefixTree
from mtrl.rows import Row

sequences = st.lists(st.lists(st.integers(2, 4), min_size=2, max_size=12), min_size=1, max_size=6)


def test_the_worked_example_of_packing():
    tree = PrefixTree()
    spans = [tree.insert(ids) for ids in ([1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 6])]
    [block] = blocks_of(spans, call_cost=1000)
    assert tree.tokens == [1, 2, 3, 4, 5, 6]
    assert [depth for span in spans for depth in span.depths] == [0, 1, 2, 3, 3, 2]
    assert block.keys[block.visible(None)[-1]].tolist() == [0, 1, 5]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_tree_gradients_equal_the_flat_batchs(tmp_path, monkeypatch, kind, lora_rank):
    policy = policy_of(save_model(tmp_path, kind, **ARCHITECTURES[kind]), lora_rank)
    model, tree, rows = policy.model.double(), policy.engine, branching_rows(stem=100)
    assert isinstance(tree, TreeEngine)
    monkeypatch.setattr("mtrl.models.head._LOGITS_PER_CHUNK", 5000)
    monkeypatch.setattr("mtrl.models.head._SLICE_ON_A_CPU", 5000)

    expected = gradients(model, padded_batch(model, rows, 0.7), rows)
    # Only GPT-2 stays in float64 throughout; the others round to float32 in their norms.
    tolerance = 1e-12 if kind == "gpt2" else 1e-6
    for engine, max_tokens in ((tree, 10_000), (tree, 130), (FlatEngine(model), 1)):
        actual = gradients(model, engine.score(rows, 0.7, max_tokens), rows)
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.fixture(scope="module")
def engines(tiny):
    return load(tiny).engine, load(tiny, prefix_tree=False).engine


@given(sequences)
def test_a_rows_logprobs_do_not_depend_on_its_neighbours(engines, batch):
    tree, flat = engines
    [(rows, together, computed)] = tree.score(
        [Row(ids, list(range(1, len(ids)))) for ids in batch], 1, 1000
    )
    alone = torch.cat([logprobs for _, logprobs, _ in flat.score(rows, 1, 1)])
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)
    assert computed == len({tuple(ids[:n]) for ids in batch for n in range(1, len(ids))})


def test_an_observation_is_attended_to_but_has_no_logits(tiny):
    policy, heads = load(tiny), []
    policy.model.lm_head.register_forward_hook(lambda _, states, __: heads.append(len(states[0])))
    rows = [Row([5, 6, seen, 8, 9], [1, 4]) for seen in (7, 70)]
    first, second = (next(policy.engine.score([row], 1, 100))[1] for row in rows)
    assert first[0] == second[0]
    assert first[1] != second[1]
    assert heads == [2, 2]


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral", "gemma3_text"])
def test_the_cached_guessing_sampler_draws_what_the_plain_one_does(tmp_path, kind, temperature):
    folder = save_model(tmp_path, kind, initializer_range=0.3, **ARCHITECTURES[kind])
    prompts = [row.ids for row in branching_rows(stem=20)[::2]]  # the last repeats the first
    with load(folder, 4).sampler() as sampler:
        fast = np.array(draw(sampler, prompts, 25, temperature))
    with load(folder, 4, prefix_tree=False).sampler() as sampler:
        plain = np.array(draw(sampler, prompts, 25, temperature))
    np.testing.assert_allclose(fast, plain, atol=1e-4)


def test_a_shared_prefix_is_computed_once_and_kept_across_turns(tiny):
    policy, computed = load(tiny), []
    embeddings = policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    contexts = [Context([*range(3, 103), last], None) for last in (5, 5, 6)]
    decoder = policy.engine.decoder()
    with torch.no_grad():
        decoder.next_logits(contexts, [[]] * 3)
        contexts[0].ids += [7] * 10
        decoder.next_logits(contexts[:1], [[]])
    assert computed == [102, 10]


def test_a_checkpoints_generation_settings_are_ignored(tmp_path):
    hidden = {"do_sample": True, "top_k": 1, "temperature": 0.01, "repetition_penalty": 2.0}
    with load(save_model(tmp_path, generation=hidden)).sampler() as sampler:
        assert len({draws[0][0] for draws in draw(sampler, [[5, 6]] * 2000, 1)}) > 300


@given(st.integers(0, 99), st.integers(1, 700))
def test_a_draw_is_where_the_running_sum_passes_its_random_number(seed, vocabulary):
    rng = np.random.default_rng(seed)
    weights = torch.from_numpy(rng.dirichlet([0.05] * vocabulary, 3)).float()
    shares = torch.from_numpy(np.c_[rng.random((3, 20)), [0] * 3, [1 - 2**-53] * 3])
    tokens = quantiles(weights, torch.arange(3).repeat_interleave(22), shares.flatten()).view(3, 22)
    own, ends = weights.gather(1, tokens), weights.double().cumsum(1).gather(1, tokens)
    assert (own > 0).all()
    assert ((ends - own - 1e-6 <= shares) & (shares <= ends + 1e-6)).all()


def test_a_token_too_rare_for_float32_can_still_be_drawn():
    shares = torch.tensor([0.5 - 1e-9, 0.5, 0.5 + 1e-9], dtype=torch.float64)
    rows = torch.zeros(3, dtype=torch.int64)
    assert quantiles(torch.tensor([[0.5, 1e-10, 0.5]]), rows, shares).tolist() == [0, 1, 2]


def test_packed_weights_sample_what_the_trainer_scores(tmp_path):
    policy = load(save_model(tmp_path, "qwen2", hidden_size=256, head_dim=64), lora_rank=4)
    for weights in policy.model.parameters():
        weights.data += 0.02 * torch.randn(weights.shape, generator=torch.Generator())
    with policy.sampler() as sampler:
        tokens, sampled = zip(*draw(sampler, [[5, 6, 7]], 4)[0], strict=True)
    [(_, scored, _)] = policy.engine.score([Row([5, 6, 7, *tokens], [3, 4, 5, 6])], 1, 100)
    assert scored.tolist() == pytest.approx(sampled, abs=1e-4)


def test_temperature_shapes_both_the_draws_and_their_logprobs():
    class Fixed:
        def next_logits(self, contexts, guesses):
            return torch.tensor([[2.0, 0.0]]), [[0]] * len(contexts)

    draws = [own[0] for own in draw(LocalSampler(Fixed()), [[1]] * 4000, 1, 2)]
    assert dict(draws)[0] == pytest.approx(-0.3133, abs=1e-4)
    assert dict(draws)[0] == log_probabilities(torch.tensor([2.0, 0.0]), 2)[0]
    assert np.mean([token == 0 for token, _ in draws]) == pytest.approx(0.731, abs=0.02)


def test_a_model_that_cannot_take_a_tree_still_samples_and_scores(tmp_path, caplog):
    policy = load(save_model(tmp_path, "mamba", state_size=4, head_dim=None))
    assert isinstance(policy.engine, FlatEngine)
    assert "cannot run as a prefix tree" in caplog.text
    with policy.sampler() as sampler:
        tokens, sampled = zip(*draw(sampler, [[5, 6, 7]], 4)[0], strict=True)
    [(_, scored, _)] = policy.engine.score([Row([5, 6, 7, *tokens], [3, 4, 5, 6])], 1, 100)
    assert scored.tolist() == pytest.approx(sampled, abs=1e-4)
