"""NumPy's .npy file, which holds a dense array."""

from pathlib import Path
from typing import IO

from numpy.lib import format as npy_format

from hpctensor.errors import InputError
from hpctensor.io.files import open_bytes
from hpctensor.io.numbered import Numbered
from hpctensor.io.sources import Source
from hpctensor.io.tensors.stored import Stored, damaged, dense_tensor
from hpctensor.parallel.communicator import Communicator


def read(path: Path, key: str, source: Source, comm: Communicator) -> Numbered:
    with open_bytes(path) as file:
        array = stored_array(file, path)
    check_real(array).check_end()
    return dense_tensor(array, comm)


def stored_array(file: IO[bytes], path: Path, member: str | None = None) -> Stored:
    """Reads only the header, so nothing is allocated for the array, and nothing is ever unpickled."""
    major, _ = npy_format.read_magic(file)
    read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    if min(shape, default=0) < 0:
        raise damaged(path, f"its header gives the shape {shape}")
    return Stored(path, file.tell(), dtype, shape, "F" if by_columns else "C", member)


def check_real(array: Stored) -> Stored:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{array.path} holds values of the type {array.dtype}. Save an array of real numbers.")
    return array
