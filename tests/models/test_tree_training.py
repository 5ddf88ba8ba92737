"""What makes the training pass fast and small: trunks, checkpointing and the attention kernels."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import load, save_model
from torch.nn.attention.flex_attention import flex_attention
from trees import ARCHITECTURES, branching_rows, gradients, padded_batch, policy_of

from mtrl.models import lora
from mtrl.models.policy import Critic
from mtrl.models.tree import attention, nodes
from mtrl.models.tree.attention import BlockAttention, Scoring, blocks_of
from mtrl.models.tree.flex_attention import FlexAttention
from mtrl.models.tree.nodes import PrefixTree, even_share, plain_batches
from mtrl.models.tree.probe import flex_fits
from mtrl.rows import Row

sequences = st.lists(st.lists(st.integers(2, 4), min_size=2, max_size=10), min_size=1, max_size=9)
on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def distinct(rows):
    return len({tuple(row.ids[:n]) for row in rows for n in range(1, len(row.ids))})


def rows_of(batch):
    return [Row(ids, list(range(len(ids) - 1, 0, -2))[::-1]) for ids in batch]


@pytest.fixture(scope="module")
def doubled(tiny):
    policy = policy_of(tiny)
    policy.model.double()
    return policy


@given(sequences, st.integers(1, 20))
def test_any_division_computes_each_node_once_and_keeps_the_gradient(doubled, batch, max_tokens):
    rows = rows_of(batch)
    expected = gradients(doubled.model, padded_batch(doubled.model, rows, 1), rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nodes, "_LEAST_TRUNK", 1)
        actual = gradients(doubled.model, doubled.engine.score(rows, 1, max_tokens), rows)
        with torch.no_grad():
            batches = list(doubled.engine.score(rows, 1, max_tokens))
    assert (actual - expected).norm() <= 1e-5 * expected.norm() + 1e-9
    assert sum(computed for *_, computed in batches) == distinct(rows)
    assert sorted(id(row) for own, *_ in batches for row in own) == sorted(map(id, rows))


@given(sequences, st.integers(1, 20), st.integers(1, 4))
def test_shares_and_single_passes_hold_every_row_once(doubled, batch, max_tokens, ranks):
    rows = rows_of(batch)
    passes = plain_batches(rows, max_tokens)
    for parts in (passes, [even_share(rows, rank, ranks) for rank in range(ranks)]):
        assert sorted(id(row) for part in parts for row in part) == sorted(map(id, rows))
    assert all(nodes.divide(own, max_tokens) == [own] for own in passes)


def test_ranks_get_equal_work_and_whole_groups():
    rows = [Row([group] * 50 + [n] * 10, [55]) for n in range(4) for group in range(8)]
    shares = [even_share(rows, rank, 4) for rank in range(4)]
    assert [distinct(share) for share in shares] == [distinct(rows) // 4] * 4


def test_a_pass_keeps_no_copy_of_its_blocks_keys(tiny, monkeypatch):
    policy, opening = policy_of(tiny), [5] * 600
    branches = [Row([*opening, *[6 + n] * 91], [690]) for n in range(20)]  # each is a block

    def bytes_that_backward_frees():
        policy.model.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            [(_, logprobs, _)] = policy.outputs(branches, 1, 10**6)
            with torch.profiler.record_function("backward"):
                logprobs.sum().backward()
        return -next(e.cpu_memory_usage for e in profile.events() if e.name == "backward")

    lean = bytes_that_backward_frees()
    monkeypatch.setattr(attention, "_has_own_backward", lambda *_: False)
    bytes_per_key = 2 * 2 * 16 * 4  # layers, key and value, width, float32
    assert bytes_that_backward_frees() - lean > len(branches) * len(opening) * bytes_per_key


@pytest.mark.parametrize("prefix_tree", [True, False])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("of", ["policy", "critic"])
def test_checkpointing_runs_layers_again_for_the_same_gradient(
    tiny, monkeypatch, of, lora_rank, prefix_tree
):
    runs = []

    def count(module, name):
        attend = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: runs.append(name) or attend(*a, **k))

    count(attention, "_attend")
    count(torch.nn.functional, "scaled_dot_product_attention")

    def gradient_and_runs(**keys):
        network = policy = policy_of(tiny, lora_rank, **keys)
        if of == "critic":
            network = Critic(policy)
            for weights in network.trainable.values():
                weights.data += 0.02 * torch.randn(weights.shape)
        runs.clear()
        for _, outputs, _ in network.outputs(branching_rows(), 1, 230):
            outputs.square().sum().backward()
        grads = [w.grad.flatten() for w in network.trainable.values() if w.grad is not None]
        return torch.cat(grads), len(runs)

    expected, _ = gradient_and_runs(prefix_tree=False)
    _, once = gradient_and_runs(prefix_tree=prefix_tree)
    actual, more = gradient_and_runs(prefix_tree=prefix_tree, gradient_checkpointing=True)
    assert (actual - expected).norm() < 1e-5 * expected.norm()
    assert more == 2 * once > 0


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gemma3_text"])
def test_the_lean_layers_give_the_gradient_of_pefts_and_the_models_own(tmp_path, monkeypatch, kind):
    folder, rows = save_model(tmp_path, kind), branching_rows(stem=20)

    def gradient_and_classes():
        model = policy_of(folder).model
        for weights in (w for w in model.parameters() if w.ndim == 1):  # norms and biases
            weights.data += 0.3 * torch.randn(weights.shape)
        layer = model.model.layers[0]
        own = ["transformers" in type(m).__module__ for m in (layer.mlp, layer.input_layernorm)]
        return gradients(model, padded_batch(model, rows, 1), rows), own

    lean, own = gradient_and_classes()
    assert own == [kind == "gemma3_text"] * 2  # which gates by GELU, and adds 1 to its norms
    monkeypatch.setattr(lora, "make_lean", lambda model: None)
    plain, _ = gradient_and_classes()
    assert 0 < (lean - plain).norm() < 1e-5 * plain.norm()


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_bf16_gradients_pass_through_trunks(tiny, monkeypatch, as_on_a_gpu):
    if as_on_a_gpu:  # the whole model is then in bf16, under autocast
        monkeypatch.setattr("mtrl.models.policy.narrows_weights", lambda *_: False)

    def gradient(**keys):
        policy, rows = policy_of(tiny, **keys), branching_rows()
        return gradients(policy.model, policy.outputs(rows, 1, 230), rows)

    exact = gradient(prefix_tree=False)
    for keys in ({}, {"gradient_checkpointing": True}):
        assert (gradient(precision="bf16", **keys) - exact).norm() < 0.05 * exact.norm()


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    "scoring", [Scoring(0.3), Scoring(0.3, 7), Scoring(0.3, 7, 2.0, torch.arange(4.0))]
)
@pytest.mark.parametrize("past", [0, 150])
def test_flex_attention_sees_what_the_blocks_see(past, scoring):
    """Forward only: on a CPU it has no backward."""
    (tree, spans), cpu = sorted_spans([r.ids for r in branching_rows()], past), torch.device("cpu")
    q, k, v = (
        torch.from_numpy(np.random.default_rng(n).normal(size=(len(tree), heads, 16))).float()
        for n, heads in enumerate((4, 2, 2))
    )
    flex, blocks = (
        kernel.attend(q[past:], k, v, scoring)
        for kernel in (FlexAttention(spans, cpu), BlockAttention(spans, cpu))
    )
    torch.testing.assert_close(flex, blocks, atol=1e-5, rtol=0)


def sorted_spans(batch, past=0):
    tree, every = PrefixTree(), sorted(batch)
    known = tree.insert(every[0][:past]).path
    return tree, [span for ids in every if len((span := tree.insert(ids, known)).nodes)]


@given(st.integers(0, 999), st.sampled_from([None, 5, 200]), st.sampled_from([0, 140]))
def test_the_block_mask_skips_and_trusts_only_what_it_may(seed, window, past):
    rng = np.random.default_rng(seed)
    batch = [
        [0] * 150 + np.repeat(rng.integers(2, size=3), rng.integers(1, 200)).tolist()
        for _ in "abcd"
    ]
    _, spans = sorted_spans(batch, past)
    mask = FlexAttention(spans, torch.device("cpu")).mask(window)
    queries, keys = map(torch.arange, mask.seq_lengths)
    sees = mask.mask_mod(0, 0, queries[:, None], keys)
    [block] = blocks_of(spans, 10**12, max_queries=10**6)
    assert (sees[: block.queries, block.keys].numpy() == block.visible(window)).all()
    assert sees.any(1).all()  # or a row of padding would be NaN
    by_block = sees.view(len(queries) // 128, 128, -1, 128)
    for row, (some, every) in enumerate(
        zip(by_block.any((1, 3)), by_block.all((1, 3)), strict=True)
    ):
        partial = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        whole = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        assert whole == every.nonzero()[:, 0].tolist()
        needed = (some & ~every).nonzero()[:, 0].tolist()
        assert set(needed) <= set(partial) if window else needed == partial


@pytest.mark.parametrize("cap", [None, 50.0])
def test_flex_attention_compiles_one_graph_for_every_pass(monkeypatch, cap):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *given: [
            next(t for t in given if getattr(t, "ndim", 0) == 4 and t.is_floating_point())
        ]

    compiled = torch.compile(flex_attention, backend=backend, fullgraph=True)
    monkeypatch.setattr("mtrl.models.tree.flex_attention.flex_attention", compiled)
    for length, past, window in product((3, 100, 127, 300, 900), (0, 1, 128), (None, 7)):
        tree, spans = sorted_spans([[0] * 128 + [n] * length for n in (1, 2)], past)
        q, k, v = (torch.zeros(len(tree), heads, 16) for heads in (4, 2, 2))
        FlexAttention(spans, torch.device("cpu")).attend(q[past:], k, v, Scoring(0.3, window, cap))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_where_flex_attention_cannot_train_that_is_said(tiny, caplog):
    assert not flex_fits(load(tiny).model, torch.device("cpu"), torch.float32)
    assert "FlexAttention is not used" in caplog.text


@pytest.mark.gpu
@on_cuda
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_flex_gradients_equal_the_flat_ones_on_cuda(tmp_path, kind, checkpointing):
    folder, rows = save_model(tmp_path, kind, head_dim=64, **ARCHITECTURES[kind]), branching_rows()
    keys = {"device": "cuda", "precision": "fp32"}
    flex = policy_of(folder, gradient_checkpointing=checkpointing, **keys)
    flat = policy_of(folder, prefix_tree=False, **keys)
    assert flex.engine.flex
    expected = gradients(flat.model, flat.outputs(rows, 1, 1), rows)
    for max_tokens in (10_000, 230):
        actual = gradients(flex.model, flex.outputs(rows, 1, max_tokens), rows)
        assert (actual - expected).norm() < 1e-3 * expected.norm()
