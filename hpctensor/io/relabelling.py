"""Gives the rows of a tensor file or an array the labels that its `modes` ask for."""

from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.modes import ListedMode
from hpctensor.io.reading import Axis
from hpctensor.io.tables.bins import counted_bins
from hpctensor.io.text import TextFile
from hpctensor.parallel.communicator import Communicator


def relabelled(axis: Axis, mode: ListedMode, key: str, comm: Communicator) -> Axis:
    """The first row takes the first line of `labels`, or the bin that starts at `from`. Collective."""
    rows = len(axis.labels)
    if mode.labels is None:
        start: Any = mode.start
        start = np.datetime64(start.replace(tzinfo=None), "us") if isinstance(start, datetime) else start
        with comm.agreement():
            return replace(counted_bins(mode, start, rows, key, comm), span=axis.span)
    with comm.agreement():
        labels = _read_labels(TextFile(mode.labels, mode.encoding or "utf-8", key)) if comm.is_root else axis.labels
        # A file that declares no shape cannot show that its last rows are empty.
        if len(labels) < rows or (len(labels) > rows and axis.declared):
            raise InputError(
                f"{mode.labels} has {len(labels):,} labels, but {key} has {rows:,} rows. "
                "Give one line for each row, and no header."
            )
    return Axis(comm.broadcast(labels), span=axis.span)


def _read_labels(file: TextFile) -> np.ndarray:
    import polars as pl

    from hpctensor.io.tables.distinct import label_values

    text = b"".join(block.data for block in file.blocks()).decode().rstrip()
    texts = [line.strip() for line in text.split("\n")]
    if "" in texts:
        raise InputError(f"{file.path}, line {texts.index('') + 1}: the label is empty. Give each row one.")
    labels = label_values(pl.Series(texts), None)
    lines: dict[object, int] = {}
    for line, label in enumerate(labels.tolist(), 1):
        if label in lines:
            raise InputError(f'{file.path}, line {line}: "{label}" is on line {lines[label]} too. Rename one.')
        lines[label] = line
    return labels
