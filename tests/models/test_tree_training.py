"""What makes the training pass fast and small: trunks, checkpointing and blocks of attention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_kinds import ON_THE_TREE
from tiny_models import save_model
from trees import branching_rows, gradients, padded_batch, policy_of

from mtrl.models import lora
from mtrl.models.policy import Critic
from mtrl.models.tree import attention, nodes
from mtrl.models.tree.nodes import even_share, plain_batches
from mtrl.rows import Row

sequences = st.lists(st.lists(st.integers(2, 4), min_size=2, max_size=10), min_size=1, max_size=9)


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
        patch.setattr("mtrl.models.tree.engine._PASS_COST_ON_A_CPU", 1)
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
    assert all(nodes.divide(own, max_tokens, 96) == [own] for own in passes)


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


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3", "gemma3_text", "qwen3_5_text", "granitemoehybrid"]
)
def test_the_lean_layers_give_the_gradient_of_pefts_and_the_models_own(tmp_path, monkeypatch, kind):
    folder = save_model(tmp_path, kind, **ON_THE_TREE.get(kind, {}))
    rows = branching_rows(stem=20)

    def gradient_and_classes():
        model = policy_of(folder).model
        for weights in (w for w in model.parameters() if w.ndim == 1):  # norms and biases
            weights.data += 0.3 * torch.randn(weights.shape)
        parts = (m for name, m in model.named_modules() if name.endswith(("norm", "mlp")))
        own = {type(m).__name__ for m in parts if "transformers" in type(m).__module__}
        return gradients(model, padded_batch(model, rows, 1), rows), own

    lean, own = gradient_and_classes()
    assert own <= {"Gemma3MLP", "GraniteMoeHybridMLP"}  # one gates by GELU, and one has two layers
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
