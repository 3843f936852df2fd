"""How well a model predicts data: over all their observed cells, and at the worst ones."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.arguments import check_count
from hpctensor.analysis.data import observe
from hpctensor.analysis.prediction import with_values
from hpctensor.analysis.queries import labels_at
from hpctensor.analysis.sources import tensor_and_data
from hpctensor.io.models.fitted import FittedModel
from hpctensor.objective.losses import Loss, ZeroSum
from hpctensor.observations import Observations, slope_of_mean
from hpctensor.parallel.communicator import Communicator

# A fit has the same bound: below it, the constant that a loss adds under a logarithm would distort the baseline.
_SMALLEST_TYPICAL_VALUE = 1e-6


def score(
    model: FittedModel, data: Any, tensor: str | None, changes: Mapping[str, Any], comm: Communicator
) -> dict[str, Any]:
    """Returns the sums of the loss, the deviance and the squared error over one tensor's observed cells. Collective."""
    model = model.gathered()
    name, data = tensor_and_data(model, data, tensor, comm)
    observations = _with_scaled_loss(observe(model, name, data, changes, comm, is_lenient=True))
    loss, whole = observations.loss, observations.grouped()
    listed, zeros = observations.counts()
    floor, of_baseline = _losses_without_model(observations)
    [loss_value] = whole.loss().tolist()
    deviance = max(loss_value - floor, 0.0)
    closed_form: ZeroSum = None if slope_of_mean(loss) is None else "squares"
    [squares] = whole.weighted_sum(lambda x, m: np.square(x - loss.mean(m)))
    [squares] = squares + whole.sum_over_zeros(lambda m: np.square(loss.mean(m)), closed_form)
    facts = {
        "tensor": name,
        "loss": loss.name,
        "cells": listed + zeros,
        "zeros": zeros,
        "exact": bool(loss.zero_sum) or observations.has_few_zeros(),
        "loss_value": loss_value,
        "deviance": deviance,
        "unexplained": deviance / (of_baseline - floor if of_baseline > floor else max(listed, 1)),
        "rmse": math.sqrt(max(squares, 0.0) / (whole.weight()[0] or 1)),
        "left_out": observations.tensor.left_out,
    }
    return comm.broadcast(facts)


def worst_cells(
    model: FittedModel, data: Any, count: int, tensor: str | None, changes: Mapping[str, Any], comm: Communicator
) -> pl.DataFrame:
    """Returns the cells with the highest deviance: their labels, `observed`, `prediction` and `loss`. Collective."""
    check_count(count)
    model = model.gathered()
    name, data = tensor_and_data(model, data, tensor, comm)
    observations = observe(model, name, data, changes, comm)
    worst = observations.worst(count)
    modelled = observations.values_at(worst.coords)
    deviance = worst.weighted(observations.loss.deviance(worst.values, modelled))
    return with_values(labels_at(model, name, worst.coords), observed=worst.values, prediction=modelled, loss=deviance)


def _with_scaled_loss(observations: Observations) -> Observations:
    """Lowers the constant under a loss's logarithm where the model is that small itself, as a fit does."""
    if not observations.loss.nonnegative:
        return observations
    [total] = observations.grouped().sum(lambda x, m: m)
    loss = observations.loss.for_models_of_size(total / observations.counts()[0]) if total > 0 else observations.loss
    return observations if loss is observations.loss else replace(observations, loss=loss)


def _losses_without_model(observations: Observations) -> tuple[float, float]:
    """Returns the loss of the saturated model, which fits every cell, and that of the best constant one."""
    loss, whole = observations.loss, observations.grouped()
    listed, zeros = observations.counts()
    # Shrunk by one cell, so that data that are all ones have finite odds.
    weight = whole.weight()[0] * (1 + 1 / (listed + zeros)) if listed + zeros else 1
    baseline = _baseline(loss, whole.weighted_sum(lambda x, m: x)[0] / weight)
    sums = []
    for best in (loss.best_fit, lambda x: np.full_like(x, baseline)):
        with np.errstate(all="ignore"):
            [of_listed] = whole.weighted_sum(lambda x, m, best=best: loss.value(x, best(x)))  # type: ignore[misc]
            [of_a_zero] = loss.value(np.zeros(1), best(np.zeros(1)))
        sums.append(float(of_listed + (zeros * of_a_zero if zeros else 0)))
    return sums[0], sums[1]


def _baseline(loss: Loss, mean: float) -> float:
    if not loss.nonnegative:
        return loss.baseline(mean)
    typical = max(mean, _SMALLEST_TYPICAL_VALUE)
    return loss.baseline(typical) * mean / typical
