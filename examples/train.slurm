#!/bin/bash
# sbatch examples/train.slurm config.yaml
# Slurm sends SIGTERM before the time limit, so the run saves. Submit it again to go on.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --signal=TERM@120

# torchrun would kill the ranks 30 s after the signal. torch 2.11 does not read this.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$first:29500" --rdzv-id="$SLURM_JOB_ID" \
    -m sennit train "$@"
