"""MATLAB's .mat files of versions 5 to 7.3. The toolboxes' newer releases save `classdef` objects, which mat-io reads
and SciPy does not.

Files saved with `-v6`, `-v7` and `-v7.3` are read; in Octave, use `-v7`. The variable may be a real or logical array, a
sparse matrix, the Tensor Toolbox's `tensor` or `sptensor`, or the PLS Toolbox's `dataset`. If the file has several
besides text and single numbers, `array` names one. The first process holds it whole.

The cells that an incomplete `sptensor` does not list are missing. A `dataset` gives its `data` in the rows that it
includes, labelled by each mode's first `label` set, or else its first `axisscale`, where those are distinct.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.tensors.arrays import IndexedTensor, dense_chunks
from hpctensor.tensor import CHUNK_ENTRIES, Entries

_TEXT_CLASSES = ("char", "string")
_NUMBER_CLASSES = ("double", "single", "logical", "int", "uint")


def read_mat(path: Path, key: str, source: Source) -> IndexedTensor:
    """Reads the variable whole, since MATLAB compresses it as one."""
    return replace(_tensor(*_load(path, key, source.array)), base=1)


def _load(path: Path, key: str, name: str | None) -> tuple[Any, str]:
    """The variable that holds the tensor, and how messages name it."""
    try:
        import matio
    except ImportError:
        raise InputError(f'{path} is a MATLAB file. To read those, run: pip install "hpctensor[matlab]"') from None

    variables = matio.whosmat(path)
    # Notes and single numbers are often saved beside the data.
    candidates = [
        name
        for name, (shape, kind) in variables.items()
        if kind not in _TEXT_CLASSES and not (kind.startswith(_NUMBER_CLASSES) and math.prod(shape) <= 1)
    ]
    if name is None and len(candidates) == 1:
        [name] = candidates
    if name not in variables:
        listing = ", ".join(
            f"{name} ({'x'.join(map(str, shape))} {kind})" for name, (shape, kind) in list(variables.items())[:20]
        )
        raise InputError(f"{path} holds the variables {listing or '(none)'}. Set {key}.array to the tensor's name.")
    return matio.load_from_mat(path, variable_names=[name], raw_data=True)[name], f"{path}: {name}"


def _tensor(variable: Any, subject: str) -> IndexedTensor:
    if hasattr(variable, "tocoo"):
        matrix = variable.tocoo()
        return IndexedTensor(matrix.shape, [Entries((matrix.row, matrix.col), _real(matrix.data, subject))])
    fields = _fields(variable)
    if "lambda" in fields or "core" in fields:
        raise InputError(f"{subject} is a fitted model, not a tensor. Name the data that it was fitted to.")
    if {"subs", "vals", "size"} <= fields.keys():
        shape = _shape(fields["size"], subject)
        subs, values = _real(fields["subs"], subject), _real(fields["vals"], subject).ravel()
        if (subs.size or values.size) and subs.shape != (len(values), len(shape)):
            raise InputError(f"{subject} needs a row of {len(shape)} subscripts for each value. Save it again.")
        is_incomplete = np.ravel(fields.get("type", "")).tolist() == ["incomplete"]
        return IndexedTensor(shape, _listed_chunks(subs, values), "missing" if is_incomplete else "zero")
    if {"data", "size"} <= fields.keys():
        # MATLAB drops an array's last modes of length 1, which `size` keeps.
        array = _real(fields["data"], subject).reshape(_shape(fields["size"], subject), order="F")
    elif "data" in fields:
        return _dataset(fields, subject)
    else:
        array = _real(variable, subject)
    return IndexedTensor(array.shape, dense_chunks(array))


def _dataset(fields: dict[str, Any], subject: str) -> IndexedTensor:
    """The rows that a `dataset` includes, under their labels or else their axis scales."""
    whole = array = _real(fields["data"], subject)
    modes = []
    for mode, length in enumerate(whole.shape):
        texts = ["".join(map(str, np.ravel(text))).strip() for text in _of_mode(fields.get("label"), mode)]
        scale = [number for number in _of_mode(fields.get("axisscale"), mode).tolist() if math.isfinite(number)]
        labels = next((own for own in (texts, scale) if len(own) == len({*own} - {""}) == length), None)
        included = _of_mode(fields.get("include", fields.get("includ")), mode).astype(int)
        rows = np.flatnonzero(np.isin(np.arange(1, length + 1), included)) if len(included) else np.arange(length)
        if len(rows) < length:
            array, labels = array.take(rows, mode), [labels[row] if labels else int(row) + 1 for row in rows]
        modes.append({"name": f"mode{mode}"} | ({"labels": labels} if labels else {}))
    left_out = {"cells that the dataset excludes": whole.size - array.size} if array.size < whole.size else {}
    return IndexedTensor(array.shape, dense_chunks(array), modes=modes, left_out=left_out)


def _of_mode(cells: Any, mode: int) -> np.ndarray:
    """What a `dataset` holds for a mode in the first of its sets. Such a field has a row of cells for each mode."""
    has_row = isinstance(cells, np.ndarray) and cells.dtype == object and cells.size and mode < len(cells)
    return np.ravel(cells[mode].flat[0]) if has_row else np.zeros(0)


def _fields(variable: Any) -> dict[str, Any]:
    """The fields of one struct, or of one object in either of MATLAB's styles."""
    if isinstance(properties := getattr(variable, "properties", None), dict):
        # What a class's `saveobj` returns is stored as the property `any`.
        return _fields(properties["any"]) if "any" in properties else properties
    if isinstance(variable, np.ndarray) and variable.dtype.names and variable.size == 1:
        return dict(zip(variable.dtype.names, variable.item(), strict=True))
    return {}


def _real(array: Any, subject: str) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        raise InputError(
            f"{subject} is not a tensor of real numbers. "
            "Save an array, a sparse matrix, a tensor or an sptensor as a variable of its own."
        )
    return array


def _shape(size: Any, subject: str) -> tuple[int, ...]:
    lengths = _real(size, subject).ravel().astype(float)
    if not (np.isfinite(lengths) & (lengths >= 0) & (lengths == np.floor(lengths))).all():
        raise InputError(f"{subject} has the size {lengths.tolist()}. Give a whole number for each mode.")
    return tuple(map(int, lengths))


def _listed_chunks(subs: np.ndarray, values: np.ndarray) -> Iterator[Entries]:
    for start in range(0, len(values), CHUNK_ENTRIES):
        rows = slice(start, start + CHUNK_ENTRIES)
        # A file may hold subscripts in an unsigned type, in which a wrong 0 would wrap round.
        yield Entries(tuple(subs[rows].T.astype(float) - 1), values[rows])
