"""What a process makes of its launcher and of Slurm."""

import os
import sys

import pytest
from rigs import launch

from hpctensor.parallel import communicator
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.parallel.launcher import this_launch

STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "PMI_SIZE": "4", "PMI_RANK": "0", "PMIX_RANK": "0"}
TERMINAL = STEP | {"SLURM_PTY_PORT": "40000"}
NO_LIBRARY = {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}


@pytest.mark.parametrize(
    ("variables", "processes", "is_alone"),
    [
        ({"MPLBACKEND": "inline", "JPY_PARENT_PID": "7", "I_MPI_ROOT": "/opt", "OMPI_MCA_btl": "^tcp"}, 1, True),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, 1, True),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "1"}, 1, True),
        (STEP, 4, False),
        (TERMINAL, 1, True),
        (TERMINAL | {"SLURM_TASK_PID": str(os.getpid())}, 4, False),
        (TERMINAL | {"SLURM_PROCID": "2"}, 4, False),
        (TERMINAL | {"MPI_LOCALNRANKS": "2", "PMI_SIZE": "2"}, 2, False),
        (TERMINAL | {"OMPI_COMM_WORLD_SIZE": "3"}, 3, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "8"}, 8, False),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "1"}, 1, False),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4"}, 4, False),
        ({"PALS_RANKID": "5", "PALS_LOCAL_SIZE": "1"}, 6, False),
        ({"PMIX_RANK": "0"}, 1, False),
    ],
)
def test_a_launch_is_told_from_its_surroundings(monkeypatch, variables, processes, is_alone):
    monkeypatch.setattr(os, "environ", variables)
    assert (this_launch().processes, this_launch().is_alone) == (processes, is_alone)


@pytest.mark.slow
def test_a_command_typed_into_srun_under_jupyter_does_not_start_mpi():
    command = "import sys, numpy, hpctensor; hpctensor.fit(numpy.eye(3), 1); print('mpi4py.MPI' in sys.modules)"
    # As a shell does, this task starts the command in a process group of its own.
    task = (
        "import os, subprocess, sys; os.environ['SLURM_TASK_PID'] = str(os.getpid()); "
        "subprocess.run(sys.argv[1:], process_group=0)"
    )
    done = launch("-c", task, sys.executable, "-c", command, environment=TERMINAL | {"MPLBACKEND": "agg"})
    assert done.stdout == "False\n", done.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [(NO_LIBRARY | {"PALS_LOCAL_SIZE": "1"}, "no MPI library"), ({"PALS_LOCAL_SIZE": "2"}, "each is alone")],
)
def test_pals_without_its_mpi_is_refused(tmp_path, variables, message):
    (tmp_path / "x.tns").write_text("1 1 1\n2 2 2\n")
    done = launch(
        "-m", "hpctensor", "fit", "x.tns", "--rank=1", folder=tmp_path, environment=variables | {"PALS_RANKID": "0"}
    )
    assert done.returncode == 2 and message in done.stderr and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({}, 64),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "32"}, 4),
        ({"SLURM_CPUS_PER_TASK": "16", "SLURM_CPUS_ON_NODE": "16"}, 8),
        ({"SLURM_CPUS_PER_TASK": "4", "OMP_NUM_THREADS": "2"}, 2),
        ({"SLURM_CPUS_PER_TASK": "4", "OMP_NUM_THREADS": "9"}, 4),
        ({"SLURM_CPUS_PER_TASK": "128"}, 64),
        ({"SLURM_CPUS_ON_NODE": "1"}, 1),
    ],
)
def test_threads_keep_to_what_slurm_gave(monkeypatch, variables, threads):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(communicator, "usable_cores", lambda: set(range(64)))
    comm = Communicator()
    comm.size_on_node = 2
    assert threads_per_process(comm) == threads
