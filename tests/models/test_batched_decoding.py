"""Models that cannot run as a prefix tree, sampled as a batch and held against one at a time."""

import numpy as np
import pytest
import torch
from tiny_models import load, save_model
from training import log_of

import mtrl
from mtrl.models.batched_decoding import BatchedDecoder
from mtrl.models.engine import Context

_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
KINDS = {
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | {"mlp_only_layers": [0, 1]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
        "shared_intermediate_size": 32,
        **_EXPERTS,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        **{"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1},
        **{"ssm_state_size": 4, "chunk_size": 16},
    },
    "llama4_text": {"intermediate_size_mlp": 16, **_EXPERTS},
    "gpt_oss": {"sliding_window": 5, **_EXPERTS},
    "gemma2": {"sliding_window": 5},
    "gemma4_text": {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 4,
    },
}


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    settings = KINDS[request.param] | {"initializer_range": 0.2}
    return save_model(tmp_path_factory.mktemp("model"), request.param, **settings)


@torch.no_grad()
def test_episodes_that_come_pause_and_go_get_their_own_logits(folder):
    policy, rng = load(folder, None), np.random.default_rng(0)
    assert isinstance(policy.engine.decoder(), BatchedDecoder)
    decoders = [BatchedDecoder(policy.model, continues) for continues in (True, False)]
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
