"""The result file. Its layout is in docs/results.md, and every later version must read this one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.files import check_format_version, reading
from hpctensor.io.hdf5 import open_hdf5, write_matrices
from hpctensor.ktensor import Ktensors, LocalRows
from hpctensor.parallel.communicator import Communicator

FORMAT_VERSION = 1


def write_result(path: Path, model: Ktensors, comm: Communicator) -> None:
    """Collective."""
    factors = ((f"factors/{mode}", factor) for mode, factor in model.factors.items())
    write_matrices(path, lambda file: _write_record(file, model), factors, comm)


def read_summary(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        return json.loads(file.attrs["summary"])


def read_result(path: Path) -> Ktensors:
    with _opened(path) as file:
        weights = dict(file["weights"].items())
        return Ktensors(
            factors={mode: LocalRows(factor[:]) for mode, factor in file["factors"].items()},
            labels={
                mode: (x.asstr() if h5py.check_string_dtype(x.dtype) else x)[:] for mode, x in file["labels"].items()
            },
            weights={name: stored[:] for name, stored in weights.items()},
            modes={name: tuple(stored.attrs["modes"]) for name, stored in weights.items()},
            losses={name: stored.attrs["loss"] for name, stored in weights.items()},
            history={name: series[:] for name, series in file["history"].items()},
            status=file.attrs["status"],
            config=file.attrs["config"],
            summary=json.loads(file.attrs["summary"]),
            stream={name: series[:] for name, series in file.get("stream", {}).items()},
        )


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    with reading(path), open_hdf5(path) as file:
        if file.attrs.get("kind") != "model":
            raise InputError(f"{path} is not a fitted model. `hpctensor fit` writes those.")
        check_format_version(path, file.attrs["format_version"], FORMAT_VERSION)
        yield file


def _write_record(file: h5py.File, model: Ktensors) -> None:
    file.attrs.update(
        kind="model",
        format_version=FORMAT_VERSION,
        status=model.status,
        config=model.config,
        summary=json.dumps(model.summary),
    )
    file.create_group("factors", track_order=True)
    labels, weights, history = (file.create_group(name, track_order=True) for name in ("labels", "weights", "history"))
    for mode, names in model.labels.items():
        labels.create_dataset(mode, data=names, dtype=h5py.string_dtype() if names.dtype == object else names.dtype)
    for name, values in model.weights.items():
        weights[name] = values
        weights[name].attrs.update(modes=np.array(model.modes[name], h5py.string_dtype()), loss=model.losses[name])
    history.update(model.history)
    if model.stream:
        file.create_group("stream", track_order=True).update(model.stream)
