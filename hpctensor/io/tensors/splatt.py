"""SPLATT's binary file: a header, an array of indices for each mode, and an array of values."""

import struct
from pathlib import Path
from typing import IO

import numpy as np

from hpctensor.io.files import open_bytes
from hpctensor.io.numbered import Numbered
from hpctensor.io.reading import check_order
from hpctensor.io.sources import Source
from hpctensor.io.tensors.spool import Spool
from hpctensor.io.tensors.stored import Stored, column_entries, damaged, unpack
from hpctensor.parallel.communicator import Communicator

_INTEGERS = {4: "I", 8: "Q"}  # by their bytes, as `struct` names them


def read(path: Path, key: str, source: Source, comm: Communicator) -> Numbered:
    with open_bytes(path) as file:
        _, index_bytes, value_bytes = unpack(file, "iQQ", path)
        (order,) = unpack(file, _INTEGERS[index_bytes], path)
        check_order(order, path)
        *shape, count = unpack(file, _INTEGERS[index_bytes] * (order + 1), path)
        offset = file.tell()
    if value_bytes not in (4, 8):
        raise damaged(path, "its header gives values another width than 4 or 8 bytes")
    columns = [
        Stored(path, offset + at * count * index_bytes, np.dtype(kind), (count,), is_last=at == order)
        for at, kind in enumerate([f"<u{index_bytes}"] * order + [f"<f{value_bytes}"])
    ]
    columns[-1].check_end()
    return Numbered(tuple(shape), column_entries(columns, comm))


def write(file: IO[bytes], spool: Spool) -> None:
    order, width = len(spool.shape), 4 if spool.count < 2**32 else 8
    file.write(struct.pack(f"<iQQ{order + 2}{_INTEGERS[width]}", 0, width, 8, order, *spool.shape, spool.count))
    spool.write_columns(file, f"<u{width}")
    spool.write_values(file)
