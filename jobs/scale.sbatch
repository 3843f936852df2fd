#!/bin/bash
# A whole scaling study in one allocation, so that every run has the same nodes:
#   sbatch --nodes=4 jobs/scale.sbatch run.yaml --processes 1,4,16,64,256 --series strong,weak
# For one job for each run, which leaves no node idle, use `hpctensor scale --slurm`.
#SBATCH --job-name=hpctensor-scale
#SBATCH --ntasks-per-node=64
#SBATCH --cpus-per-task=1
#SBATCH --exclusive
#SBATCH --time=02:00:00
set -euo pipefail

# Submit from a shell in which the cluster's MPI module is loaded and hpctensor is on the PATH.
# Each run fills a node before it takes the next, and not the whole allocation thinly.
unset SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_NTASKS_PER_NODE
launcher="srun --nodes=1-$(scontrol show hostnames | wc -l) --distribution=pack --kill-on-bad-exit"
hpctensor scale --threads "$SLURM_CPUS_PER_TASK" --launcher "$launcher --cpus-per-task=$SLURM_CPUS_PER_TASK" "$@"
