"""Turns the rows of a table into the cells of a tensor."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.cells import combined, distinct_cells
from hpctensor.io.modes import Mode
from hpctensor.io.reading import Reading
from hpctensor.io.sources import Source
from hpctensor.io.tables.bins import bin_rows, limits, part_rows
from hpctensor.io.tables.distinct import distinct_rows
from hpctensor.io.tables.numbers import read_numbers
from hpctensor.io.tables.table import Table
from hpctensor.io.tables.times import read_times
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Entries, index_type


def columns_of(sources: Mapping[str, Source]) -> dict[str, str]:
    """The columns that the tensors need, each with a key that names it."""
    columns: dict[str, str] = {}
    for name, source in sources.items():
        for mode_name, mode in _modes(source).items():
            columns.setdefault(mode.column, f"tensors.{name}.modes.{mode_name}")
        if column := source.statistic[1]:
            columns.setdefault(column, f"tensors.{name}.value")
    return columns


def tabulate(key: str, source: Source, table: Table, comm: Communicator) -> Reading:
    """Collective."""
    modes, (statistic, value_column) = _modes(source), source.statistic
    binned = {
        name: _times(table, name, source, key) if mode.is_time else _numbers(table, mode.column, source, key)
        for name, mode in modes.items()
        if mode.part or mode.every
    }
    bounds = {name: limits(modes[name], source.timezone, f"{key}.modes.{name}") for name in binned}
    values = _numbers(table, value_column, source, key) if value_column else None

    causes = [
        (
            f"empty {mode.column}",
            np.isnan(binned[name]) if name in binned else table.columns[mode.column].is_null().to_numpy(),
        )
        for name, mode in modes.items()
    ]
    for name, (start, until) in bounds.items():
        cause = f"{modes[name].column} out of range"
        causes += [(cause, binned[name] < start)] if start is not None else []
        causes += [(cause, binned[name] >= until)] if until is not None else []
    if values is not None:
        causes.append((f"empty {value_column}", np.isnan(values)))
    kept, left_out = _leave_out(causes, comm)
    if not comm.max([int(kept.any())])[0]:
        reasons = ", ".join(f"{cause}: {rows:,}" for cause, rows in left_out.items())
        detail = f"every row was left out ({reasons})" if reasons else "there are no rows below the header"
        raise InputError(f"{table.name} leaves {key} empty: {detail}. Check the file, `from` and `until`.")

    axes, coords = {}, []
    for name, mode in modes.items():
        if mode.part:
            axes[name], rows = part_rows(binned[name][kept], mode)
        elif mode.every:
            axes[name], rows = bin_rows(binned[name][kept], mode, *bounds[name], f"{key}.modes.{name}", comm)
        else:
            axes[name], rows = distinct_rows(table.columns[mode.column].filter(kept), source.decimal, comm)
        coords.append(rows.astype(index_type(len(axes[name].labels))))
    events = Entries(tuple(coords), np.ones(len(coords[0]), np.float32) if values is None else values[kept])
    chunks = _cells(events, statistic, [len(axis.labels) for axis in axes.values()], comm)
    if comm.max([int(not all(np.isfinite(chunk.values).all() for chunk in chunks))])[0]:
        raise InputError(f"{table.name}: a sum of {value_column} is infinite. Scale the column down.")
    return Reading(axes, chunks, source.absent or ("missing" if statistic in ("mean", "max") else "zero"), left_out)


def _modes(source: Source) -> dict[str, Mode]:
    return cast(dict[str, Mode], source.modes)


def _numbers(table: Table, column: str, source: Source, key: str) -> np.ndarray:
    if (how := ("numbers", column, source.decimal)) not in table.parsed:
        table.parsed[how] = read_numbers(table, column, source.decimal, key)
    return table.parsed[how]


def _times(table: Table, name: str, source: Source, key: str) -> np.ndarray:
    mode = _modes(source)[name]
    # A column is spelt one way, so a format given for one of its modes serves the others.
    form = mode.format or next(
        (m.format for m in _modes(source).values() if m.column == mode.column and m.format), None
    )
    if (how := ("times", mode.column, form, source.timezone)) not in table.parsed:
        table.parsed[how] = read_times(table, mode.column, form, source.timezone, key, name)
    times = table.parsed[how]
    if mode.part in ("hour", "hour_of_week", "time_of_day"):
        has_days, has_clock = table.comm.max(
            [int((~np.isnan(times)).any()), int((times > times.astype("datetime64[D]")).any())]
        )
        if has_days and not has_clock:
            raise InputError(
                f"{table.name}: {mode.column} holds dates with no time of day, so it has no {mode.part}. "
                f"Change {key}.modes.{name}.part."
            )
    return times


def _leave_out(causes: list[tuple[str, np.ndarray]], comm: Communicator) -> tuple[np.ndarray, dict[str, int]]:
    """The rows that no cause applies to, and how many of the others each cause was the first to take."""
    kept = np.ones(len(causes[0][1]), bool)
    counts = dict.fromkeys((cause for cause, _ in causes), 0)
    for cause, applies in causes:
        counts[cause] += int(np.count_nonzero(kept & applies))
        kept &= ~applies
    totals = comm.sum(list(counts.values())).tolist()
    return kept, {cause: total for cause, total in zip(counts, totals, strict=True) if total}


def _cells(events: Entries, statistic: str, shape: list[int], comm: Communicator) -> list[Entries]:
    combine = np.maximum if statistic in ("max", "any") else np.add
    if statistic == "mean":
        events = Entries(events.coords, np.column_stack([events.values, np.ones(len(events))]))
    chunks = [combined(events[at : at + CHUNK_ENTRIES], combine) for at in range(0, len(events), CHUNK_ENTRIES)]
    # Counts and sums may stay partial, since the entries of a cell add up.
    if statistic not in ("count", "sum"):
        chunks = list(filter(None, distinct_cells(chunks, shape, comm, combine)))
    if statistic == "mean":
        chunks = [Entries(chunk.coords, chunk.values[:, 0] / chunk.values[:, 1]) for chunk in chunks]
    return chunks
