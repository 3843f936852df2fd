#!/bin/bash
# A fit that outlasts the queue's time limit:  sbatch --nodes=4 jobs/fit-requeue.sbatch run.yaml --output model.h5
# Warned of the limit, it writes a checkpoint and goes back into the queue, at most MOST_REQUEUES times.
# `hpctensor plan run.yaml --nodes 4 --cores 64` advises --ntasks-per-node and --cpus-per-task for your data. With long
# modes, few processes of many threads send far fewer rows.
#SBATCH --job-name=hpctensor
#SBATCH --ntasks-per-node=16
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Submit from a shell in which the cluster's MPI module is loaded and hpctensor is on the PATH.
# --restart is for the first run alone: later ones would discard their own checkpoints.
restarts=${SLURM_RESTART_COUNT:-0}
arguments=()
for argument in "$@"; do
    [[ $argument == --restart && $restarts -gt 0 ]] || arguments+=("$argument")
done

# --wait ends the job if a process dies. --kill-on-bad-exit would too, but would turn status 75 into a kill.
status=0
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=10 hpctensor fit "${arguments[@]}" || status=$?

if [[ $status -eq 75 && $restarts -lt ${MOST_REQUEUES:-20} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
