#!/usr/bin/env bash
# Two GPUs sample with vLLM while six learn. Further arguments go to `mtrl train`.
# vLLM pins its own torch, so install it apart and name its program in VLLM.
set -euo pipefail

model=Qwen/Qwen2.5-7B-Instruct
url=http://127.0.0.1:8000

CUDA_VISIBLE_DEVICES=0,1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 VLLM_NO_USAGE_STATS=1 \
    "${VLLM:-vllm}" serve "$model" --host 127.0.0.1 --port 8000 --tensor-parallel-size 2 \
    --enable-lora --max-lora-rank 16 --logprobs-mode processed_logprobs >&2 &
server=$!
trap 'kill $server' EXIT
until curl --silent --fail "$url/health"; do
    kill -0 $server  # stops the script if the server has failed to start
    sleep 5
done

CUDA_VISIBLE_DEVICES=2,3,4,5,6,7 torchrun --standalone --nproc-per-node 6 --module \
    mtrl train mtrl/search-qa --config "$(dirname "$0")/qwen-7b.yaml" \
    --model "$model" --vllm-url "$url" "$@"
