"""One whole fit: read, distribute, solve, and put the result in order."""

import signal
import time
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.backends.base import Backend
from hpctensor.config import Config
from hpctensor.cp.ktensor import Components, TimeAxis
from hpctensor.fitting.checkpoints import Checkpointer
from hpctensor.fitting.diagnostics import warnings_of
from hpctensor.fitting.driver import Descent, Driver, Observer, Progress
from hpctensor.fitting.problem import build_objective, reconfigured, structure_of, with_weights
from hpctensor.fitting.race import solve, with_exact_zeros
from hpctensor.fitting.resources import check_memory, choose_backend
from hpctensor.fitting.result import (
    TensorResult,
    assemble,
    components_of,
    has_svd_form,
    row_totals,
    time_axis,
    with_fingerprints,
    with_uncovered,
)
from hpctensor.fitting.sharing import with_private_components
from hpctensor.fitting.starts import GivenStart, given_start
from hpctensor.fitting.supervision import StopRequests
from hpctensor.fitting.validation import Validation, needs_of, validation_data, with_keys
from hpctensor.io.dataset import read_dataset
from hpctensor.io.fingerprint import fingerprints_of
from hpctensor.io.models.fitted import FittedModel
from hpctensor.objective.objective import Objective, Work
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.tensor import Dataset

_VALIDATED = "validated"


def run_fit(
    config: Config, record: dict | None, stops: StopRequests, comm: Communicator, observer: Observer
) -> FittedModel:
    """`record` is that of the checkpoint to resume. The labels of a long mode stay spread. Collective."""
    began = time.perf_counter()
    threads = threads_per_process(comm)
    backend = choose_backend(config, threads, comm)
    observer(Progress("reading"))
    # Entries that have to go to other processes pass through the host.
    on_device = backend.name == "gpu" and comm.size == 1
    dataset = read_dataset(config.tensors, comm, threads, keep_on_device=on_device, keep_spread=True)
    fingerprints = fingerprints_of(dataset, comm)
    model, _ = fit_dataset(config, dataset, backend, record, stops, comm, observer, time.perf_counter() - began)
    return with_fingerprints(with_uncovered(model, dataset.tensors), fingerprints)


def fit_dataset(
    config: Config,
    dataset: Dataset,
    backend: Backend,
    record: dict | None,
    stops: StopRequests,
    comm: Communicator,
    observer: Observer,
    seconds_reading: float = 0.0,
) -> tuple[FittedModel, Config]:
    """The model, and the keys of the search that found it. It uses up the dataset's chunks. Collective."""
    check_memory(config, dataset, backend, comm)
    given = given_start(config.init, config.rank, structure_of(config, dataset.modes), dataset, comm)
    began, work = time.perf_counter(), Work()

    def driver_of(objective: Objective, record: dict | None, findings: dict[str, Any]) -> Driver:
        checkpointer = Checkpointer(asked, objective, dataset.labels, stops)
        if record:
            observer(Progress(f"resuming from {asked.checkpoint_path}"))
        journal = checkpointer.resume(record)
        journal.findings |= findings
        return Driver(observer, journal, checkpointer.supervise)

    asked = config
    # The cores are for the kernels: BLAS's own threads would spin on them between its small products.
    with threadpool_limits(1, "blas"):
        found = record and record["findings"].get(_VALIDATED)
        if not found and (needs := needs_of(config, dataset, comm)) and not (found := needs.presumed):
            observer(Progress("holding out cells"))
            objective, scorer = validation_data(config, needs, dataset, backend, comm)
            objective = replace(objective, work=work)
            driver = driver_of(objective, record, {})
            validation = Validation(config, needs, objective, scorer, driver)
            with stops.listening(signal.SIGINT):
                found = validation.settle(given)
            given = GivenStart.of(validation.components()) if driver.hurried else given
            record = None
            del objective, scorer, driver, validation
        config, validated = with_keys(config, found or None), time.perf_counter()
        observer(Progress("distributing"))
        structure = structure_of(config, dataset.modes)
        objective = replace(build_objective(config, structure, dataset, backend, comm), work=work)
        if config.prior and any(keys.weight == "equal" for keys in config.tensors.values()):
            objective = reconfigured(objective, with_weights(config, [term.weight for term in objective.terms]))
        driver = driver_of(objective, record, {_VALIDATED: found} if found else {})
        ready, waited = time.perf_counter(), comm.seconds
        with stops.listening(signal.SIGINT):
            solution = solve(config, objective, driver, given)
            run = with_private_components(config, objective, driver, solution)
        run = with_exact_zeros(objective, run)
        solving, communicating = time.perf_counter() - ready, comm.seconds - waited
        components = components_of(objective, run.x)
        held_out = found["held_out"] if found else {}
        time_mode = axis.mode if (axis := time_axis(config, is_streamed=False)) else None
        warnings = warnings_of(objective, components, run.losses, held_out, dataset, time_mode)

    phases = {
        "reading": seconds_reading,
        **({"validating": validated - began} if held_out else {}),
        "distributing": ready - (validated if held_out else began),
        "computing": solving - communicating,
        "communicating": communicating,
    }
    routes = {mode: each.route for mode, each in zip(structure.names, objective.layout.ownership, strict=True)}
    exchange = {mode: routes[mode] for mode in structure.names if mode in dataset.labels}
    init = "mixed" if config.init == "auto" else config.init
    config = config.model_copy(
        update={"init": init, "starts": solution.starts, "exchange": exchange, "solver": solution.settings}
    )
    facts = {
        "iterations": len(run.trace),
        "passes": objective.work.passes,
        "objective": run.value,
        "starts": solution.starts,
        "solver": solution.settings.model_dump(exclude_none=True),
        "vanished": _count_vanished(objective, components),
        "svd_form": has_svd_form(objective),
        "warnings": warnings,
        "penalties": {key: value for key in ("ridge", "shrink", "prior", "l1") if (value := getattr(config, key))},
        "overlaps": dataset.overlaps,
        "exchange": exchange,
        "seconds": dict(zip(phases, (comm.sum(list(phases.values())) / comm.size).tolist(), strict=True)),
        "per_iteration": _mean_costs(driver.iteration_costs, comm),
        "bytes_per_gradient": int(comm.sum([objective.work.gradient_bytes])[0]),
    }
    status = "interrupted" if driver.hurried else str(run.status)
    history = dict(zip(("objective", "seconds", "passes"), np.array(comm.broadcast(run.trace)).T, strict=True))
    tensors = _tensor_results(objective, run, dataset, time_axis(config), held_out)
    return assemble(config, objective.layout, components, dataset.labels, tensors, status, history, facts), config


def _tensor_results(
    objective: Objective, run: Descent, dataset: Dataset, time: TimeAxis | None, held_out: dict[str, Any]
) -> list[TensorResult]:
    results: list[TensorResult] = []
    for tensor, term, loss in zip(dataset.tensors, objective.terms, run.losses, strict=True):
        facts: dict[str, Any] = {
            "summed_by": term.path,
            "grid": list(term.data.grid[: len(tensor.modes)]),
            "imbalance": term.data.stats.imbalance,
        }
        if tensor.name in held_out:
            facts["held_out"] = held_out[tensor.name]["loss"]
            facts["unexplained"] = max(loss - term.scales.floor, 0) / term.scales.spread
        facts |= {"loss_parameters": term.loss.parameters} if term.loss.parameters else {}
        if term.loss.zero_sum != "squares":
            facts["deviance_explained"] = 1 - (loss - term.scales.floor) / term.scales.spread
        results.append(
            TensorResult(
                name=tensor.name,
                modes=tensor.modes,
                spans=tensor.spans,
                stats=term.data.stats,
                loss=term.loss,
                weight=term.weight,
                loss_value=loss,
                is_exact=term.path != "fixed sample",
                left_out=tensor.left_out,
                standardization=dataset.standardizations.get(tensor.name),
                totals=row_totals(objective, len(results), time),
                facts=facts,
            )
        )
    return results


def _count_vanished(objective: Objective, components: Components) -> int:
    """The components that are zero, or that a penalty has all but brought there."""
    norms = np.array([[term.data.stats.sum_of_squares**0.5] for term in objective.terms])
    least = 1e-4 * objective.layout.structure.is_penalised * norms
    return int((abs(np.array(list(components.weights.values()))) <= least).all(axis=0).sum())


def _mean_costs(costs: list[tuple[float, int, int]], comm: Communicator) -> dict[str, float]:
    """Means over the iterations; the bytes are those of factor rows, over all processes. Collective."""
    seconds, calls, sent = np.mean(costs or [(0, 0, 0)], axis=0).tolist()
    return {"seconds": seconds, "collective_calls": calls, "bytes_sent": float(comm.sum([sent])[0])}
