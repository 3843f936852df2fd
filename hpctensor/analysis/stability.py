"""How well each component comes back in refits to random halves of the data."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.stats import trim_mean

from hpctensor.analysis.arguments import is_whole
from hpctensor.analysis.comparison import Congruence, presence
from hpctensor.analysis.data import read_data
from hpctensor.analysis.resampling import half_of
from hpctensor.analysis.sources import check_constraints_saved, data_by_tensor, with_fitted_sources
from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config
from hpctensor.config.values import Matrices
from hpctensor.cp.ktensor import FORECAST
from hpctensor.errors import InputError, Interrupted
from hpctensor.fitting.pipeline import fit_dataset
from hpctensor.io.labels.coupling import JoinedMode
from hpctensor.io.labels.nesting import nest
from hpctensor.io.models.fitted import FittedModel
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.runtime.resources import choose_backend
from hpctensor.runtime.supervision import StopRequests
from hpctensor.search.driver import Observer, Progress
from hpctensor.search.strategy import FEWEST_VALUES, STARTS
from hpctensor.tensor import Dataset, mode_of

_MOST_REFITS = 1000
_FEWEST_VALUES = 20
# Ranks that are too high creep on for ever, and would take most of the time.
_SEARCH = {"max_iterations": 200, "tolerance": 1e-5}
# A share that is rounding error.
_EMPTY = 1e-8
# The usual least expected count for a test on counts.
_FEWEST_EVENTS = 5
# It keeps the cosines' matrices regular where two components are the same.
_JITTER = 1e-6


def stability(
    model: FittedModel, data: Any, refits: int, settings: Mapping[str, Any], comm: Communicator, observer: Observer
) -> list[float]:
    """Returns, for each component, the trimmed mean of its congruence with refits to random halves. Collective."""
    if model.status == FORECAST:
        raise InputError("A forecast has no data to be refitted to. Ask the model that it was made from.")
    if not is_whole(refits, 1, _MOST_REFITS):
        raise InputError(f"Ask for 1 to {_MOST_REFITS:,} refits, not {refits!r}.")
    model = model.gathered()
    for key in settings.keys() & {"rank", "init", "output"}:
        raise InputError(f"stability would ignore `{key}`. Remove it.")
    given = data_by_tensor(model, data, model.modes, comm)
    observer(Progress("reading"))
    config, aligned = read_data(model, {name: given.get(name) for name in model.modes}, _SEARCH | {**settings}, comm)
    config = _with_new_starts(model, with_fitted_sources(model, config))
    dataset = _with_nesting(config, aligned.dataset, comm)
    scores = [_reproduced(model, refit) for refit in _refitted(config, dataset, refits, comm, observer)]
    # One refit that ends in a poor minimum should not count against a component, nor one lucky one for it.
    return comm.broadcast((trim_mean(scores, 0.2, axis=0) * _has_substance(model, config)).tolist())


def _with_new_starts(model: FittedModel, config: Config) -> Config:
    """Returns the settings of the refits. Only a fixed factor is taken from the model."""
    check_constraints_saved(config)
    fixed = [mode for mode, own in config.constraints.items() if any(each.is_fixed for each in own)]
    given = Matrices({mode: model.factors[mode].whole() * model.scales.get(mode, 1) for mode in fixed})
    changes: dict[str, Any] = {"checkpoint": None, "time_limit": np.inf}
    if fixed:
        # A fit that is given any factor makes one start, but here the other factors are as open as in any fit.
        changes |= {"init": given, "starts": STARTS if config.starts == "auto" else config.starts}
    return config.model_copy(update=changes)


def _with_nesting(config: Config, dataset: Dataset, comm: Communicator) -> Dataset:
    """Returns the dataset with the coarse row of each fine one, which an array does not tell. Collective."""
    uses = [(mode_of(axis), keys) for tensor in config.tensors.values() for axis, keys in tensor.mode_keys.items()]
    groups = dict(dataset.groups)
    for mode, keys in uses:
        if keys.of and mode not in groups:
            fine_keys = next((own for each, own in uses if each == keys.of and own.is_binned), None)
            coarse = JoinedMode(dataset.labels[mode], {}, {}, {})
            _, groups[mode] = nest(f"modes.{mode}", keys, coarse, dataset.labels[keys.of], fine_keys, comm)
    return replace(dataset, groups=groups)


def _refitted(
    config: Config, dataset: Dataset, refits: int, comm: Communicator, observer: Observer
) -> Iterator[FittedModel]:
    """Yields a fit to each half of each random split. A tensor that has too few values to spare any stays whole."""
    backend = choose_backend(config, threads_per_process(comm), comm)
    listed = comm.sum([sum(map(len, tensor.chunks)) for tensor in dataset.tensors])
    if listed.max() < _FEWEST_VALUES:
        raise InputError(f"The data have only {listed.max()} values, too few to resample. Bring more data.")
    for number in range(refits):
        tensors = [replace(tensor, chunks=list(tensor.chunks)) for tensor in dataset.tensors]
        for t in np.flatnonzero(listed >= min(FEWEST_VALUES, listed.max())).tolist():
            shape, loss = [len(dataset.labels[m]) for m in tensors[t].modes], config.tensors[tensors[t].name].loss
            key = derive_key(config.seed, t, number // 2, 2)
            tensors[t] = half_of(tensors[t], shape, loss, key, bool(number % 2), comm)

        def tell(now: Progress, stage: str = f"refit {number + 1} of {refits}") -> None:
            observer(replace(now, stage=stage))

        keys = config.model_copy(update={"seed": derive_key(config.seed, number)})
        refit, _ = fit_dataset(keys, replace(dataset, tensors=tensors), backend, None, StopRequests(), comm, tell)
        if refit.status == "interrupted":
            raise Interrupted("Stopped by Ctrl-C. The model is as it was.")
        yield refit.gathered()


def _reproduced(model: FittedModel, refit: FittedModel) -> np.ndarray:
    """Returns, for each component, how well a refit reproduces it: the lesser of two cosines.

    Take each component as a vector with an entry for each cell. The first cosine is between it and the plane of the
    refit's two nearest components, since it may have come back in two pieces. The second is between the span of all the
    refit's components and its part orthogonal to the model's larger ones, since a piece of a true component adds only
    noise to them.
    """
    is_there = refit.shares > _EMPTY
    own = Congruence.of(model, model).terms.sum(axis=0)
    across = Congruence.of(model, refit).terms.sum(axis=0) * is_there
    theirs = Congruence.of(refit, refit).terms.sum(axis=0) * np.outer(is_there, is_there)
    jitter = _JITTER * np.eye(model.rank)
    nearest = abs(across).argmax(axis=1)
    first = np.take_along_axis(across, nearest[:, None], axis=1)
    second = np.square(across - first * theirs[nearest]) / (1 + _JITTER - np.square(theirs[nearest]))
    whole = np.square(first[:, 0]) + second.max(axis=1)
    order = np.argsort(-np.sum([presence(model, name) for name in model.modes], axis=0), kind="stable")
    added = np.empty_like(across)
    added[order] = solve_triangular(np.linalg.cholesky(own[order][:, order] + jitter), across[order], lower=True)
    spanned = np.einsum("rs,sr->r", added, np.linalg.solve(theirs + jitter, added.T))
    return np.sqrt(np.minimum(whole, spanned).clip(0, 1))


def _has_substance(model: FittedModel, config: Config) -> np.ndarray:
    """Returns whether each component is more than an artefact of the prior, or empty.

    A prior gives every refit the same flat component. That holds fewer events than the rows it spreads over in any
    mode.
    """
    has_any = np.zeros(model.rank, bool)
    for name, modes in model.modes.items():
        shares, fitted = model.shares_of(name), model.fitted_to(name)
        if not config.tensors[name].loss.nonnegative:
            has_any |= shares > _EMPTY
            continue
        sums = np.array([model.factors[mode].whole().sum(axis=0, dtype=float) for mode in modes])
        events = np.maximum(model.weights[name] * sums.prod(axis=0) * fitted.observed, shares * fitted.nonzeros)
        # The square of a unit column's sum is the number of rows that it spreads over.
        has_any |= (shares > _EMPTY) & (events >= np.maximum(np.square(sums).min(axis=0), _FEWEST_EVENTS))
    return has_any
