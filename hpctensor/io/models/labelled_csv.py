"""A model as one table for spreadsheets: a line for each tensor's weights, and for each row of each factor."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hpctensor.cp.ktensor import Ktensors
from hpctensor.labels import label_series

if TYPE_CHECKING:
    import polars as pl

_LIKE_A_FORMULA = r"^(\s*[=+\-@]|[\t\r\n])"


def labelled_csv(model: Ktensors) -> Iterator[str]:
    """Yields the table's text in pieces. Every process has to take them all, and the first one gets their content."""
    for number, (tensor, weights) in enumerate(model.weights.items()):
        # No mode has a slash in its name.
        yield csv_text(_frame(f"weights/{tensor}", np.array([tensor], object), weights[None]), header=number == 0)
    for mode, factor in model.factors.items():
        start = 0
        for piece in factor.pieces():
            labels = model.labels[mode].take(np.arange(start, start + len(piece)))
            yield csv_text(_frame(mode, labels, piece), header=False)
            start += len(piece)


def csv_text(frame: "pl.DataFrame", header: bool = True) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it, in cells and in the header."""
    import polars as pl

    names = pl.Series(frame.columns).str.replace(_LIKE_A_FORMULA, "'$1")
    frame = frame.with_columns(pl.col(pl.String).str.replace(_LIKE_A_FORMULA, "'$1"))
    frame.columns = names.to_list()
    return frame.write_csv(include_header=header, quote_style="non_numeric")


def labelled_frame(mode: str, labels: np.ndarray, rows: np.ndarray) -> "pl.DataFrame":
    """A column of labels, and one for each component."""
    import polars as pl

    names = [f"component_{number}" for number in range(1, rows.shape[1] + 1)]
    numbers = pl.from_numpy(rows, schema=names, orient="row")
    return pl.DataFrame([label_series(mode + "_" * (mode in names), labels), *numbers])


def _frame(mode: str, labels: np.ndarray, rows: np.ndarray) -> "pl.DataFrame":
    import polars as pl

    return pl.DataFrame([pl.repeat(mode, len(rows), eager=True).alias("mode"), *labelled_frame("label", labels, rows)])
