"""Reads a table that describes a mode's rows: their categories, their places and their names."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import polars as pl
from pydantic import Field, ValidationError

from hpctensor.config.fields import Column, Columns, Encoding
from hpctensor.config.modes import Mode
from hpctensor.errors import InputError
from hpctensor.io.labels.assigned import named, read_lookup
from hpctensor.io.tables.table import cell_texts
from hpctensor.labels import Labels, as_text
from hpctensor.options import Keys
from hpctensor.parallel.communicator import Communicator

NO_GROUP = "(none)"


class AttributeKeys(Keys):
    table: Any
    key: Column | None = None
    group: Columns = Field(default_factory=list)
    map: Annotated[Columns, Field(min_length=2, max_length=2)] = Field(default_factory=list)
    show: Columns = Field(default_factory=list)
    encoding: Encoding | None = None


@dataclass(frozen=True)
class Grouping:
    names: np.ndarray
    of_row: np.ndarray

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_row, values, len(self.names))

    def shares(self, values: np.ndarray) -> np.ndarray:
        """Each group's part of a column's sum; or of its squares, with the group's sign, where entries could cancel."""
        sums = self.sums(values)
        parts = sums if is_one_signed(values.sum(), abs(values).sum()) else np.copysign(self.sums(values**2), sums)
        return parts / (abs(parts).sum() or 1)


@dataclass(frozen=True)
class Attributes:
    labels: np.ndarray
    """The mode's labels, with the table's names if there are any."""
    groupings: dict[str, Grouping] = field(default_factory=dict)
    places: np.ndarray | None = None
    """Each row's longitude and latitude, or NaN."""
    path: Path | None = None
    unmatched: int = 0
    """How many of the mode's rows the table lacks."""


def is_one_signed(total: Any, magnitude: Any) -> Any:
    """Whether so little cancels in a sum that it stands for its terms."""
    return abs(total) >= 0.8 * magnitude


def read_attributes(mode: str, labels: np.ndarray, given: Any, fitted: Mode | None) -> Attributes:
    """`fitted` is how the fit read the mode from a table, which suggests the column of labels. Local."""
    keys = _checked(mode, given)
    lookup = fitted and fitted.names
    key = keys.key or (lookup.key if lookup and lookup.path else fitted and fitted.column) or mode
    columns = {column: f"the `{word}` of {mode}" for word in ("group", "map", "show") for column in getattr(keys, word)}
    path = Path(keys.table).expanduser() if isinstance(keys.table, str | os.PathLike) else None
    parser, is_keyed, listed = read_lookup(
        path or keys.table, key, columns | {key: f"the `key` of {mode}"}, keys.encoding, mode, Communicator()
    )
    table = parser.table
    cells = {f"{column}/text": cell_texts(table.columns[column]) for column in (*keys.group, *keys.show)}
    cells |= {f"{column}/number": pl.Series(parser.numbers(column)) for column in keys.map}
    frame = pl.DataFrame(cells).filter(is_keyed).with_columns(key=pl.Series(listed, dtype=pl.String))
    frame = frame.unique(maintain_order=True)
    rows = _rows_in(frame["key"].unique(maintain_order=True).to_numpy(), labels, fitted)
    if (rows < 0).all():
        raise InputError(f'{table.name}: {key} holds no label such as "{labels[0]}". Correct the `key` of {mode}.')
    is_repeated = frame["key"].is_duplicated().filter(frame["key"].is_first_distinct()).to_numpy()
    if (is_unclear := is_repeated[rows] & (rows >= 0)).any():
        raise InputError(f'{table.name}: the rows for {key} "{labels[is_unclear.argmax()]}" differ. Keep one.')
    own = frame.unique("key", maintain_order=True).select(pl.all().gather(pl.Series(rows).replace(-1, None)))
    return Attributes(
        _shown(labels, own, keys.show) if keys.show else labels,
        {column: _grouping(own[f"{column}/text"]) for column in keys.group},
        _places(own, keys.map, table.name) if keys.map else None,
        path,
        int((rows < 0).sum()),
    )


def _checked(mode: str, given: Any) -> AttributeKeys:
    form = "Give its `table`, and columns to `group` by, to `map` (latitude and longitude) or to `show`."
    try:
        keys = AttributeKeys.model_validate(dict(given) if isinstance(given, Mapping) else {"table": given})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"The attributes of {mode}: `{first['loc'][0]}`: {first['msg']}. {form}") from None
    if not (keys.group or keys.map or keys.show):
        raise InputError(f"The attributes of {mode} name no column to use. {form}")
    return keys


def _rows_in(listed: np.ndarray, labels: np.ndarray, fitted: Mode | None) -> np.ndarray:
    """The table's row for each label, or -1. If the fit replaced labels with `names`, the table may have either."""
    rows = Labels(listed).find(labels, by="spelling")
    if fitted and fitted.names and len(listed) and (rows < 0).any():
        with suppress(InputError):
            renamed = Labels(named(listed, {"names": fitted.names}, Communicator())).find(labels, by="spelling")
            return np.where(renamed >= 0, renamed, rows)
    return rows


def _shown(labels: np.ndarray, own: pl.DataFrame, columns: list[str]) -> np.ndarray:
    names = own.select(pl.concat_str([own[f"{column}/text"] for column in columns], separator=" ", ignore_nulls=True))
    pairs = zip(names.to_series(), as_text(labels), strict=True)
    return np.array([f"{name} ({label})" if name and name != label else label for name, label in pairs], object)


def _grouping(cells: pl.Series) -> Grouping:
    cells = cells.fill_null(NO_GROUP).replace("", NO_GROUP)
    return Grouping(cells.unique().sort().to_numpy(), cells.rank("dense").to_numpy().astype(np.intp) - 1)


def _places(own: pl.DataFrame, columns: list[str], table: str) -> np.ndarray:
    places = np.column_stack([own[f"{column}/number"].to_numpy() for column in reversed(columns)])
    # Tables write 0, 0 for a place that is not known.
    places[(places == 0).all(axis=1)] = np.nan
    known = places[np.isfinite(places).all(axis=1)]
    if not len(known):
        raise InputError(f"{table}: no row of the model has both {' and '.join(columns)}. Check those columns.")
    if (farthest := abs(known[:, 1]).max()) > 90:
        raise InputError(f"{table}: {columns[0]} reaches {farthest:g}, so it is no latitude. Give that first.")
    return places
