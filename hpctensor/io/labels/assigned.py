"""Labels that come from elsewhere than the data: a file of labels, bins, or a table of names."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hpctensor.config.given_labels import as_array
from hpctensor.config.modes import ListedMode, Names
from hpctensor.config.sources import MISSING_VALUES, Condition, Source
from hpctensor.errors import InputError
from hpctensor.io.files import find_files
from hpctensor.io.reading import Axis
from hpctensor.io.same_files import check_same_files
from hpctensor.io.tables.bins import counted_bins
from hpctensor.io.tables.columns import ColumnParser, labels_of_file
from hpctensor.io.tables.header import Selection
from hpctensor.io.tables.reader import TableReader
from hpctensor.io.tables.table import cell_texts
from hpctensor.io.text import TextFile, read_shared
from hpctensor.labels import Labels, as_text, label_text
from hpctensor.parallel.communicator import Communicator


def relabelled(axis: Axis, mode: ListedMode, key: str, comm: Communicator) -> Axis:
    """The first row takes the first line of `labels`, or the bin that starts at `from`. Collective."""
    rows = len(axis.labels)
    if mode.labels is None:
        start: Any = mode.start
        start = np.datetime64(start.replace(tzinfo=None), "us") if isinstance(start, datetime) else start
        with comm.agreement():
            return replace(counted_bins(mode, start, rows, key, comm), span=axis.span)
    if isinstance(mode.labels, tuple):
        if len(mode.labels) < rows or (len(mode.labels) > rows and axis.declared):
            raise InputError(f"{key} has {rows:,} rows, but {len(mode.labels):,} labels. Give one for each row.")
        return Axis(Labels(as_array(mode.labels)), span=axis.span)
    with comm.agreement():
        labels = _read_labels(TextFile(mode.labels, mode.encoding or "utf-8", key)) if comm.is_root else np.zeros(0)
        # A file that declares no shape cannot show that its last rows are empty.
        if comm.is_root and (len(labels) < rows or (len(labels) > rows and axis.declared)):
            raise InputError(
                f"{mode.labels} has {len(labels):,} labels, but {key} has {rows:,} rows. "
                "Give one line for each row, and no header."
            )
    return Axis(Labels(comm.broadcast(labels)), span=axis.span)


def _read_labels(file: TextFile) -> np.ndarray:

    text = b"".join(block.data for block in file.blocks()).decode().rstrip()
    texts = [line.strip() for line in text.split("\n")]
    if "" in texts:
        raise InputError(f"{file.path}, line {texts.index('') + 1}: the label is empty. Give each row one.")
    labels = labels_of_file(pl.Series(texts))
    lines: dict[object, int] = {}
    for line, label in enumerate(labels.tolist(), 1):
        if label in lines:
            raise InputError(f'{file.path}, line {line}: "{label}" is on line {lines[label]} too. Rename one.')
        lines[label] = line
    return labels


def named(labels: np.ndarray, lookups: Mapping[str, Names], comm: Communicator) -> np.ndarray:
    """A label with no name stays, and a name that several share is followed by the label. Collective.

    `lookups` are by their keys in the configuration. The first that names a label decides.
    """
    texts = as_text(labels).tolist()
    names: dict[str, str] = {}
    for key, lookup in lookups.items():
        own = read_names(lookup, key, comm)
        keys = np.array(list(own), object)
        rows = Labels(keys).find(labels, by="spelling")
        if (rows < 0).all() and not lookup.path:
            raise InputError(f"{key} has a name for no label such as {texts[0]}. Correct it.")
        if (rows < 0).all():
            raise InputError(f"{lookup.path}: {lookup.key} holds no label such as {texts[0]}. Correct {key}.key.")
        used = set(keys[rows[rows >= 0]])
        unused = {label: name for label, name in own.items() if label not in used}
        names = unused | {text: own[keys[row]] for text, row in zip(texts, rows, strict=True) if row >= 0} | names
    # Counted in the whole table of names, so that a row's name does not depend on which others occur.
    uses = Counter([*names.values(), *(text for text in texts if text not in names)])
    shown = {text: name if uses[name] == 1 else f"{name} ({text})" for text, name in names.items()}
    result = [shown.get(text, text) for text in texts]
    [(commonest, count)] = Counter(result).most_common(1)
    if count > 1:
        raise InputError(f'{next(iter(lookups))} would call {count} rows "{commonest}". Rename one.')
    return np.array(result, object)


def read_names(lookup: Names, key: str, comm: Communicator) -> dict[str, str]:
    """What is shown for each label. Collective."""
    if lookup.pairs is None:
        pairs, origin = _read_pairs(lookup, key, comm), f"{lookup.path}: {lookup.key}"
    else:
        pairs, origin = {(label_text(label), name) for label, name in lookup.pairs}, f"{key}:"
    names: dict[str, str] = {}
    for label, name in sorted(pairs):
        if names.setdefault(label, name) != name and label not in MISSING_VALUES:
            raise InputError(f'{origin} {label} is both "{names[label]}" and "{name}". Keep one.')
    return names


def read_lookup(
    table: Any, by: str, columns: Mapping[str, str], encoding: str | None, key: str, comm: Communicator
) -> tuple[ColumnParser, np.ndarray, np.ndarray]:
    """A file's or a frame's `columns`, which of its rows have a label under `by`, and those labels. Collective."""
    with comm.agreement():
        paths = find_files([table]) if comm.is_root and isinstance(table, Path) else []
    # NA may be a label here too, but is no name.
    source = Source.model_construct(
        data=table, encoding=encoding, where={by: Condition.model_validate({"in": MISSING_VALUES})}
    )
    check_same_files(paths, comm)
    reader = TableReader(key, comm.broadcast(paths), source, Selection(columns), comm)
    read_shared(reader.tasks, comm)
    parser = ColumnParser(reader.table, source, key)
    rows = reader.table.columns[by].is_not_null().to_numpy()
    labels = parser.labels(by, rows, None)
    return parser, rows, labels.spread(labels.texts.to_numpy())


def _read_pairs(lookup: Names, key: str, comm: Communicator) -> set[tuple[str, str]]:
    """What the table shows for each label. Collective."""
    columns = {lookup.key: f"{key}.key"} | dict.fromkeys(lookup.show, f"{key}.show")
    parser, rows, labels = read_lookup(lookup.path, lookup.key, columns, lookup.encoding, key, comm)
    shown = (cell_texts(parser.table.columns[column]).filter(rows) for column in lookup.show)
    own = zip(labels, *shown, strict=True)
    pairs = [(label, " ".join(filter(None, words))) for label, *words in own if any(words)]
    return set().union(*comm.allgather(pairs))
