"""Whether a model suits its data: the fit of each row of a mode, and the consistency of its core."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.arguments import checked_mode, tensors_with
from hpctensor.analysis.data import observe, observe_all
from hpctensor.analysis.sources import tensor_and_data
from hpctensor.backends.base import slices
from hpctensor.backends.tiling import run_starts
from hpctensor.errors import InputError
from hpctensor.io.models.fitted import FittedModel
from hpctensor.labels import label_series
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries

_MOST_CORE_ENTRIES = 2**16
_NUMBERS_AT_ONCE = 2**23


def row_fit(
    model: FittedModel, mode: str, data: Any, tensor: str | None, changes: Mapping[str, Any], comm: Communicator
) -> pl.DataFrame:
    """Returns each row's deviance and leverage, for each tensor that has the mode and has data. Collective.

    The leverage of row i of a factor A is entry (i, i) of the hat matrix A (A'A)^+ A'.
    """
    tensors = tensors_with(model, checked_mode(model, mode), tensor)
    model = model.gathered()
    found = observe_all(model, tensors, data, changes, comm)
    if not found:
        raise InputError(f"The model does not record a file for tensor {tensors[0]}. Give its data.")
    factor = model.factors[mode].whole().astype(float)
    leverage = np.einsum("ir,ri->i", factor, np.linalg.pinv(factor))
    labels = label_series("label", model.labels[mode].gather())
    frames = []
    for name, observations in found.items():
        rows = observations.grouped([model.modes[name].index(mode)])
        deviance = np.maximum(rows.deviance(), 0)
        size = rows.weighted_sum((lambda x, m: abs(x)) if observations.loss.nonnegative else (lambda x, m: x * x))
        columns = {
            "cells": rows.listed(),
            "loss": deviance,
            "relative_loss": deviance / np.where(size > 0, size, np.nan),
        }
        frame = pl.DataFrame({"label": labels, **columns, "leverage": leverage}).filter(rows.cells() > 0)
        frames.append(frame.select(pl.lit(name).alias("tensor"), pl.all()))
    return pl.concat(frames).fill_nan(None).cast({"cells": pl.Int64})


def core_consistency(model: FittedModel, data: Any, settings: Mapping[str, Any], comm: Communicator) -> float | None:
    """Returns the core consistency diagnostic of Bro and Kiers (Journal of Chemometrics, 2003). Collective.

    It is 100 (1 - |G - I|^2 / rank), for the superdiagonal tensor I and the least-squares Tucker core
    G = X x_1 A_1^+ ... x_N A_N^+, with the weights shared evenly among the factors A_n. It is None unless the model is
    of unweighted least squares, for one complete tensor of three or more modes, and the core is identified and small.
    """
    [(name, modes), *others] = model.modes.items()
    rank = model.rank
    if (
        others
        or model.offsets
        or model.losses[name] != "gaussian"
        or model.fitted_to(name).observed < 1
        or len(modes) < 3
    ):
        return None
    if rank > min(len(model.labels[mode]) for mode in modes) or rank ** len(modes) > _MOST_CORE_ENTRIES:
        return None
    model = model.gathered()
    observations = observe(model, *tensor_and_data(model, data, None, comm), settings, comm)
    if observations.tensor.is_weighted or sum(observations.counts()) < math.prod(map(len, observations.factors)):
        return None
    sizes = abs(observations.weights.astype(float)) ** (1 / len(modes))
    inverses = [np.linalg.pinv(factor * sizes).T for factor in observations.factors]
    own = sum(
        (_times_matrices(cells, inverses) for cells in observations.entries() if cells), np.zeros(rank ** len(modes))
    )
    core = comm.sum(own).reshape([rank] * len(modes))
    core[np.diag_indices(rank, len(modes))] -= np.where(observations.weights < 0, -1, 1)
    return float(100 * (1 - np.square(core).sum() / rank))


def _times_matrices(cells: Entries, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Returns X x_1 M_1' ... x_N M_N' as a vector, for the sorted cells of X. The last mode is contracted first."""
    rank = matrices[0].shape[1]
    total = np.zeros((rank, rank ** (len(matrices) - 1)))
    for some in slices(len(cells), total.shape[1], _NUMBERS_AT_ONCE):
        coords, sums = list(cells[some].coords), cells.values[some, None]
        for matrix in matrices[:0:-1]:
            products = (matrix[coords.pop()][:, :, None] * sums[:, None, :]).reshape(len(sums), -1)
            starts = run_starts(coords)
            coords, sums = [index[starts] for index in coords], np.add.reduceat(products, starts)
        total += matrices[0][coords[0]].T @ sums
    return total.ravel()
