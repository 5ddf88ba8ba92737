"""Frozen weights in float16 give the results of float32, or are not used."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import save_model
from trees import ARCHITECTURES, draw, padded_batch, policy_of

from mtrl.models import packing
from mtrl.models.packing import packed_weight_of
from mtrl.rows import Row

pytestmark = pytest.mark.skipif(not packing._kernel_works(), reason="it needs an x86 build")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "attention_bias": True}


def published(folder, kind="llama", change=lambda weight: weight):
    """A model whose weights were rounded to bf16, as on the Hub."""
    save_model(folder, kind, **WIDE | ARCHITECTURES[kind])
    path, generator = folder / "model.safetensors", torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(w.shape, generator=generator) / 50 if "bias" in name else change(w)
        for name, w in load_file(path).items()
    }
    save_file({name: w.bfloat16().float() for name, w in weights.items()}, path, {"format": "pt"})
    return folder


def packs_of(policy):
    return {packed_weight_of(layer) for layer in policy.model.modules()} - {None}


def sampled_and_scored(policy, reference):
    with policy.sampler() as sampler:
        tokens, sampled = zip(*draw(sampler, [[5, 6, 7]], 6)[0], strict=True)
    [(_, scored, _)] = padded_batch(reference, [Row([5, 6, 7, *tokens], list(range(3, 9)))], 1)
    return sampled, scored.tolist()


@pytest.mark.parametrize("kind", ["llama", "granitemoehybrid", "gemma3_text"])
def test_samples_are_those_of_float32(tmp_path, kind):
    policy = policy_of(published(tmp_path, kind))
    sampled, scored = sampled_and_scored(policy, policy.model)
    assert sampled == pytest.approx(scored, abs=1e-5)
    assert len(packs_of(policy)) >= 12
    assert not any(packed.bytes_to_come for packed in packs_of(policy))


def test_weights_that_float16_would_change_or_that_learn_are_not_packed(tmp_path):
    assert not packs_of(policy_of(save_model(tmp_path / "float32", **WIDE)))
    for name, scale in (("large", 1e7), ("small", 1e-4)):
        assert not packs_of(policy_of(published(tmp_path / name, change=lambda w, s=scale: w * s)))
    folder = published(tmp_path / "published")
    assert not packs_of(policy_of(folder, lora_rank=0))
    assert not packs_of(policy_of(folder, precision="bf16"))


def test_policies_share_their_packed_weights_and_a_merge_drops_them(tmp_path):
    policy, other = policy_of(published(tmp_path)), policy_of(tmp_path)
    policy.share_frozen_weights(other)
    assert packs_of(policy) == packs_of(other) != set()
    policy.merged()
    sampled, scored = sampled_and_scored(policy, other.model)
    assert sampled == pytest.approx(scored, abs=1e-5)
