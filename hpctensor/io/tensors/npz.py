"""NumPy's .npz archive: named dense arrays, or the parts of a sparse one from SciPy or pydata/sparse."""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from hpctensor.errors import InputError
from hpctensor.io.files import open_bytes
from hpctensor.io.numbered import Numbered
from hpctensor.io.sources import Source
from hpctensor.io.tensors.npy import check_real, stored_array
from hpctensor.io.tensors.npz_sparse import is_sparse, sparse_tensor
from hpctensor.io.tensors.spool import Spool
from hpctensor.io.tensors.stored import Stored, dense_tensor
from hpctensor.parallel.communicator import Communicator


def read(path: Path, key: str, source: Source, comm: Communicator) -> Numbered:
    arrays, name = _arrays(path), source.array
    if name is None and is_sparse(arrays):
        return sparse_tensor(arrays, path, comm)
    if name is None and len(arrays) == 1:
        [name] = arrays
    if name not in arrays:
        listing = ", ".join(f"{name} {array.shape}" for name, array in list(arrays.items())[:20])
        raise InputError(f"{path} holds the arrays {listing}. Set {key}.array to the name of the tensor's.")
    return dense_tensor(check_real(arrays[name]), comm)


def _arrays(path: Path) -> dict[str, Stored]:
    arrays = {}
    with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy") and not member.filename.rpartition("/")[2].startswith("."):
                with archive.open(member) as inner:
                    array = arrays[member.filename.removesuffix(".npy")] = stored_array(inner, path, member.filename)
                if not array.dtype.hasobject:
                    array.check_end(member.file_size)
    if not arrays:
        raise InputError(f"{path} is an archive with no NumPy array in it. Unpack it.")
    return arrays


def write(file: IO[bytes], spool: Spool) -> None:
    """A COO array, with the parts that SciPy looks for and those that pydata/sparse does."""
    fill_value = 0.0 if spool.absent == "zero" else np.nan
    facts = {"format": "coo", "shape": spool.shape, "fill_value": fill_value, "_is_array": True}

    def member(name: str, kind: str, shape: tuple[int, ...]) -> IO[bytes]:
        inner = archive.open(f"{name}.npy", "w", force_zip64=True)
        npy_format.write_array_header_1_0(inner, {"descr": kind, "fortran_order": False, "shape": shape})
        return inner

    with zipfile.ZipFile(file, "w") as archive:
        for name, fact in facts.items():
            with archive.open(f"{name}.npy", "w") as inner:
                np.save(inner, np.array(fact))
        with member("coords", "<i8", (len(spool.shape), spool.count)) as inner:
            spool.write_columns(inner, "<i8")
        with member("data", "<f8", (spool.count,)) as inner:
            spool.write_values(inner)
