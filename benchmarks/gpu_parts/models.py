"""Random models with the shapes of Qwen2.5, Qwen3.5-0.8B and Granite 4.0 H 350M; and episodes."""

import platform
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from mtrl.config.commands import TrainConfig
from mtrl.models.loading import pick_device, uses_bf16
from mtrl.models.policy import Policy
from mtrl.rows import Row

ON_A_GPU = torch.cuda.is_available()
DEVICE = pick_device("cuda" if ON_A_GPU else "cpu")
VOCABULARY = 150_000 if ON_A_GPU else 512
CONTROLS = ["<unk>", "<|im_start|>", "<|im_end|>", "system", "user", "assistant"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
# Layers, query heads, key-value heads, the width of a head, and that of the MLP.
_REAL = {
    "0.5B": (24, 14, 2, 64, 4864),
    "1.5B": (28, 12, 2, 128, 8960),
    "7B": (28, 28, 4, 128, 18944),
    "hybrid": (24, 8, 2, 256, 3584),
    "mamba": (32, 12, 4, 64, 2048),
}
_TOY = {"0.5B": (2, 7, 1, 8, 96), "1.5B": (2, 6, 1, 16, 128), "7B": (2, 14, 2, 16, 256)}
_TOY |= {"hybrid": (4, 4, 2, 16, 64), "mamba": (3, 2, 1, 8, 32)}


def machine() -> dict[str, str]:
    name = torch.cuda.get_device_name() if ON_A_GPU else f"{platform.machine()} CPU, at toy sizes"
    return {"device": name} | {package: version(package) for package in ("torch", "transformers")}


def word_tokenizer(vocabulary: int) -> Any:
    """Token n is the word wn."""
    words = [*CONTROLS, *(f"w{n}" for n in range(len(CONTROLS), vocabulary))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(CONTROLS[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=CONTROLS[2],
        pad_token="<unk>",
        chat_template=_TEMPLATE,
    )


def random_model(size: str, kind: str = "qwen2") -> Any:
    layers, heads, kv_heads, dim, width = (_REAL if ON_A_GPU else _TOY)[size]
    shape: dict[str, Any] = {"hidden_size": heads * dim}
    if size == "hybrid":
        kind = "qwen3_5_text"
        shape = {"hidden_size": heads * dim // 2, "linear_num_value_heads": 16}
        shape |= {"linear_key_head_dim": dim // 2, "linear_value_head_dim": dim // 2}
    elif size == "mamba":
        kind, kinds = "granitemoehybrid", ["mamba", "mamba", "attention", *["mamba"] * 5] * 4
        shape |= {"layer_types": kinds[:layers], "position_embedding_type": "nope"}
        shape |= {"mamba_n_heads": 4 * heads, "mamba_d_head": dim // 2, "mamba_d_state": 2 * dim}
        shape |= {"shared_intermediate_size": width, "num_local_experts": 0}
    config = AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=dim,
        intermediate_size=width,
        tie_word_embeddings=size != "7B",
        max_position_embeddings=32768,
        eos_token_id=2,
        **shape,
    )
    dtype = torch.bfloat16 if uses_bf16("auto", DEVICE) else torch.float32
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def random_policy(size: str) -> Policy:
    """With the default settings, and a LoRA that is not zero."""
    config = TrainConfig(device=DEVICE.type, tool_format="tags")
    policy = Policy(config, config.lora_rank, loaded=(word_tokenizer(512), random_model(size)))
    for name, weights in policy.trainable.items():
        if "lora_B" in name:
            torch.nn.init.normal_(weights, std=0.002)
    return policy


def tokens(count: int, *seed: int) -> list[int]:
    drawn: list[int] = np.random.default_rng(seed).integers(8, VOCABULARY, size=count).tolist()
    return drawn


def scripted_rows(groups: int, group_size: int, turns: int, unit: int) -> list[Row]:
    """All share an opening of 4 units, and a group its question. Turns and replies are 1 each."""
    rows = []
    for group in range(groups):
        for member in range(group_size):
            row = Row(tokens(4 * unit, 0) + tokens(unit, 1, group), [])
            for turn in range(turns):
                row.positions += range(len(row.ids), len(row.ids) + unit)
                row.ids += tokens(2 * unit if turn + 1 < turns else unit, 2, group, member, turn)
            rows.append(row)
    return rows
