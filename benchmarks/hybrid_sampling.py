"""Sampling a hybrid model as a batch, beside one episode at a time (`--no-prefix-tree`).

The model is a random Qwen3.5 with SmolLM2's tokenizer. Both sides play the same 32 episodes of
search-qa, in groups of four, for two turns of up to 48 tokens.
"""

import json
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.jobs import SMOLLM2
from mtrl.config.commands import ModelConfig
from mtrl.models.inference import LocalInference
from mtrl.models.policy import Policy
from mtrl.rollouts.collector import play
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits

SHAPE = {
    **{"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 12},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128},
    **{"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}


def measure(config: ModelConfig) -> dict[str, float]:
    inference = LocalInference({"": Policy(config)})
    with pool_of("mtrl/search-qa", config, "train") as envs:
        started = perf_counter()
        episodes = play(requests_for(range(8), 4, [0], Limits.of(config)), envs, inference)
    tokens = sum(episode.sampled_tokens for episode in episodes)
    return {"seconds": perf_counter() - started, "tokens": tokens}


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    shape = AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **SHAPE)
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        batched = ModelConfig(model=folder, max_turn_tokens=48, options={"max_turns": 2})
        ours, plain = measure(batched), measure(batched.model_copy(update={"prefix_tree": False}))
    speedup = plain["seconds"] / ours["seconds"]
    print(json.dumps({"speedup": speedup, "batched": ours, "one_at_a_time": plain}, indent=2))


if __name__ == "__main__":
    main()
