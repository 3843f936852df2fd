"""What the launcher and the scheduler say of a job, which can be read before MPI starts.

MPI is started only under a launcher that may have started other processes: srun, the mpiexec of MPICH, Intel MPI, Open
MPI or MVAPICH, PALS, Flux, aprun, or any that speaks PMI or PMIx. A notebook, or a shell of `srun --pty`, runs alone.
"""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class _Launcher:
    """A launcher's name, and the variables that it sets."""

    name: str
    mark: str
    index: str
    sizes: tuple[str, ...] = ()
    size_on_node: str = ""


# Slurm comes late, since a launcher that runs inside a Slurm step hands that step's variables on.
_LAUNCHERS = (
    _Launcher("Open MPI's mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",)),
    _Launcher("Hydra's mpiexec", "MPI_LOCALNRANKS", "PMI_RANK", ("PMI_SIZE",), "MPI_LOCALNRANKS"),
    _Launcher("PALS", "PALS_RANKID", "PALS_RANKID", ("PMI_SIZE",), "PALS_LOCAL_SIZE"),
    _Launcher("mpirun_rsh", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", ("MV2_COMM_WORLD_SIZE",)),
    _Launcher("Flux", "FLUX_TASK_RANK", "FLUX_TASK_RANK", ("FLUX_JOB_SIZE",)),
    _Launcher("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", ("PMI_SIZE", "SLURM_STEP_NUM_TASKS")),
    _Launcher("a PMI launcher", "PMI_SIZE", "PMI_RANK", ("PMI_SIZE",)),
    _Launcher("a PMI launcher", "PMI_RANK", "PMI_RANK"),
    _Launcher("a PMIx launcher", "PMIX_RANK", "PMIX_RANK"),
    _Launcher("aprun", "ALPS_APP_PE", "ALPS_APP_PE"),
)


@dataclass(frozen=True)
class Launch:
    """How this process was started. By default, by no launcher."""

    launcher: str | None = None
    index: int = 0
    processes: int = 1
    """How many the launcher started, or where it does not say, the fewest that there can be."""
    is_alone: bool = True
    """Whether it is certain that there is no other process."""


def this_launch() -> Launch:
    """Every launcher speaks to its processes through the environment."""
    launcher = next((each for each in _LAUNCHERS if each.mark in os.environ), None)
    if launcher is None or (launcher.name == "srun" and _is_typed_into_srun()):
        return Launch()
    index = _number(launcher.index) or 0
    stated = next(filter(None, map(_number, launcher.sizes)), None)
    processes = max(stated or 1, index + 1, _number(launcher.size_on_node) or 1)
    return Launch(launcher.name, index, processes, is_alone=stated == processes == 1)


def limit_blas_threads() -> None:
    """Under a launcher, keeps OpenBLAS to one thread unless the user has set a number. It must not be loaded yet.

    NumPy's copy and SciPy's each start a thread for every core on loading, in each of a node's processes.
    """
    if not this_launch().is_alone and "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def thread_limits(processes_on_node: int) -> list[int]:
    """What the user and Slurm allow each process. Without a task plugin, Slurm leaves the affinity mask whole."""
    allocated = _number("SLURM_CPUS_ON_NODE")
    limits = _number("OMP_NUM_THREADS"), _number("SLURM_CPUS_PER_TASK"), allocated and allocated // processes_on_node
    return [limit for limit in limits if limit is not None]


def _is_typed_into_srun() -> bool:
    """Whether this runs inside the shell of `srun --pty`, and so is not the task that Slurm's variables describe.

    An interactive shell gives each command a process group of its own, and a script does not.
    """
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID"):
        return False
    task = _number("SLURM_TASK_PID")
    try:
        return not task or os.getpgid(task) != os.getpgrp()
    except OSError:
        return True


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
