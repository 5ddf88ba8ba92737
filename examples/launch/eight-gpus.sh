#!/usr/bin/env bash
# Six GPUs learn, while mtrl runs vLLM on the other two. Further arguments go to `mtrl train`.
# vLLM pins its own torch, so install it apart and name its program in VLLM.
set -euo pipefail

torchrun --standalone --nproc-per-node 6 --module \
    mtrl train mtrl/search-qa --config "$(dirname "$0")/qwen-7b.yaml" \
    --sampler vllm --server-program "${VLLM:-vllm}" "$@"
