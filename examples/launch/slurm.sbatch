#!/usr/bin/env bash
# Every weight, sharded over two nodes. Submit it from the clone, which both nodes must see.
# A job that is requeued goes on from its last checkpoint.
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
    --lora-rank 0 --fsdp --out "runs/job-$SLURM_JOB_ID" --resume "$@"
