"""Our own tensor file. Its layout is in docs/reference/stored.md, and every later version must read this one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import h5py
import numpy as np

from hpctensor.config.sources import Source
from hpctensor.errors import InputError, reading
from hpctensor.io.files import check_format_version, own_ranges
from hpctensor.io.hdf5 import open_hdf5
from hpctensor.io.labels import are_distinct
from hpctensor.io.outputs import ShieldedFile
from hpctensor.io.reading import TEXT_BYTES, Axis, Reading, check_length, mode_names
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.labels import from_held_rows, held_rows
from hpctensor.tensor import CHUNK_ENTRIES, Entries, Measure, SparseTensor, axes_of, index_type

FORMAT_VERSION = 2
_STORED_CHUNK_ENTRIES = 2**14
_NO_LABELS = "is not a list of distinct labels that holds the mode's span"


def read_measure(path: Path) -> Measure | None:
    with reading(path), open_hdf5(path) as file:
        _check_header(file, path)
        return file.attrs.get("measure")


def read_hdf5(key: str, source: Source, path: Path, comm: Communicator) -> Reading:
    with comm.agreement(), reading(path), open_hdf5(path) as file:
        _check_header(file, path)
        stored = list(file.attrs["modes"])
        names = mode_names(source.modes or stored, len(stored), path, key)
        spans = [range(*span) for span in file.attrs["spans"].tolist()]
        lengths = [len(file["labels"][mode]) for mode in stored]
        own_labels = [
            _read_labels(file["labels"][mode], span, path, comm) for mode, span in zip(stored, spans, strict=True)
        ]
        indices, values = [file["indices"][axis] for axis in axes_of(stored, "_")], file["values"]
        if any(index.shape != (len(values),) or index.dtype.kind not in "iu" for index in indices):
            raise _damaged(path, "/indices does not hold one whole number for each mode and value")
        weights = file.get("weights")
        if weights is not None and (weights.shape != values.shape or weights.dtype.kind not in "fiu"):
            raise _damaged(path, "/weights does not hold one number for each value")
        chunks = []
        own = own_ranges([len(values)], comm).get(0, range(0))
        for start in own[::CHUNK_ENTRIES]:
            rows = slice(start, min(start + CHUNK_ENTRIES, own.stop))
            chunk = Entries(
                tuple(index[rows] for index in indices), values[rows], None if weights is None else weights[rows]
            )
            _check_entries(chunk, start, dict(zip(axes_of(stored, "_"), spans, strict=True)), path)
            chunks.append(chunk.narrowed())
        absent = source.absent or file.attrs["absent"]
        measure = file.attrs.get("measure")
    axes = {}
    for name, mode, held, length, span in zip(names, stored, own_labels, lengths, spans, strict=True):
        labels = from_held_rows(held, length, comm)
        if not are_distinct(labels):
            raise _damaged(path, f"/labels/{mode} {_NO_LABELS}")
        axes[name] = Axis(labels, span=span if len(span) < length else None)
    return Reading(axes, chunks, absent, measure=measure, is_weighted=weights is not None)


def _check_header(file: h5py.File, path: Path) -> None:
    if file.attrs.get("kind") == "model":
        raise InputError(f"{path} is a fitted model, not a tensor. Name the data that it was fitted to.")
    if file.attrs.get("kind") != "tensor":
        raise InputError(f"{path} is not a tensor file of hpctensor. `hpctensor convert` writes those.")
    check_format_version(path, file.attrs["format_version"], FORMAT_VERSION)
    if file.attrs["absent"] not in ("zero", "missing"):
        raise _damaged(path, "`absent` is neither zero nor missing")
    if file.attrs.get("measure") not in (None, *get_args(Measure)):
        raise _damaged(path, "`measure` is neither count nor presence")


def _read_labels(stored: h5py.Dataset, span: range, path: Path, comm: Communicator) -> np.ndarray:
    """Of labels that are to be spread, this process's share."""
    is_text = h5py.check_string_dtype(stored.dtype) is not None
    label_bytes = TEXT_BYTES if is_text else stored.dtype.itemsize
    check_length(len(stored), label_bytes, f"{path}: {stored.name}", "Use more nodes.", comm, spread=True)
    if stored.ndim != 1 or not 0 <= span.start < span.stop <= len(stored):
        raise _damaged(path, f"{stored.name} {_NO_LABELS}")
    rows = held_rows(len(stored), comm)
    return (stored.asstr("utf-8") if is_text else stored)[rows.start : rows.stop]


def _check_entries(chunk: Entries, first: int, spans: dict[str, range], path: Path) -> None:
    for index, (mode, span) in zip(chunk.coords, spans.items(), strict=True):
        if index.min() < span.start or index.max() >= span.stop:
            at = int(((index < span.start) | (index >= span.stop)).argmax())
            limits = f"{span.start} to {span.stop - 1}"
            raise _damaged(path, f"index {index[at]} of {mode}, in entry {first + at}, is outside {limits}")
    if (infinite := np.isinf(chunk.values)).any():
        raise _damaged(path, f"the value of entry {first + infinite.argmax()} is infinite")
    if chunk.weights is not None and (is_bad := ~np.isfinite(chunk.weights) | (chunk.weights < 0)).any():
        raise _damaged(path, f"the weight of entry {first + is_bad.argmax()} is negative, infinite or NaN")


def _damaged(path: Path, fault: str) -> InputError:
    return InputError(f"{path}: {fault}. Write the file again.")


@contextmanager
def hdf5_writer(path: Path, tensor: SparseTensor, labels: Mapping[str, Labels]) -> Iterator[Callable[[Entries], None]]:
    """Yields a function that appends entries. Values are stored as float32 for as long as that is exact."""

    def column(name: str, dtype: np.dtype) -> h5py.Dataset:
        chunks = (_STORED_CHUNK_ENTRIES,)
        return file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=chunks, fletcher32=True)

    def extend(stored: h5py.Dataset, more: np.ndarray) -> None:
        stored.resize((len(stored) + len(more),))
        stored[-len(more) :] = more
        stream.check()

    def append(entries: Entries) -> None:
        if columns[-1].dtype == np.float32 and Entries((), entries.values).narrowed().values.dtype != np.float32:
            narrow = columns.pop()
            del file["values"]
            columns.append(column("values", np.dtype(np.float64)))
            for start in range(0, len(narrow), CHUNK_ENTRIES):
                extend(columns[-1], narrow[start : start + CHUNK_ENTRIES])
        for stored, more in zip(columns, (*entries.coords, entries.values), strict=True):
            extend(stored, more)
        if weights is not None:
            extend(weights, entries.weighted(np.ones(len(entries))))

    with ShieldedFile(path) as stream, h5py.File(stream, "w") as file:
        file.attrs.update(format_version=FORMAT_VERSION, kind="tensor", absent=tensor.absent)
        file.attrs.update(modes=list(tensor.modes), spans=[(span.start, span.stop) for span in tensor.spans])
        if tensor.measure:
            file.attrs["measure"] = tensor.measure
        for mode in dict.fromkeys(tensor.modes):
            dtype = h5py.string_dtype() if labels[mode].dtype == object else None
            file.create_dataset(f"labels/{mode}", data=labels[mode].gather(), dtype=dtype)
        axes = zip(axes_of(tensor.modes, "_"), tensor.modes, strict=True)
        columns = [column(f"indices/{axis}", index_type(len(labels[mode]))) for axis, mode in axes]
        columns.append(column("values", np.dtype(np.float32)))
        weights = column("weights", np.dtype(np.float64)) if tensor.is_weighted else None
        yield append
