"""The built-in sampler: whole turns, the KV cache's ceiling, and the merged LoRA."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from scripted import roll_out
from tiny_models import load, save_model
from trees import policy_of

from mtrl.models.engine import Context
from mtrl.models.merging import _dithered
from mtrl.models.tree import node_pool
from mtrl.models.tree.node_pool import NodePool
from mtrl.rollouts.limits import Limits
from mtrl.sampling.sampler import SamplingParams, StopRules
from mtrl.sampling.scheduler import run_together


def turns(policy, requests, version=None):
    with policy.sampler(version) as sampler:
        return run_together(sampler.sample(*request) for request in requests)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return policy_of(save_model(tmp_path_factory.mktemp("peaked"), initializer_range=0.3))


def test_turns_sampled_together_equal_those_sampled_alone(policy):
    requests = [
        ([5, 6, 7 + n % 2], SamplingParams(4 + n, temperature=n % 3 * 0.7, seed=n))
        for n in range(6)
    ]
    for request, both in zip(requests, turns(policy, requests, version=3), strict=True):
        [alone], (prompt, params) = turns(policy, [request]), request
        ids = torch.tensor([prompt + both.ids])
        logprobs = (policy.model(ids).logits[0, 2:-1] / (params.temperature or 1)).log_softmax(1)
        assert (both.ids, both.version) == (alone.ids, 3)
        assert len(both.ids) == params.max_tokens
        assert both.logprobs == pytest.approx(logprobs[:, both.ids].diag().tolist(), abs=1e-4)


def test_a_turn_ends_at_a_stop_id_or_by_stop_rules_that_were_sent_as_json(policy):
    [whole] = turns(policy, [([5, 6], SamplingParams(9, seed=[1, 2], stream=(3,)))])
    by_id = SamplingParams(9, stop_ids=frozenset({whole.ids[2]}), seed=[1, 2], stream=(3,))
    rules = StopRules({"turn_tokens": 9}, texts=[policy.renderer.decode(whole.ids[3:5])])
    by_text = SamplingParams(9, stop_rules=rules, seed=[1, 2], stream=(3,), cache_key="a chat")
    wire = TypeAdapter(list[SamplingParams])
    sent = wire.validate_json(wire.dump_json([by_id, by_text]))
    assert sent == [by_id, by_text]
    ended = turns(policy, [([5, 6], params) for params in sent])
    assert [turn.ids for turn in ended] == [whole.ids[:3], whole.ids[:5]]


def test_the_next_turn_finds_its_past_in_the_cache(tiny):
    policy, computed = load(tiny), []
    embeddings = policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))

    async def episode(sampler):
        ids, params = list(range(3, 103)), SamplingParams(1, cache_key="an episode")
        ids += (await sampler.sample(ids, params)).ids + [2] * 9  # which it cannot draft from
        await sampler.sample(ids, params)

    with policy.sampler() as sampler:
        run_together([episode(sampler)])
    assert computed == [100, 10]


def test_weights_that_have_diverged_are_an_error(tiny):
    policy = load(tiny)
    policy.model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(FloatingPointError, match="diverged"):
        turns(policy, [([5, 6], SamplingParams(3))])


@pytest.mark.parametrize(("room", "branching"), [(1.3, False), (1.3, True), (0.5, False)])
def test_under_a_small_ceiling_the_same_episodes_are_played(warmed, coin, caplog, room, branching):
    def play(**keys):
        policy, decoders = load(f"{warmed}/model", **keys), []
        make = policy.engine.decoder
        policy.engine.decoder = lambda: decoders.append(make()) or decoders[-1]
        with policy.sampler() as sampler:
            given = partial(gym.make, coin), sampler, policy.renderer, Limits(32), range(6), 4, 64
            episodes = roll_out(*given, temperature=1.5, branching=branching)
        return [episode.turns for episode in episodes], decoders[0]

    expected, free = play()
    longest = max(sum(len(t.prompt_ids) + len(t.ids) for t in turns) for turns in expected)
    ceiling = room * longest * free.cache.nbytes / free.cache.capacity
    actual, limited = play(kv_cache_gb=ceiling / 1e9)
    for own, theirs in zip(actual, expected, strict=True):
        assert [turn.ids for turn in own] == [turn.ids for turn in theirs]
        assert own[-1].logprobs == pytest.approx(theirs[-1].logprobs, abs=1e-4)
    assert limited.pool.evictions > free.pool.evictions == 0
    assert (limited.cache.nbytes <= ceiling) == (room > 1)
    assert caplog.text.count("does not fit the KV cache") == (room < 1)


@given(st.integers(0, 999), st.integers(45, 200))
def test_a_pool_keeps_every_path_true_and_serves_everyone_in_the_end(seed, ceiling):
    """Its stand-in for the cache holds each node's whole prefix."""
    rng, cache, served = np.random.default_rng(seed), {}, 0
    pool = NodePool(lambda _: ceiling, growth=1.5)
    live = [Context(rng.integers(2, size=rng.integers(1, 20)).tolist(), rng) for _ in range(12)]
    while live:
        asking = [context for context in live if rng.random() < 0.8] or live
        guesses = [rng.integers(2, size=rng.choice([0, 0, 1, 2])).tolist() for _ in asking]
        plan = pool.plan(asking, guesses)
        paths, stretches = pool.paths_by_row(), np.reshape(plan.stretches, (-1, 3))
        queries = [(paths[row], depth) for row, *ends in stretches for depth in range(*ends)]
        assert [path.nodes[depth] for path, depth in queries] == list(plan.query_of)
        for path, depth in queries:
            past = cache[path.nodes[depth - 1]] if depth else []
            assert [cache[node] for node in path.nodes[:depth]] == [
                past[: n + 1] for n in range(depth)
            ]
            cache[path.nodes[depth]] = [*past, *pool.tokens(np.array([path.nodes[depth]]))]
        wanted = [cache[list(plan.query_of)[query]] for query in plan.logits_of]
        assert plan.rows
        assert pool.capacity <= ceiling
        for context, guess in zip(asking, guesses, strict=True):
            if rows := plan.rows.get(context):
                prefixes = [context.ids + guess[:n] for n in range(len(guess) + 1)]
                assert [wanted[row] for row in rows] == prefixes
                context.ids += rng.integers(2, size=rng.choice([1, 1, 2, 3])).tolist()
                context.in_use, served = len(context.ids) < 40, served + 1
        live = [context for context in live if context.in_use]
    assert served >= 12 * 7
    assert node_pool.ROOT not in cache


def test_merging_into_bf16_keeps_a_change_smaller_than_its_steps():
    weight = torch.randn(300, 500, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    change = 1e-4 * weight
    assert (weight + change).bfloat16().float().equal(weight)  # the nearest loses all of it
    merged = _dithered(weight + change)
    assert merged.bfloat16().float().equal(merged)
    assert ((merged - weight) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.15)
    assert _dithered(weight.clone()).equal(weight)
