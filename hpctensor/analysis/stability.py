"""How well each component comes back in refits to random halves of the data."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.linalg import solve_triangular
from scipy.stats import trim_mean

from hpctensor.analysis.aligned import read_aligned
from hpctensor.analysis.comparison import Likeness, mean_shares, presence
from hpctensor.analysis.recorded import by_tensor, config_for, recorded_keys
from hpctensor.analysis.resampling import half_of
from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config
from hpctensor.config.values import Matrices
from hpctensor.cp.ktensor import FORECAST, Ktensors
from hpctensor.errors import InputError, Interrupted
from hpctensor.fitting.driver import Observer, Progress
from hpctensor.fitting.holdout import FEWEST_LISTED
from hpctensor.fitting.pipeline import fit_dataset
from hpctensor.fitting.resources import choose_backend
from hpctensor.fitting.supervision import StopRequests
from hpctensor.parallel.communicator import Communicator, threads_per_process

_MOST_REFITS = 1000
_FEWEST_VALUES = 20
# Ranks that are too high creep on for ever, and would take most of the time.
_SEARCH = {"max_iterations": 200, "tolerance": 1e-5}
_EMPTY, _FEWEST_EVENTS = 1e-8, 5
# It keeps the cosines' matrices regular where two components are the same.
_JITTER = 1e-6


def stability(
    model: Ktensors, data: Any, refits: int, settings: Mapping[str, Any], comm: Communicator, observer: Observer
) -> pl.DataFrame:
    """Each `component` with its `share` and `stability`, which also goes into the model's summary. Collective."""
    if model.status == FORECAST:
        raise InputError("A forecast has no data to be refitted to. Ask the model that it was made from.")
    if not hasattr(refits, "__index__") or not 1 <= refits <= _MOST_REFITS:
        raise InputError(f"Ask for 1 to {_MOST_REFITS:,} refits, not {refits!r}.")
    model = model.gathered()
    config = _refit_keys(model, by_tensor(model, data, model.modes, comm), settings, comm)
    scores = [_reproduced(model, refit) for refit in _refitted(model, config, refits, comm, observer)]
    # One refit that ends in a poor minimum should not count against a component, nor one lucky one for it.
    stabilities = comm.broadcast(trim_mean(scores, 0.2, axis=0) * _has_substance(model, config))
    shares = mean_shares(model)
    described = model.summary.setdefault("components", [{"share": share} for share in shares.tolist()])
    for component, value in zip(described, stabilities.tolist(), strict=True):
        component["stability"] = value
    return pl.DataFrame({"component": np.arange(model.rank) + 1, "share": shares, "stability": stabilities})


def _refit_keys(model: Ktensors, data: Mapping[str, Any], settings: Mapping[str, Any], comm: Communicator) -> Config:
    """Those that the fit settled on, with new starts. Only a fixed factor is taken from the model."""
    for key in settings.keys() & {"rank", "init", "output"}:
        raise InputError(f"stability would ignore `{key}`. Remove it.")
    keys = {"constraints": recorded_keys(model).get("constraints", {}), **_SEARCH, **settings}
    config = config_for(model, {name: data.get(name) for name in model.modes}, None, keys, comm)
    fixed = [mode for mode, own in config.constraints.items() if any(each.is_fixed for each in own)]
    given = Matrices({mode: model.factors[mode].whole() * model.scales.get(mode, 1) for mode in fixed})
    return config.model_copy(update={"init": given if fixed else "auto", "checkpoint": None, "time_limit": np.inf})


def _refitted(
    model: Ktensors, config: Config, refits: int, comm: Communicator, observer: Observer
) -> Iterator[Ktensors]:
    """Models of both halves of each split. A tensor that has too few values to spare any stays whole."""
    backend = choose_backend(config, threads_per_process(comm), comm)
    observer(Progress("reading"))
    dataset = read_aligned(model, config.tensors, None, comm).dataset
    listed = comm.sum([sum(map(len, tensor.chunks)) for tensor in dataset.tensors])
    if listed.max() < _FEWEST_VALUES:
        raise InputError(f"The data have only {listed.max()} values, too few to resample. Bring more data.")
    for number in range(refits):
        tensors = [replace(tensor, chunks=list(tensor.chunks)) for tensor in dataset.tensors]
        for t in np.flatnonzero(listed >= min(FEWEST_LISTED, listed.max())).tolist():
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


def _reproduced(model: Ktensors, refit: Ktensors) -> np.ndarray:
    """For each component the lesser of two cosines, in which components are vectors with an entry for each cell.

    One is with the refit's nearest component, which may have come back in two pieces. The other is between all that
    the refit spans and what the component adds to the larger ones, for a piece of a true component adds only noise.
    """
    is_there = mean_shares(refit) > _EMPTY
    own = Likeness.of(model, model).terms.sum(axis=0)
    across = Likeness.of(model, refit).terms.sum(axis=0) * is_there
    theirs = Likeness.of(refit, refit).terms.sum(axis=0) * np.outer(is_there, is_there)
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


def _has_substance(model: Ktensors, config: Config) -> np.ndarray:
    """A prior gives every refit the same flat component, which holds fewer events than it has rows in any mode."""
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
