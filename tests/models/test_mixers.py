"""Convolutions and scans along a tree, against their definitions taken token by token."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from twins import DEVICE, NARROW, assert_all_near, random, with_gradients

from mtrl.models.tree.chains import Chains
from mtrl.models.tree.mixers import AlongChains, Mixers, Scan
from mtrl.models.tree.nodes import ROOT, PrefixTree

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["plain", "triton"])
def mixers(request):
    if request.param == "plain":
        return Mixers()
    return pytest.importorskip("mtrl.models.kernels.mixers").TritonMixers()


def spans_after(earlier, batch):
    """Those of `batch` that an earlier pass has not computed."""
    tree = PrefixTree()
    for ids in earlier:
        tree.insert(ids)
    return [span for ids in batch if len((span := tree.insert(ids)).nodes)]


def node_by_node(spans, chains, before, advance):
    """`advance` takes a row and its parent's state, and gives its output and its own state."""
    parents = [
        pair for s in spans for pair in zip(s.nodes, [ROOT, *s.path][s.start :], strict=False)
    ]
    states, outputs = dict(zip(chains.starts, before, strict=True)), {}
    for row, (node, parent) in sorted(enumerate(parents), key=lambda entry: entry[1]):
        outputs[row], states[node] = advance(row, states[parent])
    after = [states[node] for node in chains.ends]
    return [torch.stack([outputs[row] for row in range(len(parents))]), *after]


def by_definition(inputs, row, state):
    q, k, v, g, beta = (tensor[row] for tensor in inputs[:5])
    q, k = (states.repeat_interleave(len(v) // len(k), 0)[..., None] for states in (q, k))
    state = state * g.exp()[:, None, None]
    u = beta[:, None] * (v - inputs.corrects * (k * state).sum(1))
    state = state + k * u[:, None]
    return inputs.scale * (q * state).sum(1), state


def scan_inputs(q, k, v, g, beta, corrects):
    wide = torch.promote_types(g.dtype, torch.float32)
    decays = -g.to(wide).square() * torch.logspace(-2, 0, g.shape[1], device=DEVICE)
    unit = torch.nn.functional.normalize(k + 1, dim=2)  # keys that overlap make the system hard
    return Scan(q, unit.to(k.dtype), v, decays, 2 * beta.to(wide).sigmoid(), 0.5, corrects)


def assert_scans_by_definition(mixers, spans, kept, sizes, corrects, dtype):
    chains, (groups, heads, keys, values) = Chains(spans, kept, DEVICE), sizes
    nodes = sum(len(span.nodes) for span in spans)
    shapes = *[(nodes, groups, keys)] * 2, (nodes, heads, values), *[(nodes, heads)] * 2
    tensors = random(*shapes, (len(chains.starts), heads, keys, values))

    def ours(*given):
        outputs, after = mixers.scan(scan_inputs(*given[:5], corrects), chains, given[5].float())
        return outputs, *after

    def exact(*given):
        inputs = scan_inputs(*given[:5], corrects)
        return node_by_node(spans, chains, given[5], lambda *at: by_definition(inputs, *at))

    expected = with_gradients(exact, tensors, torch.float64)
    assert_all_near(with_gradients(ours, tensors, dtype), expected, dtype)


def assert_convolves_by_definition(mixers, spans, kept, width, channels, dtype):
    chains, nodes = Chains(spans, kept, DEVICE), sum(len(span.nodes) for span in spans)
    tensors = random(
        (nodes, channels), (width, channels), (len(chains.starts), width - 1, channels)
    )

    def ours(x, weight, before):
        after = []
        along = AlongChains(chains, lambda _: before, lambda _, states: after.extend(states))
        return along.convolve(None, mixers, x, weight), *after

    def exact(x, weight, before):
        def advance(row, state):
            window = torch.cat([state, x[row, None]])
            return (window * weight).sum(0), window[1:]

        return node_by_node(spans, chains, before, advance)

    expected = with_gradients(exact, tensors, torch.float64)
    assert_all_near(with_gradients(ours, tensors, dtype), expected, dtype)


FORKED = spans_after([[1, 1]], [[1] * 72, [1] * 70 + [2], [1] * 5 + [3] * 20, [1, 4], [5] * 3])


@pytest.mark.parametrize(
    ("sizes", "corrects", "dtype"),
    [
        ((1, 2, 12, 40), True, torch.float32),
        ((2, 2, 16, 8), False, torch.float32),
        ((2, 2, 128, 64), True, NARROW),
        ((1, 3, 256, 32), False, NARROW),
    ],
)
def test_a_scan_and_its_gradients(mixers, sizes, corrects, dtype):
    assert_scans_by_definition(mixers, FORKED, {4, 30, 72}, sizes, corrects, dtype)


@pytest.mark.parametrize(("width", "dtype"), [(3, torch.float32), (4, NARROW)])
def test_a_convolution_and_its_gradients(mixers, width, dtype):
    assert_convolves_by_definition(mixers, FORKED[1:], {72, 74}, width, 1100, dtype)


@pytest.mark.parametrize("corrects", [True, False])
def test_single_steps_fork_a_slot_or_write_over_it(mixers, corrects):
    *tensors, store = random(*[(3, 1, 12)] * 2, (3, 2, 40), *[(3, 2)] * 2, (4, 2, 12, 40))
    inputs, slots = scan_inputs(*tensors, corrects), torch.tensor([[0, 0, 3], [2, 1, 3]])
    outputs, states = zip(*map(by_definition, [inputs] * 3, range(3), store[slots[0]]), strict=True)
    expected = torch.stack(outputs), torch.stack([store[0], states[1], states[0], states[2]])
    assert_all_near([mixers.step(inputs, store, slots.to(DEVICE)), store], expected, torch.float32)


SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), max_size=6)


@given(SEQUENCES, SEQUENCES, st.sets(st.integers(0, 30), max_size=4), st.randoms())
def test_any_tree_in_any_order_of_its_spans(earlier, batch, kept, shuffler):
    shuffler.shuffle(spans := spans_after(earlier, [*batch, [3, 3]]))
    assert_scans_by_definition(Mixers(), spans, kept, (1, 2, 4, 3), True, torch.float32)
    assert_convolves_by_definition(Mixers(), spans, kept, 4, 3, torch.float32)
    chains, first = Chains(spans, kept, DEVICE), 0
    plan, known = chains.by_chain(2), set(range(len(chains.starts)))
    for level in plan.levels:
        assert known >= set(level[:, 2].tolist())
        known |= set(level[:, 3].tolist())
    for start, rows in plan.chunks.tolist():
        assert start == first and 0 < rows <= 2
        first += rows
    assert known == set(range(plan.states)) and first == sum(len(span.nodes) for span in spans)
