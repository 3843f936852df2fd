"""What a dataset or a model holds, for `hpctensor info`."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpctensor.io.cells import distinct_cells
from hpctensor.io.models import IMPORTED, read_model
from hpctensor.io.models.result import read_summary
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Dataset, SparseTensor


def describe(dataset: Dataset, comm: Communicator) -> dict[str, Any]:
    """Facts that JSON can hold, the same on every process. Collective."""
    tensors = {
        tensor.name: _describe_tensor(tensor, [len(dataset.labels[mode]) for mode in tensor.modes], comm)
        for tensor in dataset.tensors
    }
    return {"tensors": tensors, "overlaps": dataset.overlaps}


def describe_model(path: Path) -> dict[str, Any]:
    """The summary of its fit. A model from `ktensor` text has no record of one, and gives its weights. Local."""
    if h5py.is_hdf5(path) and (summary := read_summary(path))["status"] != IMPORTED:
        return summary
    model = read_model(path)
    tensors = {
        name: {**facts, "weights": model.weights[name].tolist()} for name, facts in model.summary["tensors"].items()
    }
    return {**model.summary, "tensors": tensors}


def _describe_tensor(tensor: SparseTensor, shape: list[int], comm: Communicator) -> dict[str, Any]:
    counts, total = np.zeros(3, np.int64), 0.0
    for cells in filter(None, distinct_cells(tensor.chunks, shape, comm)):
        counts += np.array([len(cells), np.sum(cells.values == 0), np.sum(np.isnan(cells.values))])
        total += np.nansum(cells.values)
    listed, zeros, missing = comm.sum(counts).tolist()
    return {
        "modes": list(tensor.modes),
        "shape": shape,
        "nonzeros": listed - zeros - missing,
        "listed_zeros": zeros if tensor.absent == "missing" else 0,
        "listed_missing": missing,
        "sum": float(comm.sum([total])[0]),
        "absent": tensor.absent,
        "left_out": tensor.left_out,
    }
