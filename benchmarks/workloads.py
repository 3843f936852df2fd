"""The five benchmark cases, and timing. A workload is NAME.tns, with its arrays in NAME.truth.npz."""

import statistics
import time

import numpy as np

import hpctensor as ht
from hpctensor.backends.choice import make_backend
from hpctensor.fitting.initial import marginal_factors
from hpctensor.fitting.method import plan
from hpctensor.fitting.problem import build_problem
from hpctensor.fitting.request import load_config
from hpctensor.io.dataset import read_dataset
from hpctensor.parallel.communicator import world
from hpctensor.parallel.cores import threads_per_process

CASES = [("milan", 10), ("milan", 50), ("taxi", 16), ("taxi", 50), ("web", 16)]


def read(folder, name):
    with np.load(folder / f"{name}.truth.npz") as arrays:
        return ht.Share(arrays["coords"], arrays["values"], tuple(arrays["shape"].tolist()))


def prepare(share, rank, backend="cpu", **settings):
    """The objective that a fit would use, and a start. In a job, the first process brings all the entries."""
    comm = world()
    config = load_config(share if comm.is_root else None, {"rank": rank, **settings}, comm)
    backend = make_backend(backend, config.dtype, threads_per_process(comm))
    _, objective = plan(build_problem(config, read_dataset(config.tensors, comm), backend, comm))
    return objective, objective.layout.to_unknowns(marginal_factors(objective, rank, key=0))


def median_seconds(action, repeats):
    """After one call to warm up."""
    action()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
