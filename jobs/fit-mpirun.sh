#!/bin/bash
# A fit with no scheduler:  jobs/fit-mpirun.sh 8 run.yaml --output model.h5
# For several hosts:        MPIRUN_OPTIONS="-hostfile hosts" jobs/fit-mpirun.sh 64 run.yaml
# `kill -USR1` on this script ends the fit with a checkpoint and status 75. The same command goes on from it.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 PROCESSES CONFIGURATION [options of hpctensor fit]" >&2
    exit 2
fi
read -ra options <<< "${MPIRUN_OPTIONS:-}"

# Unbound, the processes share all the cores out as threads. Open MPI would hold each of two processes to one core.
# The program goes by its whole path, since a remote shell may have another PATH.
exec mpirun -n "$1" --bind-to none "${options[@]}" "$(command -v hpctensor)" fit "${@:2}"
