#!/usr/bin/env bash
# The first node learns, while the terminals of 256 episodes run on all four nodes. Submit it from the
# clone, with --data for your Harbor tasks. Every node needs the same Python and packages. Ray
# sends the code, and mtrl sends the tasks.
#
# Whoever can reach Ray's ports with its token can run code on the nodes, and the traffic is not
# encrypted. So keep the ports on a private network.
#SBATCH --job-name=mtrl
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
address=$(hostname):6379
others=$((SLURM_NNODES - 1))

# A worker reserves one of Ray's CPUs, so each node gets four. Slurm ends Ray with the job.
ray start --head --port 6379 --num-cpus 4 --include-dashboard false
srun --overlap --nodes "$others" --ntasks "$others" --exclude "$(hostname)" \
    ray start --address "$address" --num-cpus 4 --block &

mtrl train mtrl/terminal --env-workers $((4 * SLURM_NNODES)) --ray-address "$address" \
    --tasks-per-step 32 --group-size 8 --parallel-episodes 256 \
    --out "runs/job-$SLURM_JOB_ID" --resume "$@"
