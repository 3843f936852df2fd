"""Settles `loss: auto` by what the data measure."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from hpctensor.config import Config
from hpctensor.config.values import AutoLoss, Matrices
from hpctensor.cp.constraints import Orthogonal
from hpctensor.cp.ktensor import Ktensors
from hpctensor.io.models import read_model
from hpctensor.io.tensors import stored_measure
from hpctensor.objective.losses import Bernoulli, Gaussian, Loss, Poisson
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Measure

_LIKELIHOODS: dict[Measure | None, Callable[[], Loss]] = {"count": Poisson, "presence": Bernoulli, None: Gaussian}


def with_default_losses(config: Config, comm: Communicator) -> Config:
    """Returns the configuration with Poisson for counted rows, Bernoulli for presence, and least squares for the rest.

    Only losses that are `auto` change. They all become least squares if a key asks for it. Collective.
    """
    left_open = {name: keys for name, keys in config.tensors.items() if isinstance(keys.loss, AutoLoss)}
    measures = dict.fromkeys(left_open)
    with comm.agreement():
        if comm.is_root:
            found = {name: keys.measure or stored_measure(keys) for name, keys in left_open.items()}
            measures = found if any(found.values()) and not any(_needs_least_squares(config)) else measures
    settled = {
        name: left_open[name].model_copy(update={"loss": _LIKELIHOODS[measure]()})
        for name, measure in comm.broadcast(measures).items()
    }
    return config.model_copy(update={"tensors": config.tensors | settled})


def _needs_least_squares(config: Config) -> Iterator[bool]:
    """Yields for each key whether it asks for something that only least squares or signed factors allow."""
    yield config.solver.method in ("als", "gauss_newton")
    yield "nonnegative" in config.model_fields_set and config.nonnegative is not True
    yield config.shrink not in ("auto", 0)
    for constraint in (each for own in config.constraints.values() for each in own):
        low, high = constraint.bounds
        yield -np.inf < low < 0 or high <= 0 or isinstance(constraint, Orthogonal) or not constraint.is_built_in
    start = read_model(config.init) if isinstance(config.init, Path) else config.init
    if isinstance(start, Ktensors):
        yield "gaussian" in start.losses.values()
    if isinstance(start, Matrices):
        matrices = start.given.values() if isinstance(start.given, Mapping) else start.given
        yield any(matrix is not None and (matrix < 0).any() for matrix in matrices)
