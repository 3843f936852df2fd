"""Standardises new data by the means and deviations of those that a model was fitted to, not by their own."""

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.numbering import find_rows
from hpctensor.io.sources import Source
from hpctensor.io.standardizing import row_statistics, standardized
from hpctensor.ktensor import Ktensors
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import SparseTensor


def unstandardized(source: Source) -> Source:
    if not source.wide_mode:
        return source
    modes = {name: mode.model_copy(update={"standardize": None}) for name, mode in source.table_modes.items()}
    return source.model_copy(update={"modes": modes})


def in_recorded_units(
    tensor: SparseTensor,
    labels: dict[str, np.ndarray],
    source: Source,
    recorded: Source,
    model: Ktensors,
    comm: Communicator,
) -> None:
    """Changes the values of a tensor that was read `unstandardized`. An array is taken as it stands. Collective."""
    mode = recorded.wide_mode
    if not (mode and recorded.table_modes[mode].standardize and source.table_modes):
        return
    known, means, deviations = _statistics(tensor.name, recorded, mode, model, comm)
    rows, n = find_rows(labels[mode], known), tensor.modes.index(mode)
    # A column that the fit did not have is in no known units.
    tensor.chunks[:] = standardized(tensor.chunks, n, np.where(rows < 0, np.nan, means[rows]), deviations[rows])


def _statistics(
    name: str, recorded: Source, mode: str, model: Ktensors, comm: Communicator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mode's labels, and the mean and deviation of each, from the table that was fitted."""
    cause = f"Tensor {name} was standardized, so the table that it was fitted to is needed as it was"
    try:
        dataset = read_dataset({name: unstandardized(recorded)}, comm)
    except InputError as error:
        raise InputError(f"{cause}. {error}") from None
    [tensor], labels = dataset.tensors, dataset.labels[mode]
    counts, means, deviations = row_statistics(tensor.chunks, tensor.modes.index(mode), len(labels), comm)
    if counts.sum() != model.summary["tensors"][name]["nonzeros"]:
        raise InputError(f"{cause}, but it has changed. Restore it, or fit again.")
    return labels, means, deviations
