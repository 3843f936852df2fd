"""GenTen's binary files: `sptn` has a record for each entry, and `dntn` every value, by columns."""

import math
import struct
from pathlib import Path
from typing import IO

import numpy as np

from hpctensor.io.files import open_bytes
from hpctensor.io.numbered import Numbered
from hpctensor.io.reading import check_order
from hpctensor.io.sources import Source
from hpctensor.io.tensors.spool import Spool, entries_of
from hpctensor.io.tensors.stored import Stored, damaged, dense_tensor, unpack
from hpctensor.parallel.communicator import Communicator


def read(path: Path, key: str, source: Source, comm: Communicator) -> Numbered:
    with open_bytes(path) as file:
        is_sparse = file.read(4) == b"sptn"
        order, value_bits = unpack(file, "II", path)
        check_order(order, path)
        shape = unpack(file, f"{order}Q", path)
        index_bits = unpack(file, f"{order}Q", path) if is_sparse else ()
        (count,) = unpack(file, "Q", path)
        offset = file.tell()
    if not {value_bits, *index_bits} <= {16, 32, 64}:
        raise damaged(path, "its header gives numbers another width than 16, 32 or 64 bits")
    if not is_sparse and count != math.prod(shape):
        raise damaged(path, f"its header gives {count:,} values for the shape {shape}")
    record = np.dtype("".join(f"<u{bits // 8}," for bits in index_bits) + f"<f{value_bits // 8}")
    array = Stored(path, offset, record, (count,) if is_sparse else shape, "F")
    array.check_end()
    return Numbered(shape, map(entries_of, array.pieces(array.own(comm)))) if is_sparse else dense_tensor(array, comm)


def write(file: IO[bytes], spool: Spool) -> None:
    order = len(spool.shape)
    file.write(struct.pack(f"<4sII{2 * order + 1}Q", b"sptn", order, 64, *spool.shape, *[32] * order, spool.count))
    spool.write_records(file)
