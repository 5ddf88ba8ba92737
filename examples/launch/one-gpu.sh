#!/usr/bin/env bash
# A LoRA on one GPU, which samples and learns in turn. Further arguments go to `mtrl train`.
set -euo pipefail

mtrl train mtrl/search-qa --config "$(dirname "$0")/qwen-7b.yaml" "$@"
