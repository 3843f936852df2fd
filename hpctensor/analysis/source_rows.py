"""Finds the rows of a table that went into some cells of a model's tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from hpctensor.analysis.aligned import model_rows, spelling_of
from hpctensor.backends.hashing import cell_keys
from hpctensor.config.sources import Source
from hpctensor.io.dataset import shown
from hpctensor.io.files import find_files
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.tables.events import columns_of, sorted_out, wide_cells
from hpctensor.io.tables.header import plain
from hpctensor.io.tables.reader import TableReader
from hpctensor.io.text import read_shared
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries, mode_of


@dataclass(frozen=True)
class SourceRows:
    """The first rows of a table in each of some cells, sorted by cell, file and line."""

    cells: np.ndarray
    """The cell of each row, by its number."""
    origins: pl.DataFrame
    """The `file` and the `line` of each row. A file below the working folder is named from there."""
    table: pl.DataFrame
    counts: np.ndarray
    """How many rows each cell has in all."""


def source_rows(
    model: FittedModel, name: str, source: Source, cells: Entries, most: int, columns: Sequence[str], comm: Communicator
) -> SourceRows:
    """Reads the table again, with more `columns`, and returns up to `most` rows of each cell. Collective."""
    key, selection = f"tensors.{name}", columns_of({name: source})
    known = selection.sought | set(map(plain, source.added_columns))
    more = {column: "the columns to show" for column in columns if plain(column) not in known}
    with comm.agreement():
        paths = find_files(source.path or []) if comm.is_root else []
    selection = replace(selection, columns={**selection.columns, **more})
    spelling = dict(spelling_of(model, {name: source}).tensors[name])
    reader = TableReader(key, comm.broadcast(paths), source, selection, comm, spelling)
    read_shared(reader.tasks, comm)
    rows, found, shown_columns = _hits(model, name, source, reader, cells, comm)
    counts = comm.sum(np.bincount(found, minlength=len(cells)))
    own = reader.origins(rows).with_columns(cell=found, row=rows)
    own = own[_first_of_each(own, most)]
    table = pl.DataFrame([column.gather(own["row"]).alias(title) for title, column in shown_columns.items()])
    origins, table = (pl.concat(parts) for parts in zip(*comm.allgather((own, table)), strict=True))
    first = _first_of_each(origins, most)
    places = origins[first].select(pl.col("file").str.strip_prefix(f"{Path.cwd()}/"), "line")
    return SourceRows(origins["cell"][first].to_numpy(), places, table[first], counts)


def _hits(
    model: FittedModel, name: str, source: Source, reader: TableReader, cells: Entries, comm: Communicator
) -> tuple[np.ndarray, np.ndarray, dict[str, pl.Series]]:
    """Returns this process's rows that lie in the cells, the number of each one's cell, and the columns to show."""
    parser, indexers, causes = sorted_out(f"tensors.{name}", source, reader)
    columns = {title: column for title, column in parser.table.columns.items() if not column.dtype.is_nested()}
    kept = ~np.any([applies for _, applies in causes], axis=0)
    rows, axes = np.flatnonzero(kept), {axis: indexer.rows(kept) for axis, indexer in indexers.items()}
    if wide := source.wide_mode:
        headings, index, places, _ = wide_cells(reader.melted(parser.table), parser, wide, kept)
        rows = rows[places]
        axes = {axis: (own, along[places]) for axis, (own, along) in axes.items()} | {wide: (headings, index)}
    coords = []
    is_near = np.ones(len(rows), bool)
    for (axis, keys), wanted in zip(source.table_modes.items(), cells.coords, strict=True):
        labels = axes[axis][0].labels.gathered()
        labels = shown(mode_of(axis), labels, {name: source} if keys.names else model.settings.tensors, comm)
        move = model_rows(labels, model, name, mode_of(axis), source)
        is_near &= np.isin(move, wanted)[axes[axis][1]]
        coords.append((move, axes[axis][1]))
    if not len(cells):
        return rows[:0], rows[:0], columns
    found = Labels(cell_keys(cells.coords)).find(cell_keys([move[index[is_near]] for move, index in coords]))
    return rows[is_near][found >= 0], found[found >= 0], columns


def _first_of_each(origins: pl.DataFrame, most: int) -> pl.Series:
    """Returns the positions in `origins` of each cell's first `most` rows."""
    ordered = origins.with_row_index().sort("cell", "number", "line")
    return ordered.filter(pl.int_range(pl.len()).over("cell") < most)["index"]
