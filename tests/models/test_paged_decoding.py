"""The GPU's decoding path, on a CPU through Triton's interpreter where there is no GPU."""

from collections import Counter
from functools import partial
from importlib.util import find_spec
from itertools import compress
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from model_kinds import ON_THE_TREE
from tiny_models import load, save_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from trees import ARCHITECTURES, draw

from mtrl.models.engine import Context
from mtrl.models.local_sampler import LocalSampler
from mtrl.models.tree import decoder as tree_decoder
from mtrl.models.tree import node_pool, paged_attention, probe, state_cache
from mtrl.models.tree.attention import Scoring
from mtrl.models.tree.decoder import Decoding, TreeDecoder
from mtrl.models.tree.graphs import BUCKETS, CudaCapture, Graphs
from mtrl.models.tree.paged_attention import PagedAttention, tiles_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed"),
]
STEPS = ((9, 12), (1, 1), (1, 2), (3, 1))


class Recording(TorchDispatchMode):
    """As a CUDA graph does, it replays the same operations on the same memory, and no Python."""

    current = None

    def __init__(self, run):
        super().__init__()
        self.calls, Recording.current = [], self
        with self:
            self.output = run()
        Recording.current, self.has_just_run = None, True  # a capture would have run nothing

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero)
        return self.note(operation, args, kwargs or {})

    def note(self, operation, args, kwargs):
        result = operation(*args, **kwargs)
        self.calls.append((operation, args, kwargs, result))
        return result

    def __call__(self):
        calls, self.has_just_run = [] if self.has_just_run else self.calls, False
        for operation, args, kwargs, result in calls:
            again = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.output


def plain_attention(q, k, v, table, places, scoring):
    """Each query has a place: its row of the table, and its depth."""
    outputs, group = [], q.shape[1] // k.shape[1]
    for query, (row, depth) in zip(q.float(), places, strict=True):
        nodes = table[row, : depth + 1][-(scoring.window or 0) :].long()
        keys, values = (states[nodes].float().repeat_interleave(group, 1) for states in (k, v))
        scores = scoring.scale * torch.einsum("hd,nhd->hn", query, keys)
        if scoring.cap:
            scores = scoring.cap * (scores / scoring.cap).tanh()
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks[:, None]], 1)
        odds = scores.softmax(1)[:, : len(nodes)]
        outputs.append(torch.einsum("hn,nhd->hd", odds, values))
    return torch.stack(outputs)


@pytest.fixture
def capture(monkeypatch):
    """Triton's interpreter is slow, so a CPU takes the twin that the kernel is tested against."""
    if DEVICE == "cuda":
        return CudaCapture()

    def attend(self, q, k, v, scoring):
        tiles = self._tiles.T.tolist()
        at = {first + n: (row, depth + n) for row, depth, size, first in tiles for n in range(size)}
        return plain_attention(q, k, v, self._table, [at[n] for n in range(len(q))], scoring)

    def as_one_operation(*args):
        if Recording.current is None:
            return attend(*args)
        with torch.utils._python_dispatch._disable_current_modes():
            return Recording.current.note(attend, args, {})

    monkeypatch.setattr(PagedAttention, "attend", as_one_operation)
    return Recording


@pytest.mark.parametrize(
    ("spans", "heads", "kv_heads", "dim", "window", "dtype", "cap", "has_sinks"),
    [
        ([(1, 199, 200), (2, 0, 1), (3, 64, 65)], 14, 2, 64, None, torch.float32, None, False),
        ([(1, 150, 170), (3, 0, 7), (2, 90, 91)], 6, 2, 24, 70, torch.float32, None, False),
        ([(2, 130, 133)], 20, 1, 8, 5, torch.float32, None, False),
        ([(1, 99, 100), (2, 30, 39)], 4, 4, 32, None, torch.float16, None, False),
        ([(1, 0, 200), (2, 0, 190), (3, 10, 150)], 2, 1, 16, 100, torch.float32, None, False),
        ([(1, 199, 200), (2, 0, 1)], 6, 2, 16, None, torch.float32, 2.0, True),
        ([(1, 60, 70), (2, 0, 3)], 6, 2, 16, 9, torch.float32, None, True),
        ([(1, 60, 70)], 2, 2, 16, None, torch.float32, 2.0, False),
    ],
    ids=["decoding", "mixed", "wide-group", "half", "prefill", "split-sinks", "sinks", "cap"],
)
def test_the_kernel_attends_to_a_querys_own_path(
    spans, heads, kv_heads, dim, window, dtype, cap, has_sinks, monkeypatch
):
    monkeypatch.setattr(paged_attention, "_programs", lambda _: 20)  # so that few queries split
    torch.manual_seed(0)
    table = torch.randperm(800).view(4, 200).int()
    k, v = torch.randn(2, 800, kv_heads, dim).to(dtype)
    places = [(row, depth) for row, start, end in spans for depth in range(start, end)]
    q = torch.randn(len(places), heads + 1, dim).to(dtype)[:, :heads]
    sinks = 3 * torch.randn(heads) if has_sinks else None
    expected = plain_attention(q, k, v, table, places, Scoring(0.3, window, cap, sinks))

    tiles = np.pad(tiles_of(np.array(spans), len(q), heads // kv_heads), ((0, 0), (0, 2)))
    table, tiles, q, k, v = tree_map(lambda t: t.to(DEVICE), (table, torch.tensor(tiles), q, k, v))
    scoring = Scoring(0.3, window, cap, sinks.to(DEVICE) if has_sinks else None)
    actual = PagedAttention(table, tiles).attend(q, k, v, scoring).float().cpu()
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", ["mistral", "gemma3_text"])
def test_graphs_of_paged_passes_give_the_models_own_logits(tmp_path, monkeypatch, capture, kind):
    """The cache and the table start small, so they move under the graphs."""
    monkeypatch.setattr(node_pool, "_LEAST_CAPACITY", 1)
    monkeypatch.setattr(tree_decoder, "_LEAST_TABLE", (1, 1))
    monkeypatch.setattr(tree_decoder, "_PASS_ON_A_CPU", 16)
    folder = save_model(
        tmp_path, kind, initializer_range=0.2, num_key_value_heads=1, **ARCHITECTURES[kind]
    )
    policy, replays = load(folder, 4, device=DEVICE, precision="fp32"), []
    decoder = TreeDecoder(policy.model, Decoding(True, capture))
    rng = np.random.default_rng(0)
    contexts = [Context([5, 9, 7], rng) for _ in range(2)]
    with policy.sampler():
        for step in range(14):
            if step == 7:
                contexts[0] = Context(contexts[1].ids[:-2], rng)
            for context in contexts:
                context.ids += rng.integers(3, 300, 9 if step == 0 else rng.integers(1, 3)).tolist()
            logits, rows = decoder.next_logits(contexts, [[]] * 2)
            replays += [graph.replay for graph in decoder._usable_graphs()._graphs.values()]
            for context, [row] in zip(contexts, rows, strict=True):
                own = policy.model(torch.tensor([context.ids], device=DEVICE)).logits[0, -1]
                torch.testing.assert_close(logits[row], own, atol=2e-4, rtol=0)
    assert 2 <= len(set(filter(None, replays))) <= 5


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss", "gemma2"])
def test_other_families_take_the_kernel_and_graphs(tmp_path, monkeypatch, capture, kind):
    monkeypatch.setattr(
        probe, "trial_logits", lambda m, d, *_, f=probe.trial_logits: f(m, d, STEPS)
    )
    folder = save_model(tmp_path, kind, initializer_range=0.1, **ON_THE_TREE[kind])
    model = load(folder, device=DEVICE, precision="fp32").model
    chosen = probe.fastest_decoding(model, Decoding(), capture)
    assert chosen.paged
    assert kind == "gpt_oss" or chosen.capture  # experts may sync


@pytest.mark.parametrize("cache_bytes", [None, 9000], ids=["roomy", "evicting"])
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "nemotron_h"])
@torch.no_grad()
def test_a_hybrid_decodes_by_graphs_while_new_messages_wait_their_turn(
    tmp_path, monkeypatch, capture, kind, cache_bytes
):
    monkeypatch.setattr(state_cache, "_STEPS_FOR_NEW_MESSAGES", 2)
    folder = save_model(tmp_path, kind, initializer_range=0.1, **ON_THE_TREE[kind])
    model, rng = load(folder, None, device=DEVICE, precision="fp32").model, np.random.default_rng(0)
    decoder, replays, waits = TreeDecoder(model, Decoding(True, capture, cache_bytes)), set(), 0
    contexts = [Context([*range(3, 9), *[n] * n], rng) for n in (3, 3, 4, 5, 6, 7, 8, 9)]
    served = Counter()
    for _ in range(24):
        logits, rows = decoder.next_logits(contexts, [[]] * len(contexts))
        replays |= {graph.replay for graph in decoder._usable_graphs()._graphs.values()}
        waits += not all(rows)
        for context, row in compress(zip(contexts, rows, strict=True), rows):
            alone = model(torch.tensor([context.ids], device=DEVICE), use_cache=False).logits
            torch.testing.assert_close(logits[row], alone[0, -1:], atol=1e-4, rtol=0)
            context.ids += rng.integers(
                3, 5, rng.integers(2, 15) if rng.random() < 0.15 else 1
            ).tolist()
            served[context] += 1
    assert waits and replays - {None} and bool(decoder.pool.evictions) == bool(cache_bytes)
    assert cache_bytes or min(served.values()) >= 8


def test_a_second_batch_starts_with_the_first_ones_room_and_captures_once(tiny, monkeypatch):
    monkeypatch.setattr(PagedAttention, "attend", lambda self, q, *_: torch.zeros_like(q))
    monkeypatch.setattr(node_pool, "_LEAST_CAPACITY", 1)
    policy, captures = load(tiny), []
    policy.engine.decoding = Decoding(True, lambda run: captures.append(run) or run)
    counts = []
    for _ in range(2):
        with policy.sampler() as sampler:
            draw(sampler, [[5], [6]], 30)
        counts.append(len(captures) - sum(counts))
    assert counts[0] > 2 and counts[1] == 1


def test_each_policy_captures_its_graphs_on_a_stream_of_its_own(monkeypatch):
    entered = MagicMock()
    fakes = {"graph_pool_handle": object, "Stream": object, "CUDAGraph": MagicMock}
    for name, fake in (fakes | {"stream": entered, "mem_get_info": lambda: (1e11, 1e11)}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    first, second = CudaCapture(), CudaCapture()
    for capture in (first, first, second):
        capture(lambda: None)
    streams = [call.args[0] for call in entered.call_args_list]
    assert streams[0] is streams[1] is not streams[2]


def test_a_larger_graph_serves_until_a_size_has_earned_its_own():
    graphs = Graphs(lambda run: run, torch.device("cpu"))
    for size in (64, 512):
        graphs.run(lambda inputs: inputs, np.zeros((7, size), np.int64))
    assert [graphs.size_for(tokens) for tokens in (70, 200, 600, 5000)] == [96, 512, 768, None]
    assert [graphs.size_for(5) for _ in range(32)] == [64] * 30 + [8] * 2


def test_a_step_waits_once_and_uploads_no_more_for_longer_episodes(tiny, monkeypatch):
    monkeypatch.setattr(PagedAttention, "attend", lambda self, q, *_: torch.zeros_like(q))
    policy, from_numpy = load(tiny), torch.from_numpy

    def one_step(length):
        decoder = TreeDecoder(policy.model, Decoding(True, lambda run: run))
        sampler, sent, fetched = LocalSampler(decoder, guesses=False), [], []
        contexts = [Context([n] * length, np.random.default_rng(n)) for n in range(5, 45)]
        sampler.draw(contexts)
        for context in contexts:
            context.ids.append(7)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "from_numpy", lambda a: sent.append(a.size) or from_numpy(a))
            for name in ("cpu", "tolist", "item", "__bool__", "__int__", "__index__"):
                own = partial(
                    lambda f, n, t: fetched.append(n) or f(t), getattr(torch.Tensor, name)
                )
                patch.setattr(torch.Tensor, name, lambda t, n=name, own=own: own(n, t))
            sampler.draw(contexts)
        return sent, fetched

    with torch.no_grad():
        (short, fetched), (long, _) = one_step(4), one_step(100)
    assert fetched == ["cpu"]
    assert short == long
    assert 7 * 48 in short
    assert 48 in BUCKETS


@pytest.mark.parametrize(
    ("fault", "notice", "paged", "graphs"),
    [
        (None, None, True, True),
        (
            "wrong kernel",
            "paged attention kernel is not used (it gives other results",
            False,
            False,
        ),
        ("no compiler", "paged attention kernel is not used (no compiler)", False, False),
        ("stale graph", "CUDA graphs are not used (it gives other results", True, False),
    ],
)
def test_a_fast_path_that_fails_its_check_gives_way(
    tmp_path, monkeypatch, caplog, capture, fault, notice, paged, graphs
):
    def no_compiler(*_):
        raise RuntimeError("no compiler\nand a long story")

    def stale(run):
        output = run()
        return lambda: output

    monkeypatch.setattr(
        probe, "trial_logits", lambda m, d, *_, f=probe.trial_logits: f(m, d, STEPS)
    )
    if fault == "wrong kernel":
        monkeypatch.setattr(PagedAttention, "attend", lambda self, q, *_: torch.zeros_like(q))
    elif fault == "no compiler":
        monkeypatch.setattr(PagedAttention, "attend", no_compiler)
    model = load(save_model(tmp_path, num_hidden_layers=1), device=DEVICE, precision="fp32").model
    given = stale if fault == "stale graph" else capture
    chosen = probe.fastest_decoding(model, Decoding(cache_bytes=5e6), given)
    assert (chosen.paged, bool(chosen.capture), chosen.cache_bytes) == (paged, graphs, 5e6)
    assert notice in caplog.text if notice else not caplog.text
