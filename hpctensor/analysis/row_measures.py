"""What each row of a mode holds, and how well a model explains it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpctensor.analysis.data import observe_all
from hpctensor.analysis.sources import loss_of
from hpctensor.expectation.surprise import Measures, exposure_of
from hpctensor.io.models.fitted import FittedModel
from hpctensor.objective.losses import Loss
from hpctensor.observations import Observations
from hpctensor.parallel.communicator import Communicator


def recorded_losses(
    model: FittedModel, tensors: Sequence[str], settings: Mapping[str, Any], comm: Communicator
) -> dict[str, Loss]:
    """Collective."""
    return {name: loss_of(model, name, settings, comm) for name in tensors}


def sizes_of(model: FittedModel, tensor: str, mode: str, as_totals: bool = True) -> np.ndarray:
    """What each component adds to a row's total, or else to its norm, for an entry of 1 in the mode's factor."""
    sizes = model.weights[tensor].astype(float)
    for other, span in zip(model.modes[tensor], model.fitted_to(tensor).spans, strict=True):
        if other != mode:
            rows = model.factors[other].whole()[span.start : span.stop].astype(float)
            sizes = sizes * (rows.sum(axis=0) if as_totals else np.linalg.norm(rows, axis=0))
    return sizes


def totals_along(model: FittedModel, tensor: str, mode: str, models_mean: bool) -> np.ndarray:
    """Each row's observed total where that is stored, or else the model's if that stands for it. NaN is unknown."""
    fitted = model.fitted_to(tensor)
    if fitted.totals is not None and model.time and model.time.mode == mode:
        return fitted.totals
    totals = np.full(len(model.labels[mode]), np.nan)
    if models_mean:
        span = fitted.spans[model.modes[tensor].index(mode)]
        totals[span] = model.factors[mode].whole()[span] @ sizes_of(model, tensor, mode)
    return totals


def fitted_measures(model: FittedModel, mode: str, losses: Mapping[str, Loss]) -> Measures:
    """As much as can be said without the data."""
    totals = np.array([totals_along(model, name, mode, loss.models_mean) for name, loss in losses.items()]).T
    unknown = np.full_like(totals, np.nan)
    return Measures(totals, np.ones_like(totals), unknown, unknown, unknown, unknown)


def observed_measures(
    model: FittedModel, mode: str, tensors: Sequence[str], data: Any, settings: Mapping[str, Any], comm: Communicator
) -> Measures | None:
    """From `data`, or else from the files that were fitted. None if there are neither. Collective."""
    if not (found := observe_all(model, tensors, data, settings, comm)):
        return None
    table = np.full((len(Measures._fields), len(model.labels[mode]), len(tensors)), np.nan)
    for name, observations in found.items():
        table[..., tensors.index(name)] = _measured(observations, model.modes[name].index(mode))
    return Measures(*table)


def _measured(observations: Observations, axis: int) -> np.ndarray:
    """The `Measures` of each row."""
    rows, loss = observations.grouped([axis]), observations.loss
    others = [own[covered] for own, covered in zip(observations.factors, observations.rows, strict=True)]
    del others[axis]
    sums = np.prod([own.sum(axis=0, dtype=float) for own in others], axis=0)
    whole = observations.factors[axis] @ (observations.weights * sums)
    modelled = rows.sum(lambda x, m: m) + rows.sum_over_zeros(lambda m: m, "total")
    share = rows.cells() / np.prod([float(len(own)) for own in others])
    total, mass = rows.totals(), rows.sum(lambda x, m: abs(x))
    exposure = exposure_of(share, modelled, whole, total, mass, loss)
    size = mass if loss.nonnegative else rows.sum(lambda x, m: x * x)
    deviance = rows.deviance() if loss.zero_sum else rows.sum(loss.deviance)
    return np.where(share > 0, [total, exposure, rows.listed(), deviance, rows.worst(), size], np.nan)
