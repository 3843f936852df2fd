"""One whole fit: read, choose a strategy, tune, search, and put the result in order."""

import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.backends.base import Backend
from hpctensor.config import Config
from hpctensor.cp.ktensor import Components, TimeAxis
from hpctensor.fitting.diagnostics import warnings_of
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
from hpctensor.io.dataset import read_dataset
from hpctensor.io.fingerprint import fingerprints_of
from hpctensor.io.models.fitted import FittedModel
from hpctensor.objective.objective import Objective, Work
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.problem.formulation import build_objective, reconfigured, structure_of, with_weights
from hpctensor.problem.statistics import statistics_of
from hpctensor.runtime.fit_checkpoint import Checkpointer
from hpctensor.runtime.resources import check_memory, choose_backend
from hpctensor.runtime.supervision import StopRequests
from hpctensor.search.driver import Descent, Driver, Observer, Progress
from hpctensor.search.given_start import GivenStart, given_start
from hpctensor.search.multistart import Start, solve
from hpctensor.search.offsets import offsets_of
from hpctensor.search.sparsity import with_exact_zeros, with_private_components
from hpctensor.search.strategy import Strategy, choose_strategy
from hpctensor.solvers import resolve
from hpctensor.tensor import Dataset
from hpctensor.tuning.tuner import HeldOutLoss, Tuner, Tuning, training_problem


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
    """Returns the model, and the keys with what the fit chose for them. It uses up the dataset's chunks. Collective."""
    clock = _Clock({"reading": seconds_reading}, time.perf_counter())
    check_memory(config, dataset, backend, comm)
    structure = structure_of(config, dataset.modes)
    given = given_start(config.init, config.rank, structure, dataset, comm)
    strategy = choose_strategy(config, structure, statistics_of(dataset, comm))
    checkpointer = Checkpointer(config, record, dataset.labels, stops, comm)
    if record:
        observer(Progress(f"resuming from {config.checkpoint_path}"))
    driver = checkpointer.driver(observer)
    work = Work(passes=sum(driver.journal.passes.values()))
    start: Start | None = given
    config = given.applied_to(config) if given else config
    if checkpointer.start:
        start = checkpointer.start
        strategy = replace(strategy, starts=1)

    # The cores are for the kernels: BLAS's own threads would spin on them between its small products.
    with threadpool_limits(1, "blas"):
        if strategy.to_tune and checkpointer.tuning is None:
            observer(Progress("holding out cells"))
            training, scorer = training_problem(config, strategy, dataset, backend, comm, work)
            checkpointer.use(training)
            with stops.listening(signal.SIGINT):
                tuning, best = Tuner(config, strategy, training, scorer, driver, checkpointer.scores).tune(start)
            checkpointer.end_tuning(tuning, driver)
            if best and (driver.hurried or checkpointer.start):
                start = GivenStart.of(components_of(best.objective, best.x), offsets_of(best.objective, best.x))
                strategy = replace(strategy, starts=1)
            del training, scorer, best
            clock.end("validating")
        tuning = checkpointer.tuning = checkpointer.tuning or Tuning(strategy.untuned)

        with driver.paused():
            observer(Progress("distributing"))
            settled = tuning.hyperparameters.applied_to(config, dataset.labels)
            objective = replace(_objective_of(settled, dataset, backend, comm), work=work)
        checkpointer.use(objective)
        settings = resolve(config.solver, objective, config.rank)
        clock.end("distributing")

        waited = comm.seconds
        with stops.listening(signal.SIGINT):
            run = solve(strategy, objective, settings, driver, start)
            run = with_private_components(settled, run, settings, driver)
        run = with_exact_zeros(objective, run)
        clock.end("computing")
        clock.seconds["communicating"] = comm.seconds - waited
        clock.seconds["computing"] -= clock.seconds["communicating"]

        routes = {mode: each.route for mode, each in zip(structure.names, objective.layout.ownership, strict=True)}
        chosen = {
            "init": strategy.init if config.init == "auto" else config.init,
            "starts": strategy.starts,
            "exchange": {mode: route for mode, route in routes.items() if mode in dataset.labels},
            "solver": driver.tuned(settings),
        }
        settled = settled.model_copy(update=chosen)
        return _result(settled, strategy, tuning, objective, run, driver, dataset, clock), settled


@dataclass
class _Clock:
    """The seconds of each phase of a fit."""

    seconds: dict[str, float]
    since: float

    def end(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase] = now - self.since
        self.since = now


def _objective_of(config: Config, dataset: Dataset, backend: Backend, comm: Communicator) -> Objective:
    objective = build_objective(config, structure_of(config, dataset.modes), dataset, backend, comm)
    if config.prior and any(keys.weight == "equal" for keys in config.tensors.values()):
        # A prior's events weigh what the tensor's do, and equal weights are known only now.
        return reconfigured(objective, with_weights(config, [term.weight for term in objective.terms]))
    return objective


def _result(
    config: Config,
    strategy: Strategy,
    tuning: Tuning,
    objective: Objective,
    run: Descent,
    driver: Driver,
    dataset: Dataset,
    clock: _Clock,
) -> FittedModel:
    comm = objective.comm
    components = components_of(objective, run.x)
    time_mode = axis.mode if (axis := time_axis(config, is_streamed=False)) else None
    mean_seconds = comm.sum(list(clock.seconds.values())) / comm.size
    facts = {
        "iterations": len(run.trace),
        "passes": objective.work.passes,
        "objective": run.value,
        "starts": strategy.starts,
        "search": list(_steps(strategy, driver, objective.work.passes)),
        "solver": config.solver.model_dump(exclude_none=True),
        "vanished": _count_vanished(objective, components),
        "svd_form": has_svd_form(objective),
        "warnings": warnings_of(objective, components, run, tuning.held_out, dataset, time_mode),
        "penalties": _penalties(config),
        "overlaps": dataset.overlaps,
        "exchange": config.exchange,
        "seconds": dict(zip(clock.seconds, mean_seconds.tolist(), strict=True)),
        "per_iteration": _mean_costs(driver.iteration_costs, comm),
        "bytes_per_gradient": int(comm.sum([objective.work.gradient_bytes])[0]),
    }
    status = "interrupted" if driver.hurried else str(run.status)
    history = dict(zip(("objective", "seconds", "passes"), np.array(comm.broadcast(run.trace)).T, strict=True))
    tensors = _tensor_results(objective, run, dataset, time_axis(config), tuning.held_out)
    model = assemble(config, objective.layout, components, dataset.labels, tensors, status, history, facts)
    return replace(model, offsets=offsets_of(objective, run.x))


def _steps(strategy: Strategy, driver: Driver, passes: float) -> Iterator[dict[str, Any]]:
    """Yields each step that the fit took, with its reason. Their passes add up to the fit's."""
    booked = dict(driver.journal.passes)
    booked[next(reversed(booked))] += passes - sum(booked.values())
    for step, own in booked.items():
        yield {"step": step, "reason": strategy.reason(step), "passes": own}


def _penalties(config: Config) -> dict[str, Any]:
    """Returns the strengths that are not 0."""
    penalties = {}
    for key in ("ridge", "shrink", "prior", "l1"):
        value = getattr(config, key)
        penalties[key] = {mode: own for mode, own in value.items() if own} if isinstance(value, dict) else value
    return {key: value for key, value in penalties.items() if value}


def _tensor_results(
    objective: Objective, run: Descent, dataset: Dataset, time: TimeAxis | None, held_out: dict[str, HeldOutLoss]
) -> list[TensorResult]:
    results: list[TensorResult] = []
    for tensor, term, loss in zip(dataset.tensors, objective.terms, run.losses, strict=True):
        facts: dict[str, Any] = {
            "summed_by": term.path,
            "grid": list(term.data.grid[: len(tensor.modes)]),
            "imbalance": term.data.stats.imbalance,
        }
        if tensor.name in held_out:
            facts["held_out"] = held_out[tensor.name].loss
            facts["held_out_by"] = held_out[tensor.name].by
            facts["unexplained"] = max(loss - term.scales.floor, 0) / term.scales.spread
        if own := objective.layout.offsets_of[len(results)]:
            facts["offsets"] = [placed.offset.mode for placed in own]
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
    stats = [term.data.stats for term in objective.terms]
    norms = np.array([[(s.sum_of_squares * s.observed / s.total_weight) ** 0.5] for s in stats])
    least = 1e-4 * objective.layout.structure.is_penalised * norms
    return int((abs(np.array(list(components.weights.values()))) <= least).all(axis=0).sum())


def _mean_costs(costs: list[tuple[float, int, int]], comm: Communicator) -> dict[str, float]:
    """Means over the iterations; the bytes are those of factor rows, over all processes. Collective."""
    seconds, calls, sent = np.mean(costs or [(0, 0, 0)], axis=0).tolist()
    return {"seconds": seconds, "collective_calls": calls, "bytes_sent": float(comm.sum([sent])[0])}
