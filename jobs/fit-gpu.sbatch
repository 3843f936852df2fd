#!/bin/bash
# A fit on GPU nodes, one process for each GPU:  sbatch --nodes=2 jobs/fit-gpu.sbatch run.yaml --output model.h5
# If the time runs out, it ends with a checkpoint and status 75. Submit it again to go on.
#SBATCH --job-name=hpctensor
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00
#SBATCH --signal=USR1@180
#SBATCH --open-mode=append
set -euo pipefail

# Submit from a shell in which the cluster's MPI module is loaded and hpctensor is on the PATH.
# Rows pass through the host unless that MPI is CUDA-aware: `hpctensor doctor` says which.
# Each process takes the GPU whose number is its own index on the node.
# --wait ends the job if a process dies. --kill-on-bad-exit would too, but would turn status 75 into a kill.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=10 hpctensor fit --backend gpu "$@"
