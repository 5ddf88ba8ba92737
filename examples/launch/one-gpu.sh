#!/usr/bin/env bash
# A LoRA on one GPU, where vLLM and the trainer take turns. Further arguments go to `mtrl train`.
# vLLM pins its own torch, so install it apart and name its program in VLLM.
set -euo pipefail

mtrl train mtrl/search-qa --config "$(dirname "$0")/qwen-7b.yaml" \
    --sampler vllm --server-program "${VLLM:-vllm}" "$@"
