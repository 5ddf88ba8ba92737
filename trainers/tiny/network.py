"""tiny's transformer: a Llama that starts out halfway to copying.

To copy is to find the token that came after an earlier occurrence of this one. That takes two
heads, and neither is of use without the other, so from random weights a small model needs
thousands of steps to find them. Here the first is wired in, and training supplies the second.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

MAX_POSITIONS = 4096
_HEAD_WIDTH = 16
_LOOK_BACK = (1, 2)
_SHARPNESS = 6.0


@dataclass(frozen=True)
class Size:
    width: int = 48
    layers: int = 2
    pieces: int = 128
    """Tokens, beyond single bytes, for spelling rare words."""


def make_network(size: Size, tokenizer: Any) -> Any:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=size.width,
        intermediate_size=2 * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.width // _HEAD_WIDTH,
        attention_bias=True,
        tie_word_embeddings=True,
        initializer_range=0.05,
        max_position_embeddings=MAX_POSITIONS,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    first, last = (model.model.layers[number].self_attn for number in (0, -1))
    with torch.no_grad():
        for head, distance in enumerate(_LOOK_BACK[: config.num_attention_heads]):
            _look_back(first, head, distance, model.model.rotary_emb.inv_freq)
        last.o_proj.weight.copy_(last.v_proj.weight.T)  # its heads pass on what they attend to
    return model


def _look_back(attention: Any, head: int, distance: int, frequencies: torch.Tensor) -> None:
    """A constant query and key, which the rotary positions align at exactly that distance."""
    rows = slice(head * _HEAD_WIDTH, (head + 1) * _HEAD_WIDTH)
    for projection, offset in ((attention.q_proj, 0), (attention.k_proj, distance)):
        angles = offset * frequencies
        projection.weight[rows] = 0
        projection.bias[rows] = _SHARPNESS * torch.cat([angles.cos(), angles.sin()])
