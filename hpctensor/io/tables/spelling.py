"""Settles how a column is spelt, once over all files and processes."""

from collections.abc import Mapping

import polars as pl

from hpctensor.io.tables.table import Table


def settle(table: Table, column: str, readings: Mapping[str, pl.Series], kind: str, key: str) -> pl.Series:
    """The one reading that makes sense of every cell. Collective.

    A reading is null where it fails, and is named in words that follow "read with".
    """
    filled = table.columns[column].is_not_null()
    failures = {name: filled & reading.is_null() for name, reading in readings.items()}
    totals = dict(zip(readings, table.comm.sum([int(rows.sum()) for rows in failures.values()]), strict=True))
    best, *others = sorted(readings, key=totals.__getitem__)
    if totals[best]:
        hopeless = pl.select(pl.all_horizontal(rows.alias(name) for name, rows in failures.items())).to_series()
        table.refuse(column, hopeless, f"is not {kind}. Correct it, {table.way_out}, or set {key}.")
        table.refuse(column, failures[best], f"cannot be read with {best}, as other rows are. Correct it.")
    for other in others:
        if totals[other] == totals[best]:
            complaint = f"can be read with {best} or with {other}, and no row settles which. Set {key}."
            table.refuse(column, readings[best].ne_missing(readings[other]), complaint)
    return readings[best]
