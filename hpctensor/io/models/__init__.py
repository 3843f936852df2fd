"""Model files: our result file, `ktensor` text and labelled CSV."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from hpctensor.config.request import is_configuration
from hpctensor.cp.ktensor import IMPORTED
from hpctensor.errors import InputError, reading
from hpctensor.io.files import check_compression, compression_of, create_bytes, tensor_paths
from hpctensor.io.hdf5 import open_hdf5
from hpctensor.io.models.fitted import FittedModel, outline_of, without_record
from hpctensor.io.models.ktensor_text import is_ktensor, ktensor_text, read_ktensor
from hpctensor.io.models.labelled_csv import labelled_csv
from hpctensor.io.models.result import read_result, read_summary, write_result
from hpctensor.io.outputs import claimed_outputs, root_writer
from hpctensor.parallel.communicator import Communicator

_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv"} | dict.fromkeys((".ktensor", ".tns", ".txt"), "ktensor")


def is_model(path: Path) -> bool:
    """Goes by content. A file that is absent or cannot be read is no model. Local."""
    try:
        with reading(path):
            if not path.is_file():
                return False
            if not h5py.is_hdf5(path):
                return is_ktensor(path)
            with open_hdf5(path) as file:
                return file.attrs.get("kind") == "model"
    except InputError:
        return False


def read_model(path: Path) -> FittedModel:
    """A result file or `ktensor` text, whatever its name. Local: each process that calls it gets the whole model."""
    with reading(path):
        if h5py.is_hdf5(path):
            return read_result(path)
        if is_ktensor(path):
            return without_record(read_ktensor(path))
    raise InputError(f"{path} is not a model. Name a file that `hpctensor fit` wrote, or `ktensor` text.")


def check_model_name(path: Path) -> None:
    """Refuses a name that gives no format to write."""
    if not _format_of(path):
        raise InputError(f"{path}: end the name of a model in .h5, .csv or .ktensor.")


def model_paths(output: Path, tensors: Collection[str]) -> list[Path]:
    """The files that `write_model` makes. `ktensor` text holds one tensor, so several get their names added."""
    form = _format_of(output)
    if is_configuration(output):
        raise InputError(f"{output} is the name of a configuration, which no model may replace. End the name in .h5.")
    if form not in ("csv", "ktensor") and compression_of(output):
        raise InputError(f"{output}: a result file cannot be compressed. End the name in .h5.")
    check_compression(output)
    return list(tensor_paths(output, tensors).values()) if form == "ktensor" else [output]


def write_model(output: Path, model: FittedModel, comm: Communicator, overwrite: bool) -> list[Path]:
    """Writes CSV or `ktensor` text if the name's ending says so, and else a result file. Collective."""
    paths, form = model_paths(output, model.modes), _format_of(output)
    with claimed_outputs(paths, [], overwrite, comm):
        if form == "ktensor":
            for path, tensor in zip(paths, model.modes, strict=True):
                write_text(path, ktensor_text(model.expanded(), tensor), comm)
        elif form == "csv":
            write_text(output, labelled_csv(model.expanded()), comm)
        else:
            write_result(output, model, comm)
    return paths


def write_text(path: Path, pieces: Iterable[str], comm: Communicator) -> None:
    """Compresses as the name says. Collective: every process goes through as many pieces, and the first writes its."""

    @contextmanager
    def opened(temporary: Path) -> Iterator[Callable[[str], Any]]:
        with create_bytes(temporary, compression_of(path)) as file:
            yield lambda piece: file.write(piece.encode())

    with root_writer(path, opened, comm) as write:
        for piece in pieces:
            write(piece)


def _format_of(path: Path) -> str | None:
    return _FORMATS.get((path.with_suffix("") if compression_of(path) else path).suffix.lower())


def describe_model(path: Path) -> dict[str, Any]:
    """The summary of its fit. A model from `ktensor` text has no record of one, and gives its weights. Local."""
    if h5py.is_hdf5(path) and (summary := read_summary(path))["status"] != IMPORTED:
        return summary
    model = read_model(path)
    outlines = outline_of(model)["tensors"]
    tensors = {name: outline | {"weights": model.weights[name].tolist()} for name, outline in outlines.items()}
    return {**model.summary, "tensors": tensors}
