"""Turns the rows of a table into the cells of a tensor."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from hpctensor.backends.tiling import MOST_TILES_IN_HAND
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.cells import combined, distinct_cells
from hpctensor.io.reading import FILE_MODE, HASHES, Axis, NoRows, Reading
from hpctensor.io.tables.axes import Cause, ModeIndexer
from hpctensor.io.tables.columns import ColumnParser
from hpctensor.io.tables.derive import with_added
from hpctensor.io.tables.header import Selection
from hpctensor.io.tables.reader import TableReader
from hpctensor.io.tables.table import HEADING, VALUE, Melted
from hpctensor.io.tables.where import satisfies
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.delivery import Delivery
from hpctensor.tensor import CHUNK_ENTRIES, Entries, index_type


def columns_of(sources: Mapping[str, Source]) -> Selection:
    """The columns that the tensors need. A tensor with `across` comes alone."""
    columns: dict[str, str] = {}
    inputs: dict[str, str] = {}
    across, rest = {}, None
    for name, source in sources.items():
        key = f"tensors.{name}"
        own: dict[str, str] = {}
        added = source.added_columns
        for mode_name, mode in source.table_modes.items():
            own = dict.fromkeys(mode.own_columns + (mode.excepted or []), f"{key}.modes.{mode_name}") | own
            if mode.across == "rest":
                rest = f"{key}.modes.{mode_name}.across"
            elif mode.across:
                across = {column: f"{key}.modes.{mode_name}.across" for column in mode.across if column not in added}
        own = dict.fromkeys(source.where or {}, f"{key}.where") | own
        if column := source.statistic[1]:
            own.setdefault(column, f"{key}.value")
        if source.cell_weights:
            own.setdefault(source.cell_weights, f"{key}.cell_weights")
        columns = {column: user for column, user in own.items() if column not in added} | columns
        inputs |= {column: f"{key}.derive.{user}" for column, user in source.derived_from.items()}
    return Selection(inputs | columns, across, rest, inputs.keys() - columns.keys())


def tabulate(key: str, source: Source, reader: TableReader, comm: Communicator, by_file: bool = False) -> Reading:
    """Turns a table's rows into a tensor's entries and labels. Every process makes the call."""
    modes, wide, (statistic, value_column) = source.table_modes, source.wide_mode, source.statistic
    unmatched: list[tuple[str, str]] = []
    parser, indexers, causes = sorted_out(key, source, reader, unmatched)
    numbers = parser.numbers(value_column) if value_column and statistic in ("sum", "mean", "max") else None
    kept, left_out = _leave_out(causes, parser, unmatched)
    reader.refuse_units(kept, source, key)
    weights = _weights(parser, source.cell_weights, kept) if source.cell_weights else None

    axes, coords = {}, {}
    for name, indexer in indexers.items():
        axes[name], rows = indexer.rows(kept)
        coords[name] = rows.astype(index_type(len(axes[name].labels)))
    if wide:
        axes[wide], rows, places, values = wide_cells(reader.melted(parser.table), parser, wide, kept)
        coords = {name: index[places] for name, index in coords.items()} | {wide: rows}
        weights = None if weights is None else weights[places]
        values = np.ones_like(values) if statistic == "count" else values
    elif value_column and statistic in ("distinct", HASHES):
        labels = parser.labels(value_column, kept, None)
        values = labels.spread(_lasting_hashes(labels.texts) if statistic == HASHES else labels.texts.hash().to_numpy())
    else:
        values = np.ones(kept.sum(), np.float32) if numbers is None else numbers[kept]
    names, of_files = list(modes), {}
    if by_file:
        files, count = reader.file_of_row
        names.append(FILE_MODE)
        axes[FILE_MODE], coords[FILE_MODE] = Axis(Labels(np.arange(count))), files[kept]
        first = np.argmax([applies for _, applies in causes], axis=0)
        for cause in left_out:
            is_its = ~kept & np.array([name == cause for name, _ in causes])[first]
            of_files[cause] = comm.sum(np.bincount(files[is_its], minlength=count))
    events = Entries(tuple(coords[name] for name in names), values, weights)
    chunks = _cells(events, statistic, [len(axes[name].labels) for name in names], bool(wide), comm)
    if comm.max([int(not all(np.isfinite(chunk.values).all() for chunk in chunks))])[0]:
        raise InputError(f"{reader.table.name}: a sum of {value_column or 'cells'} is infinite. Scale the column down.")
    absent = source.absent or ("missing" if wide or statistic in ("mean", "max") else "zero")
    axes = {name: axes[name] for name in names}
    return Reading(axes, chunks, absent, left_out, of_files, source.measure, unmatched, weights is not None)


def _weights(parser: ColumnParser, column: str, kept: np.ndarray) -> np.ndarray:
    """Returns the weights of the rows that are kept, and refuses any that is negative or empty. Collective."""
    table = parser.table.needing(kept)
    weights = replace(parser, table=table).numbers(column)
    table.refuse(column, weights < 0, "is negative, and cell_weights must be 0 or more. Correct it.")
    with table.comm.agreement():
        if (is_empty := np.isnan(weights) & kept).any():
            place = table.locate(column, int(is_empty.argmax()))
            raise InputError(f"{place} is empty, and cell_weights need a number. Write 0 for a missing cell.")
    return weights[kept]


def sorted_out(
    key: str, source: Source, reader: TableReader, unmatched: list[tuple[str, str]] | None = None
) -> tuple[ColumnParser, dict[str, ModeIndexer], list[Cause]]:
    """The parser of the rows that matter, each column mode's indexer, and the causes to leave rows out. Collective.

    The values of `where` that no row has are added to `unmatched`, each with its column.
    """
    modes, wide, value_column = source.table_modes, source.wide_mode, source.statistic[1]
    parser = ColumnParser(reader.table, source, key)
    conditions, added = source.where or {}, source.added_columns
    causes = []
    # No expression meets a row that a condition before it has excluded.
    for column in [*(column for column in conditions if column not in added), *added]:
        if column in added:
            parser = with_added(parser, column)
        if column in conditions:
            holds, lacking = satisfies(parser, column, conditions[column])
            if unmatched is not None:
                unmatched += [(column, value) for value in lacking]
            causes.append((f"{column} excluded by where", ~holds))
            parser = replace(parser, table=parser.table.needing(holds))
    indexers = {name: ModeIndexer(parser, name, mode) for name, mode in modes.items() if name != wide}
    causes += [cause for indexer in indexers.values() for cause in indexer.empty()]
    causes += [cause for indexer in indexers.values() for cause in indexer.out_of_range()]
    if value_column:
        causes.append((f"empty {value_column}", parser.table.columns[value_column].is_null().to_numpy()))
    return parser, indexers, causes


def _leave_out(
    causes: list[Cause], parser: ColumnParser, unmatched: list[tuple[str, str]]
) -> tuple[np.ndarray, dict[str, int]]:
    """The rows that no cause applies to, and how many of the others each cause was the first to take."""
    kept, comm = np.ones(len(causes[0][1]), bool), parser.table.comm
    counts = dict.fromkeys((cause for cause, _ in causes), 0)
    for cause, applies in causes:
        counts[cause] += int(np.count_nonzero(kept & applies))
        kept &= ~applies
    totals = comm.sum(list(counts.values())).tolist()
    left_out = {cause: total for cause, total in zip(counts, totals, strict=True) if total}
    if not comm.max([int(kept.any())])[0]:
        reasons = ", ".join(f"{cause}: {rows:,}" for cause, rows in left_out.items())
        detail = f"every row was left out ({reasons})" if reasons else "there are no rows below the header"
        raise NoRows(
            f"{parser.table.name} leaves {parser.key} empty: {detail}. Check the file, `where`, `from` and `until`.",
            left_out,
            unmatched,
        )
    return kept, left_out


def _cells(events: Entries, statistic: str, shape: list[int], each_once: bool, comm: Communicator) -> list[Entries]:
    if statistic == HASHES:
        return [events] if len(events) else []
    if statistic == "distinct":
        counts = _distinct_counts(events, comm)
        if events.weights is None or not len(events) + len(counts):
            return counts
        # A cell's entries add up, so some can bring its count and others its weight.
        counts = [replace(each, weights=np.zeros(len(each))) for each in counts]
        return [*counts, events.with_values(np.zeros(len(events)))]
    combine = np.maximum if statistic in ("max", "any") else np.add
    if statistic == "mean":
        events = events.with_values(np.column_stack([*map(events.weighted, (events.values, np.ones(len(events))))]))
    pieces = [events[at : at + CHUNK_ENTRIES] for at in range(0, len(events), CHUNK_ENTRIES)]
    with ThreadPoolExecutor(min(pl.thread_pool_size(), MOST_TILES_IN_HAND)) as pool:
        chunks = list(pool.map(partial(combined, combine=combine), pieces))
    # Counts and sums may stay partial, since the entries of a cell add up.
    if each_once or statistic not in ("count", "sum"):
        chunks = list(filter(None, distinct_cells(chunks, shape, comm, combine)))
    if statistic == "mean":
        for n, chunk in enumerate(chunks):
            sums, weights = chunk.values.T
            chunks[n] = chunk.with_values(sums / np.where(weights > 0, weights, 1))
    return chunks


def _distinct_counts(events: Entries, comm: Communicator) -> list[Entries]:
    """How many different values each cell has. Equal values meet on one process, so the counts add up. Collective."""
    pairs = pl.DataFrame([*events.coords, events.values], orient="col")
    cell = pairs.columns[:-1]
    if comm.size > 1:
        pairs = pairs.unique()
        pairs = pl.concat(Delivery((pairs.hash_rows() % comm.size).to_numpy().astype(np.uint32), comm).send(pairs))
    *coords, counts = (column.to_numpy() for column in pairs.group_by(cell, maintain_order=True).n_unique())
    return [Entries(tuple(coords), counts.astype(float))] if len(counts) else []


def _lasting_hashes(texts: pl.Series) -> np.ndarray:
    """Hashes of 53 bits, as floats above zero. Unlike Polars' own they can be stored, since they never change."""
    digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts.to_list())
    return (np.frombuffer(digests, "<u8") >> np.uint64(11)) + 1.0


def wide_cells(
    melted: Melted, parser: ColumnParser, name: str, kept: np.ndarray
) -> tuple[Axis, np.ndarray, np.ndarray, np.ndarray]:
    """The mode `name`; and for each filled cell its row of that mode, its place among the rows kept, and its value."""
    mode = parser.source.table_modes[name]
    indexer = ModeIndexer(replace(parser, table=melted.headings), name, mode)
    in_range = np.ones(len(melted.headings.columns[HEADING]), bool)
    for _, outside in indexer.out_of_range():
        in_range &= ~outside
    if not in_range.any():
        raise InputError(f"{melted.cells.name}: every heading is out of range. Check {parser.key}.modes.{name}.")
    axis, rows = indexer.rows(in_range)
    if not mode.is_binned and axis.labels.kind() == "text":
        # Jan, Feb and Mar are best left as they stand.
        order = np.array(list(dict.fromkeys(rows.tolist())))
        axis, rows = Axis(Labels(axis.labels.gather()[order])), np.argsort(order)[rows]
    needed = kept[melted.row_of_cell] & in_range[melted.heading_of_cell]
    values = replace(parser, table=melted.cells.needing(needed)).numbers(VALUE)
    filled = needed & ~np.isnan(values)
    row_of_heading = rows.astype(index_type(len(axis.labels)))[np.cumsum(in_range) - 1]
    places = (np.cumsum(kept) - 1)[melted.row_of_cell[filled]]
    return axis, row_of_heading[melted.heading_of_cell[filled]], places, values[filled]
