"""Says what is wrong with a job's set-up, and what to do about it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from hpctensor.backends.choice import INSTALL_ADVICE
from hpctensor.cluster.survey import Launcher, Process


@dataclass(frozen=True)
class Problem:
    name: str
    severity: Literal["error", "warning"]
    """An error stops a fit. A warning slows it, or stops only some ways of running it."""
    finding: str
    cure: str


def diagnose(launcher: Launcher, processes: Sequence[Process], start_failure: str | None = None) -> dict[str, Any]:
    """Facts that JSON can hold. A problem that several nodes have is given once."""
    nodes: dict[str, list[Process]] = {}
    for process in processes:
        nodes.setdefault(process.host, []).append(process)
    found: dict[Problem, list[str]] = {problem: [] for problem in _mpi_problems(launcher, processes, start_failure)}
    for host, members in nodes.items():
        # Processes that cannot reach each other know too little of their node to judge its cores.
        cores = _core_problems(members) if launcher.processes <= len(processes) else ()
        for problem in (*cores, *_gpu_problems(members)):
            found.setdefault(problem, []).append(host)
    return {
        "launcher": asdict(launcher),
        "processes": len(processes),
        "nodes": {host: _describe_node(members) for host, members in nodes.items()},
        "problems": [asdict(problem) | {"nodes": hosts} for problem, hosts in found.items()],
    }


def _describe_node(members: list[Process]) -> dict[str, Any]:
    first = members[0]
    return {
        "mpi": first.mpi,
        "cores": first.node_cores,
        "gpus": {place: name for member in members for place, name in member.gpus.items()},
        "processes": [{"cores": each.cores, "threads": each.threads, "gpu": each.gpu} for each in members],
    }


def _mpi_problems(launcher: Launcher, processes: Sequence[Process], start_failure: str | None) -> Iterator[Problem]:
    mpi, wheel = processes[0].mpi, processes[0].mpi_wheel
    if start_failure:
        yield Problem(
            "mpi_does_not_start",
            "error",
            f"MPI does not start: {start_failure}",
            "Check that the launcher belongs to the library (`srun --mpi=list` gives srun's choices), "
            "and that the nodes reach each other.",
        )
        if mpi is None:
            return
    if mpi is None:
        yield Problem(
            "no_mpi",
            "error" if launcher.processes > 1 else "warning",
            "No MPI library can be loaded, so a fit can use only one process.",
            "Load your cluster's MPI module, correct MPI4PY_LIBMPI, or install the extra hpctensor[mpich].",
        )
        return
    family = "Open MPI" if mpi["vendor"] == "Open MPI" else "MPICH"
    if launcher.processes > len(processes) == 1:
        option = "--mpi=pmix" if family == "Open MPI" else "--mpi=pmi2"
        yield Problem(
            "wrong_launcher",
            "error",
            f"{launcher.name} started {launcher.processes} processes, but they did not form one job: "
            f"it seems not to speak to the library in use, {mpi['vendor']}.",
            f"Use that library's mpiexec, try srun {option}, or set MPI4PY_LIBMPI to the launcher's library.",
        )
    elif launcher.mpiexec_family not in (None, family):
        yield Problem(
            "foreign_mpiexec",
            "warning",
            f"{launcher.mpiexec} belongs to {launcher.mpiexec_family}, but the library in use is {mpi['vendor']}.",
            "Put that library's mpiexec first on the PATH, or set MPI4PY_LIBMPI to the launcher's library.",
        )
    if wheel and launcher.other_mpi:
        yield Problem(
            "shadowed_mpi",
            "warning",
            f"The MPI in use is the Python package {wheel}, which hides another ({launcher.other_mpi}). "
            "It may not use a cluster's fast network, and it is not CUDA-aware.",
            f"On a cluster, run `pip uninstall {wheel}`, or set MPI4PY_LIBMPI to the cluster's library.",
        )
    installed = {f"hpctensor {p.version} on {p.mpi['vendor']} {p.mpi['version']}" for p in processes if p.mpi}
    if len(installed) > 1:
        yield Problem(
            "mixed_versions",
            "error",
            f"The processes run different software: {'; '.join(sorted(installed))}.",
            "Use one environment, on a file system that every node sees.",
        )


def _core_problems(members: list[Process]) -> Iterator[Problem]:
    first, threads = members[0], sum(member.threads for member in members)
    load: defaultdict[int, float] = defaultdict(float)
    for member in members:
        for core in member.cores:
            load[core] += member.threads / len(member.cores)
    if max(load.values()) > 1.001:
        yield Problem(
            "oversubscribed",
            "warning",
            f"{threads} threads compete for cores, of which they may use {len(load)}. Every process waits for them.",
            "Start at most one process for each core, and do not bind two to the same one.",
        )
    elif first.core_quota and threads > first.core_quota:
        yield Problem(
            "throttled",
            "warning",
            f"{threads} threads share a container's quota of {first.core_quota:g} cores.",
            "Lower OMP_NUM_THREADS or the number of processes, or raise the quota.",
        )
    elif threads < min(first.node_cores, int(first.core_quota or first.node_cores)) and not first.gpus:
        yield Problem(
            "idle_cores",
            "warning",
            f"Only {threads} of {first.node_cores} cores would work.",
            "Start more processes, or widen their binding: srun --cpus-per-task, or mpiexec --bind-to none."
            if len(load) < first.node_cores
            else "Unset OMP_NUM_THREADS, or start a number of processes that divides the cores.",
        )
    if len(counts := sorted({member.threads for member in members})) > 1:
        yield Problem(
            "uneven_threads",
            "warning",
            f"Processes have from {counts[0]} to {counts[-1]} threads, but equal work.",
            "Bind each process to the same number of cores.",
        )


def _gpu_problems(members: list[Process]) -> Iterator[Problem]:
    first = members[0]
    visible, taken = {gpu for member in members for gpu in member.gpus}, [m.gpu for m in members if m.gpu]
    if first.has_gpu_driver and not first.has_cupy:
        yield Problem(
            "no_cupy",
            "warning",
            "There is an NVIDIA driver, but CuPy is not installed, so backend: gpu cannot run.",
            INSTALL_ADVICE,
        )
    if first.has_cupy and (obstacle := next((m.gpu_obstacle for m in members if m.gpu_obstacle), None)):
        yield Problem("no_gpu", "warning", "CuPy is installed, but backend: gpu cannot run.", obstacle)
    if len(set(taken)) < len(taken):
        yield Problem(
            "shared_gpus",
            "warning",
            f"With backend: gpu, {len(taken)} processes would take turns on {len(set(taken))} of the GPUs.",
            "Start one process for each GPU, as with --ntasks-per-node equal to --gpus-per-node.",
        )
    elif len(taken) < len(visible):
        yield Problem(
            "idle_gpus",
            "warning",
            f"With backend: gpu, only {len(taken)} of {len(visible)} GPUs would work.",
            "Start one process for each GPU.",
        )
