"""Turns the rows of a table into the cells of a tensor."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.cells import combined, distinct_cells
from hpctensor.io.reading import Reading
from hpctensor.io.sources import Source
from hpctensor.io.standardizing import row_statistics, standardized
from hpctensor.io.tables.columns import Columns
from hpctensor.io.tables.header import Wanted
from hpctensor.io.tables.placement import Cause, Placement
from hpctensor.io.tables.reader import TableReader
from hpctensor.io.tables.where import satisfies
from hpctensor.io.tables.wide import unstack
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Entries, index_type


def columns_of(sources: Mapping[str, Source]) -> Wanted:
    """The columns that the tensors need. A tensor with `across` comes alone."""
    columns: dict[str, str] = {}
    across, rest = {}, None
    for name, source in sources.items():
        for mode_name, mode in source.table_modes.items():
            key = f"tensors.{name}.modes.{mode_name}"
            columns = dict.fromkeys(mode.own_columns + (mode.excepted or []), key) | columns
            if mode.across == "rest":
                rest = f"{key}.across"
            elif mode.across:
                across = dict.fromkeys(mode.across, f"{key}.across")
        columns = dict.fromkeys(source.where or {}, f"tensors.{name}.where") | columns
        if column := source.statistic[1]:
            columns.setdefault(column, f"tensors.{name}.value")
    return Wanted(columns, across, rest)


def tabulate(key: str, source: Source, reader: TableReader, comm: Communicator) -> Reading:
    """Collective."""
    modes, wide, (statistic, value_column) = source.table_modes, source.wide_mode, source.statistic
    columns, causes = Columns(reader.table, source, key), []
    for column, condition in (source.where or {}).items():
        holds = satisfies(columns, column, condition)
        causes.append((f"{column} excluded by where", ~holds))
        columns = replace(columns, table=columns.table.needing(holds))
    placements = {name: Placement(columns, name, mode) for name, mode in modes.items() if name != wide}
    causes += [cause for placement in placements.values() for cause in placement.empty()]
    causes += [cause for placement in placements.values() for cause in placement.out_of_range()]
    if value_column:
        causes.append((f"empty {value_column}", columns.table.columns[value_column].is_null().to_numpy()))
    numbers = columns.numbers(value_column) if value_column and statistic != "count" else None
    kept, left_out = _leave_out(causes, columns)

    axes, coords = {}, {}
    for name, placement in placements.items():
        axes[name], rows = placement.rows(kept)
        coords[name] = rows.astype(index_type(len(axes[name].labels)))
    if wide:
        axes[wide], rows, places, values = unstack(reader.stack, columns, wide, kept)
        coords = {name: index[places] for name, index in coords.items()} | {wide: rows}
        values = np.ones_like(values) if statistic == "count" else values
    else:
        values = np.ones(kept.sum(), np.float32) if numbers is None else numbers[kept]
    events = Entries(tuple(coords[name] for name in modes), values)
    chunks = _cells(events, statistic, [len(axes[name].labels) for name in modes], bool(wide), comm)
    if wide and modes[wide].standardize:
        n = list(modes).index(wide)
        chunks = standardized(chunks, n, *row_statistics(chunks, n, len(axes[wide].labels), comm)[1:])
    if comm.max([int(not all(np.isfinite(chunk.values).all() for chunk in chunks))])[0]:
        raise InputError(f"{reader.table.name}: a sum of {value_column or 'cells'} is infinite. Scale the column down.")
    absent = source.absent or ("missing" if wide or statistic in ("mean", "max") else "zero")
    return Reading({name: axes[name] for name in modes}, chunks, absent, left_out)


def _leave_out(causes: list[Cause], columns: Columns) -> tuple[np.ndarray, dict[str, int]]:
    """The rows that no cause applies to, and how many of the others each cause was the first to take."""
    kept, comm = np.ones(len(causes[0][1]), bool), columns.table.comm
    counts = dict.fromkeys((cause for cause, _ in causes), 0)
    for cause, applies in causes:
        counts[cause] += int(np.count_nonzero(kept & applies))
        kept &= ~applies
    totals = comm.sum(list(counts.values())).tolist()
    left_out = {cause: total for cause, total in zip(counts, totals, strict=True) if total}
    if not comm.max([int(kept.any())])[0]:
        reasons = ", ".join(f"{cause}: {rows:,}" for cause, rows in left_out.items())
        detail = f"every row was left out ({reasons})" if reasons else "there are no rows below the header"
        raise InputError(
            f"{columns.table.name} leaves {columns.key} empty: {detail}. Check the file, `where`, `from` and `until`."
        )
    return kept, left_out


def _cells(events: Entries, statistic: str, shape: list[int], each_once: bool, comm: Communicator) -> list[Entries]:
    combine = np.maximum if statistic in ("max", "any") else np.add
    if statistic == "mean":
        events = Entries(events.coords, np.column_stack([events.values, np.ones(len(events))]))
    chunks = [combined(events[at : at + CHUNK_ENTRIES], combine) for at in range(0, len(events), CHUNK_ENTRIES)]
    # Counts and sums may stay partial, since the entries of a cell add up.
    if each_once or statistic not in ("count", "sum"):
        chunks = list(filter(None, distinct_cells(chunks, shape, comm, combine)))
    if statistic == "mean":
        chunks = [Entries(chunk.coords, chunk.values[:, 0] / chunk.values[:, 1]) for chunk in chunks]
    return chunks
