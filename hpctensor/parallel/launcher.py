"""What the launcher says of the job, which can be read before MPI starts."""

import os

# In this order, because under mpiexec Slurm's variable counts nodes.
_LAUNCHER_VARIABLES = (
    ("PMI_SIZE", "PMI_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


def launcher_position() -> tuple[int, int]:
    """How many processes the launcher says it started, and which of them this is."""
    for size, index in _LAUNCHER_VARIABLES:
        if size in os.environ:
            return int(os.environ[size]), int(os.environ.get(index, 0))
    return 1, 0
