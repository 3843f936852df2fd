"""Tables in memory. pandas and Arrow are known by their attributes, not imported."""

from typing import Any

import numpy as np
import polars as pl

from hpctensor.errors import InputError
from hpctensor.io.tables.header import Wanted
from hpctensor.io.tables.pieces import Piece


def piece_of_frame(frame: Any, wanted: Wanted, key: str) -> Piece:
    """Rows are counted from 0, as in Python."""
    place = f"{key}.data"
    try:
        if hasattr(frame, "iloc") and hasattr(frame, "columns"):
            levels = [at for at, name in enumerate(frame.index.names) if name is not None and name not in frame.columns]
            frame = frame.reset_index(levels) if levels else frame
            chosen = wanted.find([str(name) for name in frame.columns], place)
            cells = {position: _from_pandas(frame.iloc[:, position]) for position in chosen.positions}
        elif isinstance(frame, pl.LazyFrame) or hasattr(frame, "__arrow_c_stream__"):
            frame = frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame)
            chosen = wanted.find(frame.columns, place)
            cells = {position: frame.to_series(position) for position in chosen.positions}
        else:
            raise InputError(
                f"{key}.modes maps names to columns, so it needs a table: a `path`, or on process 0 a pandas, "
                "Polars or Arrow table. For an array, make it a list of names."
            )
        return Piece.of(f"{place}, row", range(len(frame)), chosen, cells)
    except (pl.exceptions.PolarsError, UnicodeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{place} cannot be read: {reason}. Use columns of numbers, text or times.") from None


def _from_pandas(column: Any) -> pl.Series:
    """By way of NumPy, since Polars' own conversion needs PyArrow and fails on a column of mixed objects."""
    if getattr(column.dtype, "tz", None):
        return _from_pandas(column.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufM":
        return pl.Series(column.to_numpy("datetime64[us]" if column.dtype.kind == "M" else None))
    return pl.Series(column.astype("string").to_numpy(object, na_value=None).tolist(), dtype=pl.String)
