"""Settings for small random models that are more than plain transformers."""

_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_HYBRIDS = {
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | {"linear_num_value_heads": 4, "mlp_only_layers": [0, 1]},
    "olmo_hybrid": _LINEAR | {"linear_value_head_dim": 12},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        **{"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 64},
        **{"shared_intermediate_size": 32, **_EXPERTS},
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        **{"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2},
        **{"ssm_state_size": 4, "chunk_size": 16},
    },
}
ON_THE_TREE = _HYBRIDS | {
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 3, "num_experts_per_tok": 2},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
}
WITHOUT_KERNELS = {
    "kimi_linear": {
        **{"layer_types": _LINEAR["layer_types"], "linear_num_heads": 2, "linear_head_dim": 8},
        **{"kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
        **{"num_key_value_heads": 4, "head_dim": 8, "mlp_layer_types": ["dense"] * 2},
    },
}
OFF_THE_TREE = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "llama4_text": {"intermediate_size_mlp": 16, **_EXPERTS},
    "gemma4_text": {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 4,
    },
}
