"""Lines of numbers, which is what every text format has below its header."""

import io
from contextlib import suppress
from typing import IO, Any

import numpy as np
import polars as pl

from hpctensor.io.tensors.header import COMMENT
from hpctensor.io.text import Block
from hpctensor.tensor import Entries


def parse_entries(block: Block, order: int, has_values: bool = True) -> tuple[Any, Entries]:
    """The line number of each entry, and the entries with their indices as written. With no values, each is 1."""
    lines, columns = _parse_regular(block, order, has_values) or _parse_any(block, order, has_values)
    values = _finite(columns[order], lines, block) if has_values else np.ones(len(lines))
    return lines, Entries(tuple(columns[:order]), values)


def parse_values(block: Block) -> np.ndarray:
    """All the numbers, however many stand on a line."""
    if regular := _parse_regular(block, 0, True):
        lines, (values,) = regular
    else:
        lines, words = _words(block)
        lines = np.repeat(lines, words.list.len().to_numpy())
        values = _cast(words.explode(), lines, block, False, "Only values may follow the header.")
    return _finite(values, lines, block)


def write_lines(file: IO[bytes], entries: Entries) -> None:
    """A line for each entry, with indices from 1."""
    values = entries.values.astype(np.float64)
    if ((values == np.round(values)) & (abs(values) < 2**53)).all():
        values = values.astype(np.int64)
    columns = [*(indices.astype(np.int64) + 1 for indices in entries.coords), values]
    text = io.BytesIO()
    pl.DataFrame(columns, orient="col").write_csv(text, include_header=False, separator=" ")
    file.write(text.getvalue())


def _parse_regular(block: Block, order: int, has_values: bool) -> tuple[Any, list[np.ndarray]] | None:
    """The fast way, for lines with one space or one tab between numbers, and nothing else."""
    schema = {f"{mode}": pl.Int32 for mode in range(order)} | ({"value": pl.Float64} if has_values else {})
    separator = "\t" if b"\t" in block.data else " "
    with suppress(pl.exceptions.PolarsError):
        frame = pl.read_csv(block.data, has_header=False, separator=separator, quote_char=None, schema=schema)
        if not any(column.has_nulls() for column in frame):
            return range(block.first_line, block.first_line + frame.height), [c.to_numpy() for c in frame]
    return None


def _parse_any(block: Block, order: int, has_values: bool) -> tuple[Any, list[np.ndarray]]:
    """Takes any spacing and comments, and can say what is wrong."""
    lines, words = _words(block)
    if len(wrong := (words.list.len() != order + has_values).arg_true()):
        raise block.error(
            lines[wrong[0]],
            f"found {len(words[wrong[0]])} fields, not {order} indices{' and a value' * has_values}. "
            "Correct the line, or start it with # to skip it.",
        )
    advice = "A line holds indices and then a value, parted by spaces, or starts with #."
    return lines, [_cast(words.list.get(at), lines, block, at < order, advice) for at in range(order + has_values)]


def _words(block: Block) -> tuple[np.ndarray, pl.Series]:
    """The numbers of the lines that are not blank or comments, and a list of words for each."""
    text = pl.Series([block.data.decode()]).str.split("\n").explode()
    words = text.str.replace(COMMENT, "").str.extract_all(r"\S+")
    is_used = words.list.len() > 0
    return is_used.arg_true().to_numpy().astype(np.int64) + block.first_line, words.filter(is_used)


def _cast(words: pl.Series, lines: np.ndarray, block: Block, whole: bool, advice: str) -> np.ndarray:
    numbers = words.cast(pl.Float64, strict=False)
    if len(wrong := ((numbers % 1).ne_missing(0) if whole else numbers.is_null()).arg_true()):
        expected = "a whole number" if whole else "a number such as 1.5"
        raise block.error(lines[wrong[0]], f'"{words[wrong[0]][:40]}" is not {expected}. {advice}')
    return numbers.to_numpy()


def _finite(values: np.ndarray, lines: Any, block: Block) -> np.ndarray:
    if (infinite := np.isinf(values)).any():
        complaint = "the value is infinite. Correct it, or write nan for a missing cell."
        raise block.error(lines[infinite.argmax()], complaint)
    return values
