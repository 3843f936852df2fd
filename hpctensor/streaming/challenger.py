"""Fits a challenger: a new model of a run of recent slices, which takes over if it predicts them clearly better."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpctensor.backends.hashing import derive_key
from hpctensor.backends.reference import NumpyBackend
from hpctensor.config import Config, StreamConfig
from hpctensor.cp.constraints import Constraints
from hpctensor.errors import InputError
from hpctensor.fitting.pipeline import fit_dataset
from hpctensor.labels import Labels
from hpctensor.runtime.supervision import StopRequests
from hpctensor.solvers.als import minimise_rows
from hpctensor.streaming.adaptation import BufferedSlice
from hpctensor.streaming.learner import Learner
from hpctensor.streaming.model import OUTLIER_WEIGHT, SolvedSlice, StreamModel
from hpctensor.streaming.slices import TensorSchema
from hpctensor.streaming.warmup import cyclic_factors, dataset_of

_STARTS = 3
"""They are few, since the stream waits meanwhile, and a later challenger can try again."""
_FEWEST_SLICES = 3
"""To fit to, and to test on: a standard error needs as many."""
_HELD_OUT = 0.25
_LEAST_GAIN = 0.002
"""As a share of the deviance."""
_LEAST_CELLS_GAINED = 20
"""The same, as the deviance of so many cells. It amounts to about ten in the logarithm of the likelihood."""


@dataclass(frozen=True)
class Successor:
    """A challenger that has won."""

    learner: Learner
    between: np.ndarray
    """The inner products of the old components with its own."""
    gram: np.ndarray
    """The inner products among its own components."""
    rows: dict[int, np.ndarray]
    """The time rows of the run's slices, by their numbers."""

    def carry_over(self, rows: np.ndarray) -> np.ndarray:
        """Returns new time rows for all slices so far, given the old model's. Collective.

        Each minimises the squared distance between the old and the new model of its slice, under the streamed mode's
        constraints. The run's slices get the rows that were fitted to their data.
        """
        model = self.learner.model
        host = NumpyBackend(np.dtype(float))
        carried = rows @ self.between @ np.linalg.pinv(self.gram, 1e-10, hermitian=True)
        limits = tuple(
            each for each in model.structure.factors[model.time].constraints.nonsmooth if not each.is_penalty
        )
        for _ in range(10 * bool(limits)):
            minimise_rows(carried, self.gram, -rows @ self.between, Constraints((), limits), host)
        carried[~rows.any(axis=1)] = 0
        carried[list(self.rows)] = list(self.rows.values())
        return model.comm.broadcast(carried)


def challenge(
    run: Sequence[BufferedSlice],
    incumbent: Learner,
    warmup: Config,
    settings: StreamConfig,
    schemas: Mapping[str, TensorSchema],
    labels: Mapping[str, Labels],
) -> Successor | None:
    """Fits a challenger, and returns it if it wins, updated to the end of the run. Collective.

    It is fitted to the run's first slices, and then streams the last ones. It wins if its mean gain on those is more
    than two standard errors, and more than the least gain.
    """
    old = incumbent.model
    comm = incumbent.model.comm
    ordinary = [each for each in run if each.weight > OUTLIER_WEIGHT]
    cut = len(ordinary) - max(int(_HELD_OUT * len(ordinary)), _FEWEST_SLICES)
    training = ordinary[:cut]
    held_out = ordinary[cut:]
    if cut < _FEWEST_SLICES:
        return None
    try:
        dataset = dataset_of([each.piece for each in training], settings.mode, schemas, labels)
        if not comm.sum([sum(map(len, tensor.chunks)) for tensor in dataset.tensors]).all():
            return None
        fitted, _ = fit_dataset(
            _config(warmup, old, run[-1].number), dataset, old.backend, None, _Uninterrupted(), comm, lambda _: None
        )
    except InputError:
        # A tensor is missing from the run, or a fit would not find the memory. The stream can do without.
        return None
    factors, rows = cyclic_factors(fitted, old.structure, settings.mode, comm)
    order = comm.broadcast(_pairing(_own_rows(old), factors, old))
    factors = {mode: np.ascontiguousarray(own[:, order]) for mode, own in factors.items()}
    model = StreamModel(old.structure, settings.mode, old.tensors, factors, old.backend, comm)
    learner = Learner(model, settings, derive_key(warmup.seed))
    past = [SolvedSlice(each.number, row, each.piece) for each, row in zip(training, rows[:, order], strict=True)]
    learner.initialize(past)
    found = {solved.number: solved.time_row for solved in past}
    losses = {}
    for each in run:
        if each.number not in found:
            objective, found[each.number] = learner.solve(each.piece, each.number)
            losses[each.number] = objective.weighted(objective.losses(model.factors))
            learner.learn(SolvedSlice(each.number, found[each.number], each.piece, each.weight), objective)
    gains = np.array([(each.loss - losses[each.number]) / max(each.deviance, 1e-300) for each in held_out])
    least = max(_LEAST_GAIN, _LEAST_CELLS_GAINED / sum(each.cells for each in held_out))
    if not comm.broadcast(gains.mean() > max(least, 2 * gains.std(ddof=1) / np.sqrt(len(gains)))):
        return None
    new = _own_rows(model)
    return Successor(learner, _overlaps(_own_rows(old), new, old), _overlaps(new, new, old), found)


def _config(warmup: Config, model: StreamModel, number: int) -> Config:
    """Returns the warm-up's keys for a fit that starts afresh, keeps the tensors' weights, and runs to its end."""
    keys = {
        "tensors": {
            own.name: warmup.tensors[own.name].model_copy(update={"weight": own.weight}) for own in model.tensors
        },
        "init": warmup.init if isinstance(warmup.init, str) else "auto",
        "starts": _STARTS if warmup.starts == "auto" else warmup.starts,
        "seed": derive_key(warmup.seed, number) % 2**31,
        "checkpoint": None,
        "output": None,
        "time_limit": np.inf,
    }
    return warmup.model_copy(update=keys)


class _Uninterrupted(StopRequests):
    """Leaves signals to the stream, which heeds them after the slice, where a checkpoint can hold its state."""

    @contextmanager
    def listening(self, *_: Any) -> Iterator[None]:
        yield


def _own_rows(model: StreamModel) -> dict[str, np.ndarray]:
    return {model.structure.names[n]: model.distributed(n).rows for n in model.spatial}


def _overlaps(left: dict[str, np.ndarray], right: dict[str, np.ndarray], model: StreamModel) -> np.ndarray:
    """Returns the inner products between two models' components, from each process's rows. Collective."""
    names = model.structure.names
    products = {}
    for n in model.spatial:
        rows = min(len(left[names[n]]), len(right[names[n]]))
        products[n] = model.comm.sum(left[names[n]][:rows].T.astype(float) @ right[names[n]][:rows])
    pairs = zip(model.tensors, model.structure.modes, strict=True)
    return np.sum(
        [t.weight * np.prod([products[n] for n in modes if n != model.time], axis=0) for t, modes in pairs], 0
    )


def _pairing(old: dict[str, np.ndarray], new: dict[str, np.ndarray], model: StreamModel) -> np.ndarray:
    """Returns the order of the new components that pairs them with the old ones by congruence. Collective."""
    from scipy.optimize import linear_sum_assignment

    norms = np.sqrt(np.outer(_overlaps(old, old, model).diagonal(), _overlaps(new, new, model).diagonal()))
    return linear_sum_assignment(abs(_overlaps(old, new, model)) / np.where(norms > 0, norms, 1), maximize=True)[1]
