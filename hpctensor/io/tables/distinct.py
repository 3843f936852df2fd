"""A mode with one row for each distinct value of a column."""

import numpy as np
import polars as pl

from hpctensor.io.labels import natural_order, positions
from hpctensor.io.reading import Axis
from hpctensor.io.tables.numbers import with_mark
from hpctensor.parallel.communicator import Communicator


def distinct_rows(cells: pl.Series, decimal: str | None, comm: Communicator) -> tuple[Axis, np.ndarray]:
    """The mode's labels, and the row of each cell. Collective."""
    own = cells.unique()
    own_texts = _as_text(own).to_numpy()
    texts = pl.Series(list(set().union(*comm.allgather(own_texts.tolist()))), dtype=pl.String).sort()
    values = label_values(texts, decimal)
    labels = natural_order(values) if values.dtype == object else np.unique(values)
    own_rows = positions(values, labels)[positions(own_texts, texts.to_numpy())]
    rows = cells.replace_strict(own, pl.Series(own_rows), return_dtype=pl.UInt32) if len(own) else own_rows
    return Axis(labels), np.asarray(rows, np.uint32)


def _as_text(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.Datetime:
        offset = "%:z" if getattr(cells.dtype, "time_zone", None) else ""
        return cells.dt.to_string(f"%Y-%m-%dT%H:%M:%S%.f{offset}")
    return cells.cast(pl.String)


def canonical(texts: pl.Series) -> pl.Series:
    """One spelling for each accented letter and for a space, no padding with NUL, and 7 for 7.0."""
    texts = texts.str.replace_all("[\u00a0\u202f]", " ").str.replace_all(r"\x00", "").str.strip_chars()
    return texts.str.normalize("NFC").str.replace(r"^([+-]?\d+)[.,]00?$", "$1")


def label_values(texts: pl.Series, decimal: str | None) -> np.ndarray:
    """Numbers if all the texts are numbers and nothing is lost by it; else text."""
    texts = canonical(texts)
    # A postcode keeps its leading zero, and a code such as 12E3 is no number.
    if not texts.str.contains(r"^[+-]?0\d|^\d+[eE]\d+$").any():
        if not (integers := texts.cast(pl.Int64, strict=False)).has_nulls():
            return integers.to_numpy()
        plain = texts.cast(pl.Float64, strict=False)
        readings = [with_mark(texts, mark) for mark in decimal or ".,"] if decimal or plain.has_nulls() else [plain]
        sound = [reading.to_numpy() for reading in readings if not reading.has_nulls()]
        if len(sound) == 1 and (abs(sound[0]) < 2**53).all():
            return sound[0].astype(np.int64) if (sound[0] % 1 == 0).all() else sound[0]
    return texts.to_numpy()
