#!/bin/bash
# A fit on CPU nodes:  sbatch --nodes=4 jobs/fit.sbatch run.yaml --output model.h5
# If the time runs out, it ends with a checkpoint and status 75. Submit it again to go on.
# `hpctensor plan run.yaml --nodes 4 --cores 64` advises --ntasks-per-node and --cpus-per-task for your data. With long
# modes, few processes of many threads send far fewer rows.
#SBATCH --job-name=hpctensor
#SBATCH --ntasks-per-node=16
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@180
#SBATCH --open-mode=append
set -euo pipefail

# Submit from a shell in which the cluster's MPI module is loaded and hpctensor is on the PATH.
# Not every version of srun inherits --cpus-per-task. Each process runs one thread on each of its cores.
# --wait ends the job if a process dies. --kill-on-bad-exit would too, but would turn status 75 into a kill.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=10 hpctensor fit "$@"
