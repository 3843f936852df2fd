"""Whether a model suits its data: the fit of each row of a mode, and the consistency of its core."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.misfits import Observed
from hpctensor.analysis.recorded import by_tensor, check_mode
from hpctensor.analysis.row_measures import observed_measures
from hpctensor.backends.base import slices
from hpctensor.backends.tiling import run_starts
from hpctensor.cp.ktensor import Ktensors
from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
from hpctensor.io.labels import label_series
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries

_MOST_CORE_ENTRIES = 2**16
_NUMBERS_AT_ONCE = 2**23


def row_fit(model: Ktensors, mode: str, data: Any, settings: Mapping[str, Any], comm: Communicator) -> pl.DataFrame:
    """A line for each row of the mode, in each tensor that has data for it. Collective."""
    check_mode(model, mode)
    model = model.gathered()
    tensors = [name for name, modes in model.modes.items() if mode in modes]
    measures = observed_measures(model, mode, tensors, data, settings, comm)
    if measures is None:
        raise InputError(f"The model does not record a file for tensor {tensors[0]}. Give its data.")
    factor = model.factors[mode].whole().astype(float)
    leverage = np.einsum("ir,ri->i", factor, np.linalg.pinv(factor))
    frames = []
    for name, cells, loss, size in zip(tensors, measures.listed.T, measures.deviance.T, measures.size.T, strict=True):
        loss = np.maximum(loss, 0)
        columns = {"cells": cells, "loss": loss, "relative_loss": loss / np.where(size > 0, size, np.nan)}
        frame = pl.DataFrame({"label": label_series(mode, model.labels[mode]), **columns, "leverage": leverage})
        frames.append(frame.filter(~np.isnan(cells)).select(pl.lit(name).alias("tensor"), pl.all()))
    return pl.concat(frames).fill_nan(None).cast({"cells": pl.Int64})


def core_consistency(model: Ktensors, data: Any, settings: Mapping[str, Any], comm: Communicator) -> float | None:
    """100 (1 - |G - I|^2 / rank), for the least-squares Tucker core G of the model's factors. Collective.

    It is from Bro and Kiers (Journal of Chemometrics, 2003). The weights are spread evenly over the modes.
    """
    [(name, modes), *others] = model.modes.items()
    rank = model.rank
    if others or model.losses[name] != "gaussian" or model.fitted_to(name).observed < 1 or len(modes) < 3:
        return None
    if rank > min(len(model.labels[mode]) for mode in modes) or rank ** len(modes) > _MOST_CORE_ENTRIES:
        return None
    observed = Observed.read(model, name, by_tensor(model, data, [name], comm).get(name), settings, comm)
    sizes = abs(observed.weights.astype(float)) ** (1 / len(modes))
    inverses = [np.linalg.pinv(factor * sizes).T for factor in observed.factors]
    core, listed = np.zeros(rank ** len(modes)), 0
    for cells in filter(None, distinct_cells(observed.tensor.chunks, list(map(len, inverses)), comm)):
        listed += len(cells)
        core += _times_matrices(cells, inverses)
    core = comm.sum(core).reshape([rank] * len(modes))
    has_gaps = observed.tensor.absent == "missing" and comm.sum([listed])[0] < np.prod(list(map(len, inverses)))
    if has_gaps or np.isnan(core).any():
        return None
    core[np.diag_indices(rank, len(modes))] -= np.where(observed.weights < 0, -1, 1)
    return float(100 * (1 - np.square(core).sum() / rank))


def _times_matrices(cells: Entries, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Sorted cells, multiplied in each mode by a matrix's transpose, as a vector. Fibers are summed from the last."""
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
