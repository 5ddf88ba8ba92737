"""Rows, models and plain twins for the tests of the prefix tree."""

import numpy as np
import torch

from mtrl.config.commands import TrainConfig
from mtrl.models.engine import Context
from mtrl.models.policy import Policy
from mtrl.rows import Row

ARCHITECTURES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 8, "residual_multiplier": 0.3, "embedding_multiplier": 12},
    "granitemoehybrid": {  # as Granite 4.0 350M
        **{"logits_scaling": 4, "residual_multiplier": 0.3, "position_embedding_type": "rope"},
        **{"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 4},
    },
    "cohere": {"logit_scale": 0.3},
    "gpt2": {"num_key_value_heads": None, "head_dim": None},
}


def branching_rows(seed=0, stem=200):
    """Rows that share a long opening, branch twice, and include a copy and a prefix of another."""
    rng = np.random.default_rng(seed)

    def more(count):
        return rng.integers(2, 300, count).tolist()

    opening = more(stem)
    groups = [opening + more(9) for _ in range(2)]
    every = [group + more(n) for group in groups for n in (3, 8, 20)]
    every += [every[0], every[1][:-2]]
    return [Row(ids, [p for p in range(stem - 5, len(ids)) if p % 4]) for ids in every]


def gradients(model, scored, rows):
    """Of a loss that weighs each row differently, as advantages do."""
    model.zero_grad()
    weight = {id(row): (-1) ** n * (n + 1) for n, row in enumerate(rows)}
    for batch, logprobs, _ in scored:
        weights = [weight[id(row)] for row in batch for _ in row.positions]
        (logprobs * logprobs.new_tensor(weights)).sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def padded_batch(model, rows, temperature):
    """The ordinary way: one padded batch, with logits everywhere."""
    width = max(len(row.ids) for row in rows)
    ids = torch.tensor([row.ids + [2] * (width - len(row.ids)) for row in rows])
    mask = torch.arange(width) < torch.tensor([[len(row.ids)] for row in rows])
    logprobs = (model(ids, attention_mask=mask).logits / temperature).log_softmax(-1)
    picked = [logprobs[n, p - 1, row.ids[p]] for n, row in enumerate(rows) for p in row.positions]
    return [(rows, torch.stack(picked), ids.numel())]


def draw(sampler, prompts, count, temperature=1):
    rngs = map(np.random.default_rng, range(len(prompts)))
    contexts = [Context(list(ids), next(rngs), temperature) for ids in prompts]
    drawn = [[] for _ in prompts]
    while min(map(len, drawn)) < count:
        for context, own, draws in zip(contexts, drawn, sampler.draw(contexts), strict=True):
            own += draws
            context.ids += [token for token, _ in draws]
    return [own[:count] for own in drawn]


def policy_of(folder, lora_rank=4, **keys):
    policy = Policy(TrainConfig(**{"model": str(folder), "device": "cpu", **keys}), lora_rank)
    torch.manual_seed(0)
    for name, weights in policy.trainable.items():
        if "lora_B" in name:
            weights.data.copy_(0.02 * torch.randn(weights.shape))
    return policy
