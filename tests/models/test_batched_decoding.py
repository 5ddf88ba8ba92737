"""Models that cannot run as a prefix tree, sampled as a batch and held against one at a time."""

import numpy as np
import pytest
import torch
from model_kinds import OFF_THE_TREE
from tiny_models import load, save_model
from training import log_of

import mtrl
from mtrl.models.batched_decoding import BatchedDecoder
from mtrl.models.engine import Context


@pytest.fixture(scope="module", params=OFF_THE_TREE)
def folder(request, tmp_path_factory):
    settings = OFF_THE_TREE[request.param] | {"initializer_range": 0.2}
    return save_model(tmp_path_factory.mktemp("model"), request.param, **settings)


@torch.no_grad()
def test_episodes_that_come_pause_and_go_get_their_own_logits(folder):
    policy, rng = load(folder, None), np.random.default_rng(0)
    assert isinstance(policy.engine.decoder(), BatchedDecoder)
    decoders = [policy.engine.decoder(), BatchedDecoder(policy.model, continues=False)]
    contexts = [Context(list(range(3, length)), rng) for length in (20, 20, 20, 6, 12)]
    for _ in range(12):
        awake = [own for own in contexts if rng.random() < 0.8] or contexts
        steps = [decoder.next_logits(awake, [[]] * len(awake)) for decoder in decoders]
        for number, own in enumerate(awake):
            alone = policy.model(torch.tensor([own.ids]), use_cache=False).logits[0, -1]
            for logits, rows in steps:
                [row] = rows[number]
                assert torch.allclose(logits[row], alone, atol=2e-4)
            own.ids += rng.integers(3, 200, rng.choice([1, 1, 1, 7])).tolist()


@torch.no_grad()
def test_a_group_reads_its_prompt_once_and_then_takes_one_pass_a_token(folder):
    policy, shapes = load(folder, None), []
    decoder, contexts = policy.engine.decoder(), [Context([*range(3, 43)], None) for _ in range(8)]
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0].shape)))
    for _ in range(3):
        decoder.next_logits(contexts, [[]] * 8)
        for token, own in enumerate(contexts):
            own.ids.append(token)
    assert shapes == [(1, 40), (8, 1), (8, 1)]


def test_it_trains_with_a_ratio_of_one(folder, coin, tmp_path):
    keys = {"tasks_per_step": 2, "group_size": 2, "max_turn_tokens": 4, "eval_episodes": 1}
    mtrl.train(
        coin, trainer="training:by_parity", model=folder, out=tmp_path, warmup=0, steps=1, **keys
    )
    [step] = log_of(tmp_path, "metrics.jsonl", "train")
    assert step["ratio_gap"] < 1e-3 and step["grad_norm"] > 0
