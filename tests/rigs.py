"""Builds the package's inner objects from a configuration, and runs its commands."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from hpctensor.backends.choice import make_backend
from hpctensor.config.request import load_config
from hpctensor.io.dataset import read_dataset
from hpctensor.problem.formulation import build_objective, structure_of
from hpctensor.solvers import SOLVERS, resolve

# With more processes than cores MPICH would spin, and Open MPI would refuse.
MPI_ENVIRONMENT = {
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "true",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "1",
    "MPIR_CVAR_POLLS_BEFORE_YIELD": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


class Rig:
    """An objective, addressed by whole dense factors."""

    def __init__(self, source, comm, backend="numpy", **settings):
        config = load_config(source, {"rank": 3, **settings}, comm)
        self.comm, self.backend = comm, make_backend(backend, config.dtype)
        dataset = read_dataset(config.tensors, comm)
        self.objective = build_objective(config, structure_of(config, dataset.modes), dataset, self.backend, comm)
        self.settings = resolve(config.solver, self.objective, config.rank)
        self.layout = self.objective.layout

    def solver(self):
        return SOLVERS[self.settings.method].create(self.objective, self.settings, 0, 0)

    def random_factors(self, rng, rank=3):
        """Zero in the rows that the problem leaves out."""
        draws = [rng.uniform(0.2, 1, (each.length, rank)) for each in self.layout.ownership]
        return self.gather(self.scatter(draws))

    def scatter(self, factors):
        return self.layout.scatter(factors)

    def gather(self, buffer):
        wholes = [np.zeros((each.length, buffer.shape[1])) for each in self.layout.ownership]
        for whole, each, rows in zip(wholes, self.layout.ownership, self.layout.rows, strict=True):
            whole[each.owned] = self.backend.to_host(buffer[rows])
        return [self.comm.sum(whole) for whole in wholes]

    def unknowns(self, factors):
        return self.layout.to_unknowns(self.scatter(factors))


def launch(*arguments, processes=1, folder=None, environment=None, seconds=120):
    """Runs Python, under mpiexec if there are several processes. A hang is a failure."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = [shutil.which("mpiexec", path=search), "-n", str(processes)] if processes > 1 else []
    assert None not in launcher, "mpiexec was not found: install the extra hpctensor[mpich]"
    variables = os.environ | MPI_ENVIRONMENT | {"MPIEXEC_TIMEOUT": str(seconds)} | (environment or {})
    command = [*launcher, sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=seconds + 10)
