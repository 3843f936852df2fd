"""One whole fit: read, distribute, solve, and put the result in order."""

import signal
import time
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.backends.base import Backend
from hpctensor.config import Config
from hpctensor.fitting.checkpoints import Checkpoints
from hpctensor.fitting.components import standard_form
from hpctensor.fitting.driver import Driver, Observer, Progress
from hpctensor.fitting.method import plan
from hpctensor.fitting.problem import build_problem
from hpctensor.fitting.resources import check_memory, choose_backend
from hpctensor.fitting.starts import Solution, solve
from hpctensor.fitting.summary import count_vanished, describe_components, describe_costs, describe_tensors
from hpctensor.fitting.supervision import StopRequests
from hpctensor.io.dataset import read_dataset
from hpctensor.ktensor import Ktensors
from hpctensor.objective.coupled import Objective
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.tensor import Dataset


def run_fit(
    config: Config, record: dict | None, stops: StopRequests, comm: Communicator, observer: Observer
) -> Ktensors:
    """`record` is that of the checkpoint to resume. Collective."""
    began, threads = time.perf_counter(), threads_per_process(comm)
    backend = choose_backend(config, threads, comm)
    observer(Progress("reading"))
    dataset = read_dataset(config.tensors, comm, threads)
    return fit_dataset(config, dataset, backend, record, stops, comm, observer, time.perf_counter() - began)


def fit_dataset(
    config: Config,
    dataset: Dataset,
    backend: Backend,
    record: dict | None,
    stops: StopRequests,
    comm: Communicator,
    observer: Observer,
    seconds_reading: float = 0.0,
) -> Ktensors:
    """Uses up the dataset's chunks. Collective."""
    read = time.perf_counter()
    check_memory(config, dataset, backend, comm)
    # The cores are for the kernels: BLAS's own threads would spin on them between its small products.
    with threadpool_limits(1, "blas"):
        observer(Progress("distributing"))
        problem = build_problem(config, dataset, backend, comm)
        settings, objective = plan(problem)
        checkpoints = Checkpoints(config, objective, dataset.labels, stops)
        if record:
            observer(Progress(f"resuming from {config.checkpoint_path}"))
        driver = Driver(checkpoints.resume(record), observer, checkpoints.supervise)
        ready, waited = time.perf_counter(), comm.seconds
        with stops.listening(signal.SIGINT):
            solution = solve(problem, objective, settings, driver)
        solving, communicating = time.perf_counter() - ready, comm.seconds - waited
        run, components = solution.descent, standard_form(objective, solution.descent.x)
        status = "interrupted" if driver.hurried else str(run.status)

    phases = {
        "reading": seconds_reading,
        "distributing": ready - read,
        "computing": solving - communicating,
        "communicating": communicating,
    }
    seconds = dict(zip(phases, (comm.sum(list(phases.values())) / comm.size).tolist(), strict=True))
    resolved = _resolved(config, solution, objective, list(dataset.labels))
    summary: dict[str, Any] = {
        "status": status,
        "iterations": len(run.trace),
        "passes": objective.work.passes,
        "objective": run.value,
        "rank": config.rank,
        "starts": solution.starts,
        "solver": solution.settings.model_dump(exclude_none=True),
        "vanished": count_vanished(objective, components),
        "svd_form": components.svd_form,
        "tensors": describe_tensors(objective, run, dataset),
        "overlaps": dataset.overlaps,
        "components": describe_components(components, dataset.labels),
        "backend": backend.name,
        "hardware": backend.description,
        "processes": comm.size,
        "exchange": resolved.exchange,
        "seconds": seconds,
        "per_iteration": describe_costs(driver.iteration_costs, comm),
        "bytes_per_gradient": int(comm.sum([objective.work.gradient_bytes])[0]),
    }
    return Ktensors(
        factors=components.factors,
        labels=dataset.labels,
        weights=components.weights,
        modes={tensor.name: tensor.modes for tensor in dataset.tensors},
        losses={term.data.name: term.loss.name for term in objective.terms},
        history=dict(zip(("objective", "seconds", "passes"), np.array(comm.broadcast(run.trace)).T, strict=True)),
        status=status,
        config=resolved.to_yaml(),
        summary=comm.broadcast(summary),
    )


def _resolved(config: Config, solution: Solution, objective: Objective, modes: list[str]) -> Config:
    """The configuration that repeats this run."""
    tensors = {
        term.data.name: config.tensors[term.data.name].model_copy(update={"weight": term.weight})
        for term in objective.terms
    }
    return config.model_copy(
        update={
            "backend": objective.backend.name,
            "init": "marginals" if config.init == "auto" else config.init,
            "starts": solution.starts,
            "exchange": {
                factor.name: factor.ownership.route for factor in objective.layout.factors if factor.name in modes
            },
            "solver": solution.settings,
            "tensors": tensors,
        }
    )
