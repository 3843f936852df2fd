"""The benchmark cases, and timing. A workload is NAME.tns, with its arrays in NAME.truth.npz."""

import statistics
import time
from functools import reduce

import numpy as np

import hpctensor as ht
from hpctensor.backends.choice import make_backend
from hpctensor.config.request import load_config
from hpctensor.io.cells import combined
from hpctensor.io.dataset import read_dataset
from hpctensor.parallel.communicator import threads_per_process, world
from hpctensor.problem.formulation import build_objective, structure_of
from hpctensor.search.starts import marginal_factors
from hpctensor.solvers import resolve
from hpctensor.tensor import Entries

CASES = [("milan", 10), ("milan", 50), ("taxi", 16), ("taxi", 50), ("web", 16)]
REAL_CASES = [("promotions", 16), ("purchases", 16)]


def read(folder, name):
    with np.load(folder / f"{name}.truth.npz") as arrays:
        return ht.Share(arrays["coords"], arrays["values"], tuple(arrays["shape"].tolist()))


def planned(share, rank, backend="cpu", **settings):
    """The solver's settings and the objective that a fit would use. The first process brings all the entries."""
    comm = world()
    config = load_config(share if comm.is_root else None, {"rank": rank, **settings}, comm)
    backend = make_backend(backend, config.dtype, threads_per_process(comm))
    dataset = read_dataset(config.tensors, comm)
    objective = build_objective(config, structure_of(config, dataset.modes), dataset, backend, comm)
    return resolve(config.solver, objective, rank), objective


def start_of(objective, rank):
    return objective.layout.to_unknowns(marginal_factors(objective, rank, key=0))


def prepare(share, rank, backend="cpu", **settings):
    _, objective = planned(share, rank, backend, **settings)
    return objective, start_of(objective, rank)


def table_of(config):
    """A configuration's one tensor, with each cell once."""
    dataset = read_dataset(load_config(config, {}, world()).tensors, world())
    cells = combined(Entries.join(dataset.tensors[0].chunks), np.add)
    shape = tuple(len(dataset.labels[mode]) for mode in dataset.tensors[0].modes)
    return ht.Share(np.column_stack(cells.coords).astype(np.int64), cells.values, shape)


def exact_loss(loss, weights, factors, coords, values):
    """Over the squared norm for least squares, and else over the sum of the values."""
    m = sum(
        weight * np.prod([factor[:, r][index] for factor, index in zip(factors, coords.T, strict=True)], axis=0)
        for r, weight in enumerate(weights)
    )
    if loss == "gaussian":
        zeros = weights @ np.prod([factor.T @ factor for factor in factors], axis=0) @ weights
        return 1 + (zeros - 2 * values @ m) / (values @ values)
    if loss == "poisson":
        zeros = np.prod([factor.sum(axis=0) for factor in factors], axis=0) @ weights
    else:
        rest = reduce(lambda a, b: (a[:, None] * b).reshape(-1, len(weights)), factors[1:])
        zeros = sum(np.log1p(rest @ (row * weights)).sum() for row in factors[0])
    return (zeros - values @ np.log(np.maximum(m, 0) + 1e-10)) / values.sum()


def loss_of(model, loss, share):
    return exact_loss(loss, model.weights["x"], list(model.factors.values()), share.coords, share.values)


def median_seconds(action, repeats):
    """After one call to warm up."""
    action()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
