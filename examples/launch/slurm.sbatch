#!/usr/bin/env bash
# Every weight, sharded over two nodes. Submit it from the clone, which both nodes must see.
# A job that is requeued goes on from its last checkpoint.
#
# Between updates a rank holds about 18 GB, by arithmetic: fp32 weights and AdamW's two moments, for
# the embeddings and the head (13 GB) and a sixteenth of the layers (5 GB). Gradients add 6 GB.
# vLLM samples on four of the first node's GPUs and sleeps during updates, so no rank gathers the
# whole model. It pins its own torch, so install it apart and name its program in VLLM.
#SBATCH --job-name=mtrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" --module \
    mtrl train mtrl/search-qa --config examples/launch/qwen-7b.yaml \
    --lora-rank 0 --fsdp --sampler vllm --server-program "${VLLM:-vllm}" \
    --out "runs/job-$SLURM_JOB_ID" --resume "$@"
