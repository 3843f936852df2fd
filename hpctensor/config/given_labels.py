"""Labels and names that a Python program gives as lists, dicts, series or frames, in place of a file."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time
from typing import Any

import numpy as np

from hpctensor.labels import widened

GivenLabels = tuple[int | float | str, ...]


def read_labels(given: Any) -> GivenLabels:
    """A label for each row: from a sequence, a frame of one column, or a mapping from the rows' numbers."""
    if isinstance(given, Mapping):
        if set(given) != set(range(len(given))):
            raise ValueError("a mapping needs a label for each row, under its number from 0")
        given = [given[row] for row in range(len(given))]
    elif columns := column_names(given):
        if len(columns) > 1:
            raise ValueError(f"this table has {len(columns)} columns. Give the one that holds the labels")
        given = given[columns[0]]
    cells = _cells(given)
    if (empty := next((row for row, cell in enumerate(cells) if cell is None), None)) is not None:
        raise ValueError(f"the label of row {empty} is empty. Give each row one")
    rows: dict[object, int] = {}
    for row, label in enumerate(labels := _written(cells)):
        if rows.setdefault(label, row) != row:
            raise ValueError(f'rows {rows[label]} and {row} are both labelled "{label}". Rename one')
    return labels


def as_array(labels: GivenLabels) -> np.ndarray:
    return np.array(labels, object if labels and isinstance(labels[0], str) else None)


def names_as_json(given: Any, key: Any = None, show: Any = None) -> str:
    """Pairs of a label and its name: from a mapping, a series, a list of pairs, or columns of a frame."""
    columns = column_names(given)
    if not columns:
        try:
            pairs = dict(given.items() if hasattr(given, "items") else given)
        except (TypeError, ValueError):
            raise ValueError("give a `path`, a data frame, or a mapping from labels to names") from None
        keys, shown = list(pairs), [list(pairs.values())]
    else:
        if key is None and show is None and len(columns) == 2:
            key, show = columns
        elif key is None and show is None and len(columns) == 1:
            key, show = None, columns
        show = list(show) if isinstance(show, list | tuple) else [show]
        is_index = hasattr(given, "iloc") and key not in columns and key in (None, given.index.name)
        if any(column not in columns for column in [*show, *[key] * (not is_index)]):
            raise ValueError(
                f"give the table as `data`, with its `key` and what to `show`, among {', '.join(map(str, columns))}"
            )
        keys, shown = given.index if is_index else given[key], [given[column] for column in show]
    rows = [
        (label, words) for label, *words in zip(_cells(keys), *map(_cells, shown), strict=True) if label is not None
    ]
    names = (" ".join(str(word) for word in words if word is not None) for _, words in rows)
    return json.dumps([pair for pair in zip(_written([row[0] for row in rows]), names, strict=True) if pair[1]])


def column_names(data: Any) -> list[Any]:
    """Those of a frame of pandas, Polars or Arrow. Anything else has none."""
    if hasattr(data, "collect_schema"):
        return list(data.collect_schema())
    return list(getattr(data, "column_names", None) or getattr(data, "columns", ())) if hasattr(data, "shape") else []


def _cells(given: Any) -> list[Any]:
    """Python's own values, with None for each kind of gap."""
    array = np.fromiter(given, object) if isinstance(given, Sequence) else np.asarray(given)
    if array.ndim != 1:
        raise ValueError("give a file's path, or a list with a label for each row")
    array = widened(array)
    cells = array.astype(f"{array.dtype.kind}8[us]").tolist() if array.dtype.kind in "Mm" else array.tolist()
    return cells if array.dtype.kind in "iuUMm" else list(map(_cell, cells))


def _cell(cell: Any) -> Any:
    if isinstance(cell, np.generic):
        cell = (cell.astype("M8[us]") if isinstance(cell, np.datetime64) else widened(np.array(cell))).item()
    return None if not isinstance(cell, str) and str(cell) in ("nan", "NaT", "<NA>") else cell


def _written(cells: list[Any]) -> GivenLabels:
    """All numbers, or else all text, written as a table's labels are."""
    kinds = set(map(type, cells))
    if kinds <= {int, float} and all(abs(cell) < 2 ** (63 if kinds == {int} else 53) for cell in cells):
        return tuple(cells)
    if all(issubclass(kind, date) for kind in kinds):
        times = [cell if isinstance(cell, datetime) else datetime.combine(cell, time()) for cell in cells]
        if all(each.time() == time() and not each.tzinfo for each in times):
            return tuple(each.date().isoformat() for each in times)
        return tuple((each.astimezone(UTC) if each.tzinfo else each).isoformat() for each in times)
    return tuple(map(_text, cells))


def _text(cell: Any) -> str:
    if isinstance(cell, tuple):
        return ", ".join(map(_text, cell))
    return (
        cell.decode(errors="replace")
        if isinstance(cell, bytes)
        else str(cell).lower()
        if isinstance(cell, bool)
        else str(cell)
    )
