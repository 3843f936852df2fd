"""Wide tables, in which the headings of columns make a mode."""

from dataclasses import replace

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.labels import kind_of_labels
from hpctensor.io.reading import Axis
from hpctensor.io.tables.columns import Columns
from hpctensor.io.tables.placement import Placement
from hpctensor.io.tables.table import HEADING, VALUE, Stack
from hpctensor.tensor import index_type


def unstack(
    stack: Stack, columns: Columns, name: str, kept: np.ndarray
) -> tuple[Axis, np.ndarray, np.ndarray, np.ndarray]:
    """The mode `name`; and for each filled cell its row of that mode, its place among the rows kept, and its value."""
    mode = columns.source.table_modes[name]
    placement = Placement(replace(columns, table=stack.headings), name, mode)
    in_range = np.ones(len(stack.headings.columns[HEADING]), bool)
    for _, outside in placement.out_of_range():
        in_range &= ~outside
    if not in_range.any():
        raise InputError(f"{stack.cells.name}: every heading is out of range. Check {columns.key}.modes.{name}.")
    axis, rows = placement.rows(in_range)
    if not mode.is_binned and kind_of_labels(axis.labels) == "text":
        # Jan, Feb and Mar are best left as they stand.
        order = np.array(list(dict.fromkeys(rows.tolist())))
        axis, rows = Axis(axis.labels[order]), np.argsort(order)[rows]
    needed = kept[stack.row_of_cell] & in_range[stack.heading_of_cell]
    values = replace(columns, table=stack.cells.needing(needed)).numbers(VALUE)
    filled = needed & ~np.isnan(values)
    row_of_heading = rows.astype(index_type(len(axis.labels)))[np.cumsum(in_range) - 1]
    places = (np.cumsum(kept) - 1)[stack.row_of_cell[filled]]
    return axis, row_of_heading[stack.heading_of_cell[filled]], places, values[filled]
