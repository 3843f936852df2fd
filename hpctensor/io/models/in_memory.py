"""A model as pandas and xarray hold it, and as the bytes of a pickle."""

import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.cp.ktensor import Ktensors
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.models.result import read_result, write_result
from hpctensor.parallel.communicator import Communicator
from hpctensor.times import ISO_TIME

_IN_UTC = re.compile(ISO_TIME.pattern + r"\+00:00")


def pandas_index(mode: str, labels: np.ndarray) -> Any:
    """Labels that are times become times."""
    import pandas as pd

    for pattern in (ISO_TIME, _IN_UTC) if labels.dtype == object else ():
        if all(map(pattern.fullmatch, labels)):
            with suppress(ValueError):
                return pd.to_datetime(labels, format="ISO8601").rename(mode)
    return pd.Index(labels, name=mode)


def xarray_factor(model: Ktensors, mode: str, factor: np.ndarray) -> Any:
    import xarray as xr

    coords = [(mode, pandas_index(mode, model.labels[mode].gather())), _components(model)]
    return xr.DataArray(factor.copy(), coords, name=_unused(f"{mode}_factor", model))


def xarray_dataset(model: Ktensors, factors: Mapping[str, np.ndarray]) -> Any:
    """A variable for each factor, and `weights`, which has a dimension for the tensors if there are several."""
    import xarray as xr

    weights = xr.DataArray(
        list(model.weights.values()), [(_unused("tensor", model), list(model.weights)), _components(model)]
    )
    variables = [xarray_factor(model, mode, factor) for mode, factor in factors.items()]
    variables.append(
        (weights if len(weights) > 1 else weights[0].reset_coords(drop=True)).rename(_unused("weights", model))
    )
    return xr.Dataset({variable.name: variable for variable in variables})


def _components(model: Ktensors) -> tuple[str, np.ndarray]:
    return _unused("component", model), np.arange(1, model.rank + 1)


def _unused(name: str, model: Ktensors) -> str:
    return _unused(f"{name}_", model) if name in model.factors else name


def result_bytes(model: FittedModel) -> bytes:
    """A result file, which later versions will read, as they might not the classes of today. The factors are whole."""
    with tempfile.TemporaryDirectory() as folder:
        write_result(path := Path(folder, "model.h5"), model, Communicator())
        return path.read_bytes()


def from_result_bytes(content: bytes) -> FittedModel:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.h5")).write_bytes(content)
        return read_result(path)
