"""What the launcher says of the job, which can be read before MPI starts."""

import os
import sys

# In this order, because under mpiexec Slurm's variable counts nodes.
_LAUNCHER_VARIABLES = (
    ("PMI_SIZE", "PMI_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
_SIGNS_OF_A_LAUNCHER = (
    "PMI",
    "MP",
    "OMPI_",
    "I_MPI",
    "MV2_",
    "HYDRA",
    "PRTE",
    "SLURM_",
    "PALS_",
    "ALPS_",
    "FLUX_",
    "JSM_",
)


def may_be_launched() -> bool:
    """Every launcher speaks to its processes through the environment. A program may also have started MPI itself."""
    return "mpi4py.MPI" in sys.modules or any(name.startswith(_SIGNS_OF_A_LAUNCHER) for name in os.environ)


def launcher_position() -> tuple[int, int]:
    """How many processes the launcher says it started, and which of them this is."""
    for size, index in _LAUNCHER_VARIABLES:
        if size in os.environ:
            return int(os.environ[size]), int(os.environ.get(index, 0))
    return 1, 0
